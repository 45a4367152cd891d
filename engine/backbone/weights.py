"""Finds a ViT's tensors in a file as training scripts save it. Nothing in the file is run."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from engine.errors import NacreError

MARK = re.compile(r"(.*?)(embeddings\.)?cls_token")  # what comes before it is a wrapper's prefix
AVERAGED = re.compile(r"(?<![a-z])(ema|teacher)(?![a-z])")  # of several copies, this is the one to use


class _Ignored:
    """Stands in for the command line that scripts save beside the weights."""


def read_weights(path: Path, backbone: str) -> Mapping[str, Tensor]:
    if not path.is_file():
        raise NacreError(f"--weights {path} is not a file")
    suffix = path.suffix.lower()
    try:
        tensors = dict(_flattened(_from_google(path, backbone) if suffix == ".npz" else _load(path, suffix), ""))
    except (
        SafetensorError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        held = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if held:
            raise NacreError(
                f"--weights {path} holds a {held[1]}, and loading that could run code; save its state_dict() alone"
            ) from error
        kind = f"Google's checkpoint of {backbone}" if suffix == ".npz" else "a safetensors or PyTorch file of tensors"
        raise NacreError(f"--weights {path} is not {kind}") from error
    prefixes = [match[1] for name in tensors if (match := MARK.fullmatch(name))] or [""]
    prefixes = [prefix for prefix in prefixes if AVERAGED.search(prefix)] or prefixes
    first, *others = (
        {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        for prefix in prefixes
    )
    for prefix, other in zip(prefixes[1:], others, strict=True):
        if any(name not in other or not torch.equal(tensor, other[name]) for name, tensor in first.items()):
            raise NacreError(f"--weights {path} holds a ViT as {prefixes[0]}* and another as {prefix}*; save one alone")
    return first


def _load(path: Path, suffix: str) -> object:
    if suffix == ".safetensors":
        return load_file(path)
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"]
    allowed = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtypes, (_Ignored, "argparse.Namespace")]
    with torch.serialization.safe_globals(allowed):  # type: ignore[arg-type]
        return torch.load(path, map_location="cpu", weights_only=True)


def _from_google(path: Path, backbone: str) -> Mapping[str, Tensor]:
    model = timm.create_model(backbone, num_classes=0)
    timm.models.load_checkpoint(model, str(path))
    return model.state_dict()


def _flattened(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dictionaries."""
    if isinstance(value, Tensor):
        yield name.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}{key}.")
