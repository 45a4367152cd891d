"""What the training loop asks of a method."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from engine.backbone.patches import Pixels
from engine.backbone.vit import FrozenViT
from engine.heads.classifier import Classifier
from engine.methods.schedule import FAST_PATCHES, FAST_VIEWS, Schedule
from engine.settings import Settings

ALWAYS = ("method", "backbone", "image_size", "preprocess", "seed", "as_published")
TRAINING = ("epochs", "first_epochs", "batch_size", "lr", "weight_decay", "fast", "flip")


class Batch(NamedTuple):
    labels: Tensor  # counted from 0 within the task
    weights: Tensor  # each image's share of the global batch; 0 for padding
    keys: Tensor  # each image's own random integer in this epoch, for dropout
    generated: Tensor = torch.empty(0)  # what `Method.generate` gives in this step

    @staticmethod
    def unpack(targets: Tensor) -> "Batch":
        """`targets` has a row per image: its label, the size of the global batch (0 for padding) and its key."""
        labels, size, keys = targets.T.contiguous()
        return Batch(labels, torch.where(size > 0, 1 / size, 0.0), keys)


class Branch(NamedTuple):
    """One part of the feature: `head(frozen(images))`, where either may be missing.

    The output of `frozen` must never change once it has been read, because test images keep it between tasks.
    """

    frozen: Callable[[Tensor], Tensor] | None = None
    head: Callable[[Tensor], Tensor] | None = None


class Method(nn.Module):
    """For each task the loop calls `begin_task`; takes steps, if `schedule` gives one; then `end_task` and `fit`.

    All that a method learns lives in its parameters and buffers, which may grow. Random numbers come from PyTorch's
    CPU generator, which the loop seeds, and the loop moves new tensors to the device. A step is `trunk`, `loss` and
    `feed_back`: these run inside CUDA graphs, so they keep their shapes, update tensors in place and never read one
    from Python.
    """

    gpu_precision: ClassVar[str] = "fp16"
    options: ClassVar[Mapping[str, type]] = {}  # its own flags: `--GROUP.FIELD` for each group's dataclass
    reads: ClassVar[tuple[str, ...]] = ()  # which of "adapter", "retention" and "ridge_width" it uses
    adds_branches: ClassVar[bool] = False  # if later tasks do, the decoded test images are kept for them
    drifts: ClassVar[bool] = False  # if later tasks change the feature, a classifier that `follows` is told how
    fewest_images: ClassVar[int] = 0  # a smaller task takes no steps
    # Whether it takes more images of known classes. Its classifier is then one that `regrouped` can merge classes in,
    # and if it trains, it `surveys`.
    revisits: ClassVar[bool] = False
    surveys: ClassVar[bool] = False  # whether it has `survey`, which takes a pass over the task's images

    classifier: Classifier

    def __init__(self, vit: FrozenViT, settings: Settings) -> None:
        super().__init__()
        self.vit, self.settings = vit, settings
        self.task_sizes: list[int] = []

    @classmethod
    def trains(cls, settings: Settings) -> bool:
        return cls.schedule is not Method.schedule

    @classmethod
    def names_read(cls, settings: Settings) -> set[str]:
        """The settings that have an effect. Any other is refused as a flag, and is not recorded."""
        own = (f"{group}.{field.name}" for group, kind in cls.options.items() for field in dataclasses.fields(kind))
        return {*ALWAYS, *(TRAINING if cls.trains(settings) else ()), *cls.reads, *own}

    @classmethod
    def planned(cls, settings: Settings, tasks: int) -> dict[str, Any]:
        """Values, by full name, for the options whose defaults depend on other settings or on the number of tasks."""
        return {}

    @property
    def task(self) -> int:
        """The current task, counted from 0."""
        return len(self.task_sizes) - 1

    def begin_task(self, classes: int) -> None:
        self.task_sizes.append(classes)

    def schedule(self) -> Schedule | None:
        """The paper's schedule for the current task, or None if nothing trains on it."""
        return None

    def has_deep_trunk(self) -> bool:
        """Whether this task's `trunk` runs ViT blocks. `--fast` then shows few views of each image, and reuses it."""
        return False

    def hastened(self, schedule: Schedule) -> Schedule:
        """What `--fast` makes of the task's schedule."""
        return dataclasses.replace(schedule, patches=FAST_PATCHES, views=FAST_VIEWS if self.has_deep_trunk() else None)

    def survey(self, features: Tensor, labels: Tensor) -> None:
        """Called before the steps, if the method `surveys`, with the task's features as they are then."""

    def trainable(self) -> list[nn.Parameter]:
        """The parameters that this task's loss depends on."""
        raise NotImplementedError

    def generator(self) -> nn.Module | None:
        """A large trainable module that reaches the loss only through the small output of `generate`.

        Ranks then exchange that output's gradient, and each takes it back through its own copy of the module.
        """
        return None

    def generate(self) -> Tensor:
        """The generator's output, which depends on no image. `loss` finds it in `batch.generated`."""
        raise NotImplementedError

    def batch(self, targets: Tensor) -> Batch:
        batch = Batch.unpack(targets)
        return batch if self.generator() is None else batch._replace(generated=self.generate())

    def trunk(self, images: Pixels) -> Sequence[Tensor]:
        """The part of the step that depends on nothing that trains. It runs without gradients, and may run ahead."""
        return (self.vit.embed(images),)

    def loss(self, trunk: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss and a signal for `feed_back`. Both are summed over ranks, so every term carries `batch.weights`."""
        raise NotImplementedError

    def feed_back(self, signal: Tensor) -> None:
        """Called after each update."""

    def gauges(self, signal: Tensor) -> dict[str, Tensor]:
        """Scalars to log at each step."""
        return {}

    def end_task(self, trained: bool) -> None:
        """Called after the task's last step, and before any feature is extracted."""

    def freeze(self) -> None:
        """Rebuilds whatever is derived from the learnt tensors. Called after `end_task` and after loading."""

    def branches(self) -> list[Branch]:
        """The parts that are joined into the feature. A branch keeps its place in the list from task to task."""
        raise NotImplementedError

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]], counts: Tensor) -> None:
        """Fits the classifier to the features and labels of the task's training images, `counts` in each class."""
        self.classifier.learn(batches, counts)

    def scores(self, features: Tensor) -> Tensor:
        """[batch, classes so far]"""
        return self.classifier(features)

    def features(self, images: Tensor) -> Tensor:
        parts = []
        for frozen, head in self.branches():
            part = frozen(images) if frozen else images
            parts.append(head(part) if head else part)
        return torch.cat(parts, dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(self.features(images))
