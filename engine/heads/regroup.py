"""Removes and merges classes in a classifier's stored tensors, so that it takes neither images nor a backbone."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from engine.errors import NacreError
from engine.heads.symmetric import pack_symmetric, unpack_symmetric

# Each classifier's tensors, and what two classes' rows become: their "sum", their "mean" by images, or nothing that
# makes sense ("apart"). A "shared" tensor has no row per class.
_RIDGE = {"projection": "shared", "gram": "shared", "penalty": "shared", "targets": "sum", "rows": "sum"}
_KINDS = (
    {"means": "mean"},
    {"means": "mean", "drifts": "mean", "counts": "sum", "lower": "shared"},
    _RIDGE,  # its rows are linear in its targets
    _RIDGE | {"counts": "sum", "unit": "shared"},
    {"rows": "apart", "biases": "apart"},
    {"means": "apart", "owners": "apart"},
)


def regrouped(
    state: Mapping[str, Tensor], groups: Sequence[Sequence[int]], counts: Sequence[int | None]
) -> dict[str, Tensor]:
    """The state in which class n is made of the present classes `groups[n]`, which have `counts` images."""
    kind = next((kind for kind in _KINDS if kind.keys() == state.keys()), None)
    if kind is None:
        raise NacreError("this method has a classifier of its own, whose classes Nacre cannot tell apart")
    merged = {n: list(group) for n, group in enumerate(groups) if len(group) > 1}
    if merged and "apart" in kind.values():
        raise NacreError("this method's classifier is not made of sums, so its classes cannot be merged")
    firsts = [group[0] for group in groups]
    new = {name: tensor if kind[name] == "shared" else tensor[firsts] for name, tensor in state.items()}
    between = []  # a merged class also scatters between its parts
    for n, group in merged.items():
        if "mean" in kind.values() and any(counts[member] is None for member in group):
            raise NacreError("this model was stored without its classes' image counts, so it cannot add to a class")
        for name, rule in kind.items():
            if rule == "sum":
                new[name][n] = state[name][group].sum(0)
            elif rule == "mean":
                rows = state[name][group].double()
                sizes = rows.new_tensor([counts[member] for member in group])
                new[name][n] = mean = sizes @ rows / sizes.sum()
                if name == "means":
                    between.append(sizes.sqrt()[:, None] * (rows - mean))
    if between and "lower" in state:
        spread = torch.cat(between)
        new["lower"] = pack_symmetric(unpack_symmetric(state["lower"]).double().addmm_(spread.T, spread).float())
    return new
