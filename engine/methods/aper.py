"""APER, first called ADAM (Zhou et al., 2023): adapt on the first task, then use prototypes on [plain, adapted]."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from engine.backbone.patches import Pixels
from engine.backbone.ssf import Ssf, UnfoldedViT
from engine.backbone.vit import FrozenViT
from engine.heads.prototypes import Prototypes
from engine.methods.base import Batch, Branch
from engine.methods.first_task import FirstTask, FirstTaskAdapters
from engine.methods.vpt import PromptSettings, prototypes
from engine.settings import Settings
from nacre_kernels.pair import Pair


class AperAdapter(FirstTaskAdapters):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.classifier = Prototypes(2 * vit.width)

    def branches(self) -> list[Branch]:
        return [Branch(self.vit), Branch(self.adapted)]


class AperVptDeep(FirstTask):
    options: ClassVar = {"pectp": PromptSettings}
    deep: ClassVar[bool] = True

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.prompts = settings.group("pectp", PromptSettings).new_prompts(vit.depth if self.deep else 1, vit.width)
        self.classifier = prototypes(2 * vit.width, settings)

    @classmethod
    def planned(cls, settings: Settings, tasks: int) -> dict[str, Any]:
        return settings.group("pectp", PromptSettings).planned(settings)

    def trainable(self) -> list[nn.Parameter]:
        return [self.prompts, *self.head.parameters()]

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        return (self.vit.embed(images, spare=self.prompts.shape[1]),)

    def prompted(self, stream: Tensor) -> Tensor:
        prompts = [Pair(rows) for rows in self.prompts.split(1)]
        return self.vit.feature(self.vit.run(self.vit.enter(stream, prompts[0]), prompts=prompts)).new

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        return self.head_loss(self.prompted(trunk[0]), batch)

    def branches(self) -> list[Branch]:
        return [Branch(self.vit), Branch(lambda images: self.prompted(self.trunk(images)[0]))]


class AperVptShallow(AperVptDeep):
    """Only block 0 gets prompts, and their outputs are carried through the others."""

    deep = False


class AperSsf(FirstTask):
    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.ssf = Ssf(vit)
        self.classifier = Prototypes(2 * vit.width)
        self.unfolded: UnfoldedViT | None = UnfoldedViT(vit)
        self.adapted = vit

    def trainable(self) -> list[nn.Parameter]:
        return [*self.ssf.parameters(), *self.head.parameters()]

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        assert self.unfolded
        return self.unfolded.embed(images)

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.unfolded
        return self.head_loss(self.unfolded.feature(trunk[0], trunk[1], self.ssf), batch)

    def freeze(self) -> None:
        if self.unfolded:
            self.unfolded, self.adapted = None, self.ssf.folded_into(self.vit)

    def branches(self) -> list[Branch]:
        return [Branch(self.vit), Branch(self.adapted)]
