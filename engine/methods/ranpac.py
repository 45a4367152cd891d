"""RanPAC (McDonnell et al., 2023): first-task adapters, then ridge regression on a random projection."""

from engine.backbone.vit import FrozenViT
from engine.heads.ridge import Ridge
from engine.methods.base import Branch
from engine.methods.first_task import FirstTaskAdapters
from engine.settings import Settings


class RanPac(FirstTaskAdapters):
    reads = ("adapter", "ridge_width")

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.classifier = Ridge(vit.width, settings.ridge_width, balanced=not settings.as_published)

    @classmethod
    def trains(cls, settings: Settings) -> bool:
        return settings.adapter != "none"

    def branches(self) -> list[Branch]:
        return [Branch(self.adapted)]
