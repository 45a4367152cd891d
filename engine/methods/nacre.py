"""Nacre's own method: low-rank changes train on every task, their mean predicts, and the classifier follows it."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.backbone.changes import Changes
from engine.backbone.vit import FrozenViT
from engine.heads.cosine import cosine, cross_entropy
from engine.heads.prototypes import class_means
from engine.heads.whitened import SHRINKAGE, WhitenedPrototypes
from engine.methods.base import Batch, Branch, Method
from engine.methods.schedule import Schedule
from engine.settings import Settings, require_range

SCHEDULE = Schedule(
    epochs=4, batch_size=32, lr=1e-3, optimizer="adam", smallest_crop=0.7, warm_up=0.25, loss_scale=1024.0,
    most_shown=1000,
)  # fmt: skip
FAST = dataclasses.replace(SCHEDULE, epochs=2, batch_size=16, patches=0.6, most_shown=500)
SCALE, MARGIN = 16.0, 0.1  # of the training head's cosines
MEAN_RANKS = 3  # the mean's rank, over that of the changes that train
DOUBT = 3.0


@dataclass(frozen=True)
class NacreSettings:
    """Nacre's own method."""

    rank: int = 16
    """Of the change that trains in each layer."""
    average: bool = True
    """Predict with the mean of all tasks' changes, not with the last."""
    blocks: int = 5
    """How many blocks' mean patch tokens join the class token."""
    shrinkage: float = SHRINKAGE
    """Of the classifier's scatter matrix; 1 turns whitening off."""
    allowance: float = 0.7
    """How much an earlier class's scores gain, per drift of the features since it was learnt."""

    def __post_init__(self) -> None:
        require_range(self, "nacre.", 1, math.inf, "rank")
        require_range(self, "nacre.", 0, math.inf, "blocks", "allowance")
        require_range(self, "nacre.", 0.001, 1, "shrinkage")

    def stops(self, depth: int) -> list[int]:
        """The blocks whose inputs are read: evenly spread from the first quarter to the last block."""
        first, last = max(1, depth // 4), depth - 1
        count = min(self.blocks, last - first + 1)
        return [last - round(n * (last - first) / max(1, count - 1)) for n in reversed(range(count))]

    def classifier(self, width: int) -> WhitenedPrototypes:
        return WhitenedPrototypes(width, self.shrinkage, doubt=DOUBT, allowance=self.allowance)


class Nacre(Method):
    options: ClassVar = {"nacre": NacreSettings}
    drifts = surveys = revisits = True
    fewest_images = 16

    images: Tensor  # of all finished tasks

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.own = own = settings.group("nacre", NacreSettings)
        self.changes = Changes(vit.pretrained.model.blocks, own.rank)
        self.mean = Changes(vit.pretrained.model.blocks, MEAN_RANKS * own.rank).requires_grad_(False)
        self.register_buffer("images", torch.zeros((), dtype=torch.long))
        self.rows = nn.Parameter(torch.empty(0, vit.width))  # the training head
        self.stops = own.stops(vit.depth)
        self.classifier = own.classifier(vit.width * (1 + len(self.stops)))
        self.deployed, self.task_images = vit, 1

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        self.rows = nn.Parameter(torch.zeros(classes, self.vit.width))

    def schedule(self) -> Schedule:
        return FAST if self.settings.fast else SCHEDULE

    def hastened(self, schedule: Schedule) -> Schedule:
        return schedule

    def survey(self, features: Tensor, labels: Tensor) -> None:
        """The head starts at the classes' prototypes, as long as a normalised token is."""
        width, self.task_images = self.vit.width, len(labels)
        self.rows.copy_(width**0.5 * class_means([(features[:, :width], labels)], labels.bincount()))

    def trainable(self) -> list[nn.Parameter]:
        return [*self.changes.parameters(), self.rows]

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        vit = self.vit.changed(self.changes, frozen=False)
        cosines = cosine(vit.feature(vit.run(vit.enter(trunk[0]))).new, self.rows)
        is_label = batch.labels[:, None] == torch.arange(len(self.rows), device=cosines.device)
        loss = cross_entropy(SCALE * (cosines - MARGIN * is_label), batch.labels, batch.weights)
        return loss, loss.new_zeros(())

    def end_task(self, trained: bool) -> None:
        """A task counts by its images, so that a small one moves the weights little: few would tell where to."""
        if trained:
            share = self.task_images / (int(self.images) + self.task_images)
            self.mean.move_towards(self.changes, share if self.own.average else 1)

    def freeze(self) -> None:
        if self.mean.qkv.up.any():  # a model that has never trained needs no second copy of the weights
            self.deployed = self.vit.changed(self.mean, frozen=True)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        super().fit(batches, counts)
        self.images += counts.sum()

    def joined(self, images: Tensor) -> Tensor:
        """The class token and some blocks' mean normalised patch token, each of length 1, from one pass."""
        vit, means = self.deployed, []
        state = vit.enter(vit.embed(images))
        for stop in self.stops:
            state = vit.run(state, stop)
            means.append(state.stored.normed.new[:, vit.leading.shape[1] :].mean(1, dtype=torch.float32))
        return F.normalize(torch.stack([vit.feature(vit.run(state)).new, *means], dim=1), dim=2).flatten(1)

    def branches(self) -> list[Branch]:
        never_trains = self.settings.epochs == 0 and not self.settings.first_epochs
        return [Branch(frozen=self.joined) if never_trains else Branch(head=self.joined)]
