"""PECTP's retention terms, which hold any prompts near their old values: on the prompts (IPG) and outputs (OPG)."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from engine.errors import FlagError
from engine.methods.schedule import FAST_PATCHES
from engine.settings import Settings, require_range
from nacre_kernels.opg import Drift, Pooling, opg_loss

RETENTION_TERMS = ("ipg", "opg-block", "opg-dim", "opg-patch", "opg-point", "opg-logit")
TEMPERATURE = 2.0


@dataclass(frozen=True)
class LossSettings:
    """The weight of each --retention term."""

    ipg: float = 400.0
    opg_block: float = 1.0
    opg_dim: float = 1.0
    opg_patch: float = 1.0
    opg_point: float = 1.0
    opg_logit: float = 1.0
    opg_divisor: float = 350_000.0
    """Divides the block, dim, patch and point terms."""

    def __post_init__(self) -> None:
        require_range(self, "loss.", 0, math.inf, *(term.replace("-", "_") for term in RETENTION_TERMS))
        require_range(self, "loss.", 1e-9, math.inf, "opg_divisor")


def retention_terms(settings: Settings, default: tuple[str, ...]) -> tuple[str, ...]:
    if settings.retention is None:
        return default
    terms = () if settings.retention == "none" else tuple(term.strip() for term in settings.retention.split(","))
    for term in terms:
        if term not in RETENTION_TERMS:
            raise FlagError(f"unknown --retention term {term!r}; choose from {', '.join(RETENTION_TERMS)} or none")
    return terms


def idle_weights(settings: Settings, default: tuple[str, ...]) -> set[str]:
    """The `loss` settings of the terms that are not in use."""
    terms = retention_terms(settings, default)
    idle = {f"loss.{term.replace('-', '_')}" for term in RETENTION_TERMS if term not in terms}
    return idle if set(terms) - {"ipg", "opg-logit"} else idle | {"loss.opg_divisor"}


def kl_divergence(new: Tensor, old: Tensor) -> Tensor:
    """KL(softmax(old) ‖ softmax(new)) for each row of logits."""
    return F.kl_div(new.log_softmax(1), old.log_softmax(1), reduction="none", log_target=True).sum(1)


class Retention:
    def __init__(self, settings: Settings, default: tuple[str, ...], fused: bool, drops: bool) -> None:
        terms, weights = retention_terms(settings, default), settings.group("loss", LossSettings)
        divisor = weights.opg_divisor * (FAST_PATCHES if drops else 1)  # OPG sums over the tokens that it sees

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
