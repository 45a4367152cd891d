"""Methods that train through the cosine head on the first task, and then freeze what they have trained for good."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from engine.backbone.adapter import Adapters
from engine.backbone.vit import FrozenViT
from engine.heads.cosine import CosineHead, cross_entropy
from engine.methods.base import Batch, Method
from engine.methods.schedule import ADAPTATION, Schedule
from engine.settings import Settings
from nacre_kernels.pair import Pair


class FirstTask(Method):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.head = CosineHead()

    def begin_task(self, classes: int) -> None:
        super().begin_task(classes)
        if self.task == 0:
            self.head.renew(classes, self.vit.width)

    def schedule(self) -> Schedule | None:
        return ADAPTATION if self.task == 0 else None

    def head_loss(self, feature: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return cross_entropy(self.head(feature), batch.labels, batch.weights), feature.new_zeros(())


class FirstTaskAdapters(FirstTask):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.adapters = Adapters(vit.depth, vit.width) if settings.adapter == "first-task" else None
        self.adapted = vit  # with the frozen adapters, once there are any

    def schedule(self) -> Schedule | None:
        return super().schedule() if self.adapters else None

    def trainable(self) -> list[nn.Parameter]:
        return [*self.head.parameters(), *(self.adapters.parameters() if self.adapters and self.task == 0 else ())]

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        return self.first_loss(trunk[0], batch)

    def first_loss(
        self, stream: Tensor, batch: Batch, prefixes: Mapping[int, Pair] | None = None
    ) -> tuple[Tensor, Tensor]:
        vit = self.vit.adapted(self.adapters, frozen=False) if self.adapters else self.vit
        return self.head_loss(vit.feature(vit.run(vit.enter(stream), prefixes=prefixes, keys=batch.keys)).new, batch)

    def freeze(self) -> None:
        if self.adapters and self.adapted is self.vit:
            self.adapted = self.vit.adapted(self.adapters, frozen=True)
