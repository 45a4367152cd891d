"""PEARL (Qin, Fang and Xue, 2025): one input-agnostic prefix, accumulated under negative feedback (NKA)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.backbone.patches import Pixels
from engine.backbone.vit import FrozenViT, State
from engine.errors import NacreError
from engine.heads.cosine import cosine, cosine_to_units, cross_entropy
from engine.heads.ridge import Ridge, project
from engine.methods.base import Batch, Branch
from engine.methods.first_task import FirstTaskAdapters
from engine.methods.prompt_encoder import PromptEncoder
from engine.methods.retention import LossSettings, Retention, idle_weights, kl_divergence
from engine.methods.schedule import ADAPTATION, Schedule
from engine.settings import Settings, require_range
from nacre_kernels.add_norm import stream_from
from nacre_kernels.opg import Drift
from nacre_kernels.pair import Pair

LATER_TASKS = Schedule(epochs=10, batch_size=32, lr=0.01, weight_decay=0.005)

DIVERGENCES = {
    "mae": lambda new, old: (new - old).abs().mean(1),
    "mse": lambda new, old: (new - old).square().mean(1),
    "kl": kl_divergence,
    "cosine": lambda new, old: 1 - F.cosine_similarity(new, old),
}


@dataclass(frozen=True)
class PearlSettings:
    """PEARL's prompt encoder (SPA) and negative feedback (NKA)."""

    tokens: int = 4
    """H: the keys and values in each prefix."""
    depth: int = 2
    """L: the encoder's blocks, and how many of the ViT's last blocks get a prefix."""
    pool: int = 100
    """The pool's length over all planned tasks."""
    slice_rows: int | None = None
    """Pool rows per task. Default: max(1, pool // tasks)."""
    positions: Literal["segmented", "continual"] = "segmented"
    """Encode each row's task number, or its place in the sequence."""
    first_gradient: float = 0.01
    """The share of its gradient that the encoder gets on the first task, where no memory holds the prefix back."""
    momentum: Literal["nka", "fixed"] = "nka"
    """Whether α follows the feedback or stays at its start."""
    alpha: float = 0.99
    """α at the start of each later task."""
    alpha_min: float = 0.7
    """The lower bound of the sigmoid."""
    alpha_max: float = 0.999
    """The upper bound of the sigmoid."""
    gamma: float = 0.99
    """γ: the share of α that each step keeps."""
    gain: float = 12500.0
    """λ: the scale of the divergence."""
    sigmoid: Literal["plain", "steep"] = "plain"
    """sigmoid(mae), or sigmoid(10·(mae - 0.5))."""
    divergence: Literal["mae", "mse", "kl", "cosine"] = "mae"
    """How the old and new logits are compared."""

    def __post_init__(self) -> None:
        require_range(self, "pearl.", 1, math.inf, "tokens", "depth", "pool", "slice_rows")
        require_range(self, "pearl.", 0, 1, "first_gradient", "alpha", "alpha_max", "gamma")
        require_range(self, "pearl.", 0, self.alpha_max, "alpha_min")
        require_range(self, "pearl.", 0, math.inf, "gain")


class Pearl(FirstTaskAdapters):
    options: ClassVar = {"pearl": PearlSettings, "loss": LossSettings}
    reads = ("adapter", "retention", "ridge_width")
    default_retention: ClassVar[tuple[str, ...]] = ()

    classifier: Ridge
    memory: Tensor  # [L, H, 2 * width]: all that inference needs of the encoder
    alpha: Tensor

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.own = options = settings.group("pearl", PearlSettings)
        if options.depth > vit.depth:
            raise NacreError(f"--pearl.depth {options.depth} is more than the {vit.depth} blocks of {vit.name}")
        assert options.slice_rows is not None
        self.encoder = PromptEncoder(
            vit.width, options.tokens, options.depth, options.slice_rows, options.positions == "segmented",
            vit.runtime.dtype,
        )  # fmt: skip
        self.classifier = Ridge(vit.width, settings.ridge_width, balanced=not settings.as_published)
        self.retention = Retention(settings, self.default_retention, vit.runtime.kernels.opg, settings.fast)
        self.register_buffer("memory", torch.zeros(options.depth, options.tokens, 2 * vit.width))
        self.register_buffer("alpha", torch.tensor(options.alpha))
        self.fork = vit.depth - options.depth  # the first prefixed block
        self._encode, self._judge = vit.runtime.compile(self.encoder.forward), vit.runtime.compile(self.judge)

    @classmethod
    def names_read(cls, settings: Settings) -> set[str]:
        return super().names_read(settings) - idle_weights(settings, cls.default_retention)

    @classmethod
    def planned(cls, settings: Settings, tasks: int) -> dict[str, Any]:
        pearl = settings.group("pearl", PearlSettings)
        return {"pearl.slice_rows": pearl.slice_rows or max(1, pearl.pool // tasks)}

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        self.encoder.append_slice()
        self.alpha.fill_(self.own.alpha)
        if self.task > 0:
            self.head.renew(classes, self.settings.ridge_width)

    def schedule(self) -> Schedule:
        return LATER_TASKS if self.task else ADAPTATION

    def has_deep_trunk(self) -> bool:
        return self.task > 0

    def trainable(self) -> list[nn.Parameter]:
        return [*super().trainable(), *self.encoder.parameters()]

    def generator(self) -> nn.Module:
        return self.encoder

    def generate(self) -> Tensor:
        return self._encode(self.vit.runtime.growing(self.encoder.sequence()))

    def mixed(self, encoded: Tensor) -> Tensor:
        """The momentum prompt, Eq. 3."""
        return torch.lerp(encoded, self.memory, self.alpha)

    def prefixes(self, new: Tensor, old: Tensor | None = None) -> dict[int, Pair]:
        halves = new.split(1), [None] * len(new) if old is None else old.split(1)
        return {self.fork + i: Pair(*pair) for i, pair in enumerate(zip(*halves, strict=True))}

    def below_fork(self, images: Pixels) -> State:
        return self.adapted.run(self.adapted.enter(self.adapted.embed(images)), self.fork)

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        if self.task == 0:
            return super().trunk(images)
        return [part.new for part in self.below_fork(images).stored]

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        encoded = batch.generated
        if self.task == 0:
            damped = torch.lerp(encoded.detach(), encoded, self.own.first_gradient)  # the same values
            return self.first_loss(trunk[0], batch, self.prefixes(damped))
        mixed, growing = self.mixed(encoded), self.vit.runtime.growing
        state = State(stream_from([Pair(part) for part in trunk]), self.fork)
        state = self.adapted.run(state, prefixes=self.prefixes(mixed, self.memory), pooling=self.retention.pooling)
        new, old = self.vit.feature(state)
        assert old is not None
        return self._judge(new, old, growing(self.head.rows), growing(self.classifier.units), mixed, state.drift, batch)

    def judge(
        self, new: Tensor, old: Tensor, rows: Tensor, earlier: Tensor, mixed: Tensor, drift: Drift, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """From the two features to the loss and the divergence of Eq. 10."""
        h_new, h_old = project(new, self.classifier.projection), project(old, self.classifier.projection)
        loss = cross_entropy(self.head.scale * cosine(h_new, rows), batch.labels, batch.weights)
        logits = self.head.scale * cosine_to_units(h_new, earlier), self.head.scale * cosine_to_units(h_old, earlier)
        divergence = self.own.gain * (batch.weights * DIVERGENCES[self.own.divergence](*logits)).sum()
        return loss + self.retention(mixed - self.memory, drift, logits, batch.weights), divergence.detach()

    def feed_back(self, signal: Tensor) -> None:
        """The more the old classes' logits moved, the more of the memory is kept. Eq. 11."""
        options = self.own
        if self.task > 0 and options.momentum == "nka":
            level = torch.sigmoid(10 * (signal - 0.5) if options.sigmoid == "steep" else signal)
            self.alpha.lerp_(options.alpha_min + (options.alpha_max - options.alpha_min) * level, 1 - options.gamma)

    def gauges(self, signal: Tensor) -> dict[str, Tensor]:
        return {"alpha": self.alpha, "mae": signal} if self.task else {}

    def end_task(self, trained: bool) -> None:
        if self.task == 0 or trained:
            with torch.enable_grad():  # the form that is already compiled
                self.memory = (self.mixed(self.generate()) if self.task else self.generate()).detach()

    def branches(self) -> list[Branch]:
        def above_fork(stream: Tensor) -> Tensor:
            state = self.adapted.run(self.adapted.enter(stream, depth=self.fork), prefixes=self.prefixes(self.memory))
            return self.vit.feature(state).new

        return [Branch(lambda images: self.below_fork(images).stream.new, above_fork)]
