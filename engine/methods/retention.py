"""PECTP's retention terms, which hold any prompts near their old values: on the prompts (IPG) and outputs (OPG)."""

import torch.nn.functional as F
from torch import Tensor

from engine.methods.schedule import FAST_PATCHES
from engine.settings import Settings
from nacre_kernels.opg import Drift, Pooling, opg_loss

TEMPERATURE = 2.0


def kl_divergence(new: Tensor, old: Tensor) -> Tensor:
    """KL(softmax(old) ‖ softmax(new)) for each row of logits."""
    return F.kl_div(new.log_softmax(1), old.log_softmax(1), reduction="none", log_target=True).sum(1)


class Retention:
    def __init__(self, settings: Settings, default: tuple[str, ...], fused: bool) -> None:
        terms, weights = settings.retention_terms(default), settings.loss
        divisor = weights.opg_divisor * (FAST_PATCHES if settings.fast else 1)  # OPG sums over the tokens that it sees

        def weight(term: str) -> float:
            return getattr(weights, term.replace("-", "_")) if term in terms else 0.0

        self.ipg, self.logit = weight("ipg"), weight("opg-logit")
        self.pooling = Pooling(*(weight(f"opg-{term}") / divisor for term in Pooling._fields))
        self.needs_drift = any(self.pooling)
        self.fused = fused  # whether OPG runs on its kernels

    def __call__(self, change: Tensor, drift: Drift, logits: tuple[Tensor, Tensor] | None, weights: Tensor) -> Tensor:
        """`change` is new minus old prompts, and `logits` are (new, old) of the earlier classes."""
        loss = weights.new_zeros(weights.shape)
        if self.ipg:
            loss = loss + self.ipg * change.square().mean()
        if self.needs_drift:
            loss = loss + opg_loss(drift, self.pooling, self.fused) / len(drift.rows)
        if self.logit and logits is not None:
            loss = loss + self.logit * kl_divergence(logits[0] / TEMPERATURE, logits[1].detach() / TEMPERATURE)
        return (weights * loss).sum()
