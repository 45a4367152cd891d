"""EASE (Zhou et al., 2024): each task trains adapters of its own, whose feature is one more subspace."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from engine.backbone.adapter import Adapters
from engine.backbone.vit import FrozenViT
from engine.heads.cosine import CosineHead, cross_entropy
from engine.heads.subspaces import SubspacePrototypes
from engine.methods.base import Batch, Branch, Method
from engine.methods.schedule import Schedule
from engine.settings import Settings


class Ease(Method):
    adds_branches = True

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.adapters = nn.ModuleList()  # one set for each task
        self.head = CosineHead()
        self.classifier = SubspacePrototypes(vit.width)
        self.subspaces: list[FrozenViT] = []

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        self.adapters.append(Adapters(self.vit.depth, self.vit.width))
        self.head.renew(classes, self.vit.width)

    def schedule(self) -> Schedule:
        return Schedule(epochs=20, batch_size=48, lr=0.025, weight_decay=5e-4)

    def trainable(self) -> list[nn.Parameter]:
        return [*self.adapters[-1].parameters(), *self.head.parameters()]

    def adapted(self, task: int, frozen: bool) -> FrozenViT:
        return self.vit.adapted(cast(Adapters, self.adapters[task]), frozen, merge=False)

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        vit = self.adapted(self.task, frozen=False)
        feature = vit.feature(vit.run(vit.enter(trunk[0]), keys=batch.keys)).new
        return cross_entropy(self.head(feature), batch.labels, batch.weights), feature.new_zeros(())

    def freeze(self) -> None:
        self.subspaces += [self.adapted(task, frozen=True) for task in range(len(self.subspaces), self.task + 1)]

    def branches(self) -> list[Branch]:
        return [Branch(subspace) for subspace in self.subspaces]
