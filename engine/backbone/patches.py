"""Images of which the ViT sees only some patches."""

from typing import NamedTuple

from torch import Tensor

from engine.backbone.chance import draws


class SomePatches(NamedTuple):
    images: Tensor
    keys: Tensor  # one integer per image, which decides its patches
    share: float

    def chosen(self, total: int) -> Tensor:
        """[batch, count]: the places of each image's patches among the `total`, in no order."""
        return draws(self.keys, total).topk(max(1, round(self.share * total)), dim=1).indices


type Pixels = Tensor | SomePatches


def whole(pixels: Pixels) -> Tensor:
    return pixels.images if isinstance(pixels, SomePatches) else pixels
