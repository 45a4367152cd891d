"""PECTP (Feng et al., 2024): one set of deep prompts for all tasks, held in place by IPG and OPG."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from engine.backbone.patches import Pixels
from engine.backbone.vit import FrozenViT
from engine.errors import FlagError
from engine.heads.cosine import CosineHead, cosine, cross_entropy
from engine.methods.base import Batch, Branch, Method
from engine.methods.retention import LossSettings, Retention, idle_weights
from engine.methods.schedule import ADAPTATION, FAST_PATCHES, Schedule
from engine.methods.vpt import PromptSettings, prototypes
from engine.settings import Settings, require_range
from nacre_kernels.opg import Drift, Pooling
from nacre_kernels.pair import Pair

# Among few patches, prompts get far more attention than at test time. There, --fast halves the epochs instead.
FEWEST_PATCHES = 64


@dataclass(frozen=True)
class PectpSettings(PromptSettings):
    """PECTP's prompts and classifier."""

    usual_range = 0.2  # smaller prompts turn so far on each task that stored prototypes cannot follow

    fusion: bool = True
    """Classify on the plain backbone's feature joined to the prompted one."""
    head_init: Literal["random", "copy"] = "random"
    """How the training head's new rows start: at random, or as the previous task's."""
    only_task: int | None = None
    """Train the prompts on this task alone, counted from 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "pectp.", 1, math.inf, "only_task")


class Pectp(Method):
    gpu_precision = "bf16"  # the format in which the published curve has been reproduced
    options: ClassVar = {"pectp": PectpSettings, "loss": LossSettings}
    reads = ("retention",)
    drifts = True
    default_retention: ClassVar[tuple[str, ...]] = ("ipg", "opg-block", "opg-dim")

    old_prompts: Tensor  # as the previous task left them
    earlier_rows: Tensor  # the training head's rows for earlier classes

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.own = options = settings.group("pectp", PectpSettings)
        self.prompts = options.new_prompts(vit.depth, vit.width)
        self.head = CosineHead()
        self.classifier = prototypes(vit.width * (2 if options.fusion else 1), settings)
        self.drops = settings.fast and FAST_PATCHES * vit.positions.shape[1] >= FEWEST_PATCHES
        self.retention = Retention(settings, self.default_retention, vit.runtime.kernels.opg, self.drops)
        self.register_buffer("old_prompts", torch.zeros_like(self.prompts))
        self.register_buffer("earlier_rows", torch.empty(0, vit.width))
        self._judge = vit.runtime.compile(self.judge)

    @classmethod
    def names_read(cls, settings: Settings) -> set[str]:
        return super().names_read(settings) - idle_weights(settings, cls.default_retention)

    @classmethod
    def planned(cls, settings: Settings, tasks: int) -> dict[str, Any]:
        options = settings.group("pectp", PectpSettings)
        if (options.only_task or 0) > tasks:
            raise FlagError(f"--pectp.only-task is beyond the last of the {tasks} tasks")
        return options.planned(settings)

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        previous = self.head.rows.detach()
        self.head.renew(classes, self.vit.width)
        self.old_prompts = self.prompts.detach().clone()
        if self.task > 0:
            self.earlier_rows = torch.cat([self.earlier_rows, previous])
            if self.own.head_init == "copy" and len(previous):
                self.head.rows = nn.Parameter(previous[torch.arange(classes) % len(previous)])

    def schedule(self) -> Schedule | None:
        if self.own.only_task not in (None, self.task + 1):
            return None
        shorter = self.settings.fast and self.task > 0 and not self.drops
        return dataclasses.replace(ADAPTATION, epochs=ADAPTATION.epochs // 2) if shorter else ADAPTATION

    def hastened(self, schedule: Schedule) -> Schedule:
        """The first task sees whole images: it moves the prompts most, and has no old pass to pay for."""
        return super().hastened(schedule) if self.task and self.drops else schedule

    def trainable(self) -> list[nn.Parameter]:
        return [self.prompts, *self.head.parameters()]

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        return (self.vit.embed(images, spare=self.own.tokens),)

    def prompted(self, stream: Tensor, paired: bool = False) -> tuple[Pair, Drift]:
        """The feature under the prompts; if `paired`, also under the old ones, and what OPG reads."""
        halves = zip(self.prompts.split(1), self.old_prompts.split(1), strict=True)
        prompts = [Pair(new, old if paired else None) for new, old in halves]
        pooling = self.retention.pooling if paired else Pooling()
        state = self.vit.run(self.vit.enter(stream, prompts[0]), prompts=prompts, pooling=pooling)
        return self.vit.feature(state), state.drift

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        later, growing = self.task > 0, self.vit.runtime.growing
        (new, old), drift = self.prompted(trunk[0], later and (self.retention.needs_drift or self.retention.logit > 0))
        loss = self._judge(
            new, old, growing(self.head.rows), growing(self.earlier_rows) if later else None, drift, batch
        )
        return loss, loss.new_zeros(())

    def judge(
        self,
        new: Tensor,
        old: Tensor | None,
        rows: Tensor,
        earlier: Tensor | None,
        drift: Drift,
        batch: Batch,
    ) -> Tensor:
        loss = cross_entropy(self.head.scale * cosine(new, rows), batch.labels, batch.weights)
        if earlier is None:
            return loss
        logits = (
            None if old is None else (self.head.scale * cosine(new, earlier), self.head.scale * cosine(old, earlier))
        )
        return loss + self.retention(self.prompts - self.old_prompts, drift, logits, batch.weights)

    def gauges(self, signal: Tensor) -> dict[str, Tensor]:
        return {"prompt_std": self.prompts.std()}

    def branches(self) -> list[Branch]:
        prompted = Branch(head=lambda images: self.prompted(self.trunk(images)[0])[0].new)
        return [Branch(self.vit), prompted] if self.own.fusion else [prompted]
