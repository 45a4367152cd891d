"""The geometry and pixel scaling of training and evaluation images."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine.runtime.device import Runtime
from nacre_kernels import crop
from nacre_kernels.crop import FIELDS

SMALLEST_CROP = 0.05  # of an image's area
ASPECT = (3 / 4, 4 / 3)
ATTEMPTS = 10


@dataclass(frozen=True)
class Preprocess:
    size: int
    short_side: int  # of an evaluation image, before its centre is cut out
    mean: list[float]
    std: list[float]

    @staticmethod
    def named(name: str, size: int, mean: list[float], std: list[float]) -> "Preprocess":
        if name == "pilot":
            return Preprocess(size, size * 256 // 224, [0.0] * 3, [1.0] * 3)
        return Preprocess(size, size, mean, std)

    def centre_crops(self, height: np.ndarray, width: np.ndarray) -> np.ndarray:
        """torchvision's Resize and CenterCrop, as rows of `nacre_kernels.crop.FIELDS`."""
        short = np.minimum(height, width)
        tall, wide = (self.short_side * side.astype(np.int64) // short for side in (height, width))
        return _table(
            image_width=width, height=height, width=width, resized_height=tall, resized_width=wide,
            out_top=np.rint((tall - self.size) / 2), out_left=np.rint((wide - self.size) / 2),
        )  # fmt: skip

    def random_crops(
        self, height: np.ndarray, width: np.ndarray, random: np.random.Generator, flip: bool,
        smallest: float = SMALLEST_CROP,
    ) -> np.ndarray:  # fmt: skip
        """torchvision's RandomResizedCrop and, with `flip`, RandomHorizontalFlip, drawn for all images at once."""
        # Where no attempt fits: the centre, at the nearest aspect that is allowed.
        tall, wide = np.minimum(height, np.rint(width / ASPECT[0])), np.minimum(width, np.rint(height * ASPECT[1]))
        found = np.zeros(len(height), bool)
        for _ in range(ATTEMPTS):
            area = random.uniform(smallest, 1.0, len(height)) * height * width
            aspect = np.exp(random.uniform(math.log(ASPECT[0]), math.log(ASPECT[1]), len(height)))
            h, w = np.rint(np.sqrt(area / aspect)), np.rint(np.sqrt(area * aspect))
            fits = ~found & (h > 0) & (h <= height) & (w > 0) & (w <= width)
            tall, wide, found = np.where(fits, h, tall), np.where(fits, w, wide), found | fits
        top, left = (np.where(found, random.integers(room + 1), room // 2) for room in (height - tall, width - wide))
        return _table(
            image_width=width, top=top, left=left, height=tall, width=wide,
            resized_height=self.size, resized_width=self.size, flip=flip * random.integers(2, size=len(height)),
        )  # fmt: skip

    def __call__(self, pixels: Tensor, crops: np.ndarray, training: bool, runtime: Runtime) -> Tensor:
        table, rest = torch.from_numpy(crops), (self.mean, self.std, self.size, not training, runtime.dtype)
        if runtime.kernels.crop:
            return crop.launch(pixels, runtime.upload(table.contiguous()), *rest)
        return (crop.batched if runtime.gpu else crop.reference)(pixels, table, *rest)


def _table(**columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*(columns.get(field, 0) for field in FIELDS)), axis=1).astype(np.int64)
