"""The flags of `engine.train`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from engine.settings import Hardware, Settings, require_range


@dataclass(frozen=True)
class TrainCommand:
    """Learn classes task by task on a frozen ViT. With no --shards, runs a demo on handwritten digits."""

    shards: Path | None = None
    """A folder made by `python -m data_shards.pack`."""
    out: Path | None = None
    """The run's folder. Default: one under runs/, named after the flags. The same command resumes it."""
    weights: Path | None = None
    """A local file with the backbone's weights, instead of timm's download."""
    tasks: int | None = None
    """How many tasks the classes are split into. Default: 10, half the classes if they are fewer, or 1 with --from."""
    task_sizes: tuple[int, ...] = ()
    """The number of classes in each task, instead of --tasks."""
    task_classes: Path | None = None
    """A JSON file with a list of class names for each task, instead of --tasks and --order-seed."""
    order_seed: int | None = 1993
    """Shuffles the sorted class names. None keeps them sorted."""
    parent: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Add the shards' classes to this run's model, which is left untouched."""
    test_shards: tuple[Path, ...] = ()
    """With --from: shards whose test images cover the classes learnt earlier."""
    checkpoint_seconds: float = 300.0
    """The time between checkpoints within a task."""
    deepspeed_config: Path | None = None
    """Under torchrun or deepspeed: your own DeepSpeed JSON. Default: ZeRO 0."""
    settings: Annotated[Settings, tyro.conf.arg(name="")] = Settings()
    hardware: Annotated[Hardware, tyro.conf.arg(name="")] = Hardware()

    def __post_init__(self) -> None:
        require_range(self, "", 1, math.inf, "tasks")
        require_range(self, "", 0, 2**32 - 1, "order_seed", "checkpoint_seconds")
        if min(self.task_sizes, default=1) < 1:
            raise ValueError("every one of --task-sizes must be at least 1")
        if self.task_sizes and self.task_classes:
            raise ValueError("give --task-sizes or --task-classes, not both")
        if self.test_shards and not self.parent:
            raise ValueError("--test-shards only goes with --from")
        if self.parent and not self.shards:
            raise ValueError("--from needs the new classes' --shards")
