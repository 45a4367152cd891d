"""SimpleCIL (Zhou et al., 2023): prototypes on the plain backbone's feature, with no training."""

from engine.backbone.vit import FrozenViT
from engine.heads.prototypes import Prototypes
from engine.methods.base import Branch, Method
from engine.settings import Settings


class SimpleCil(Method):
    revisits = True

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__(vit, settings)
        self.classifier = Prototypes(vit.width)

    def branches(self) -> list[Branch]:
        return [Branch(self.vit)]
