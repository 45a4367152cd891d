"""How one task is optimised."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from engine.data.preprocess import SMALLEST_CROP
from engine.runtime.optimizer import INITIAL_SCALE
from engine.settings import Settings

FAST_PATCHES = 0.4
FAST_VIEWS = 2


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float = 0.0
    optimizer: Literal["sgd", "adam"] = "sgd"
    cosine: bool = True
    patches: float = 1.0  # the share of each image's patches that a step sees
    views: int | None = None  # after this many epochs, their batches, crops and patches come round again
    flip: bool = False  # whether half of the images are mirrored
    smallest_crop: float = SMALLEST_CROP  # as a share of the image's area
    warm_up: float | None = None  # the share of the steps over which the rate first rises; it then moves every step
    loss_scale: float = INITIAL_SCALE  # in fp16, at first; it halves with each step that overflows and is skipped
    most_shown: int | None = None  # images per class over all epochs: larger classes get fewer epochs, but at least one

    def lr_at(self, epoch: int, within: float = 0.0) -> float:
        """`within` is how much of that epoch has passed."""
        if self.warm_up is not None:
            done = (epoch + within) / self.epochs
            falling = (1 + math.cos(math.pi * (done - self.warm_up) / (1 - self.warm_up))) / 2
            return self.lr * (done / self.warm_up if done < self.warm_up else falling)
        return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2 if self.cosine else self.lr

    def overridden(self, settings: Settings, first: bool) -> "Schedule":
        given = {name: getattr(settings, name) for name in ("epochs", "batch_size", "lr", "weight_decay", "flip")}
        if first and settings.first_epochs is not None:
            given["epochs"] = settings.first_epochs
        changes = {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(self, **changes, most_shown=None if "epochs" in changes else self.most_shown)

    def for_classes_of(self, images: float) -> "Schedule":
        """For a task whose classes have this many images on average."""
        most = self.epochs if self.most_shown is None else max(1, int(self.most_shown / images))
        return dataclasses.replace(self, epochs=min(self.epochs, most))


ADAPTATION = Schedule(epochs=20, batch_size=48, lr=0.01, weight_decay=5e-4)
