"""The flags of `engine.train`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from engine.recipes import RECIPES
from engine.settings import Hardware, Settings, require_range


@dataclass(frozen=True)
class TrainCommand:
    """Learn classes task by task on a frozen ViT. With no --shards, runs a demo on handwritten digits."""

    shards: str | None = None
    """A folder or URL with WebDataset shards, such as `python -m data_shards.pack` writes."""
    recipe: str | None = None
    """Start from the settings of a published result. Other flags still override them."""
    list_recipes: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show the recipes, and exit."""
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
    validation: Annotated[float | None, tyro.conf.arg(metavar="SHARE")] = None
    """Hold out this share of each class's training images, and report on them in place of the test split."""
    seeds: tuple[int, ...] = ()
    """One run for each of these values of --seed, in subfolders of --out, and their mean and spread."""
    order_seeds: tuple[int, ...] = ()
    """Likewise for --order-seed. With --seeds, every combination runs."""
    parent: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Add the shards' classes to this run's model, which is left untouched."""
    test_shards: tuple[str, ...] = ()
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
        if self.validation is not None and not 0 < self.validation < 1:
            raise ValueError(f"--validation is a share above 0 and below 1, such as 0.2, not {self.validation}")
        if min(self.task_sizes, default=1) < 1:
            raise ValueError("every one of --task-sizes must be at least 1")
        if self.task_sizes and self.task_classes:
            raise ValueError("give --task-sizes or --task-classes, not both")
        if self.tasks and (self.task_sizes or self.task_classes) and self.shards and not self.recipe:
            raise ValueError("--task-sizes and --task-classes take the place of --tasks; give only one")
        if self.test_shards and not self.parent:
            raise ValueError("--test-shards only goes with --from")
        if not all(0 <= seed < 2**32 for seed in (*self.seeds, *self.order_seeds)):
            raise ValueError(f"--seeds and --order-seeds must be between 0 and {2**32 - 1}")
        if self.order_seeds and self.task_classes:
            raise ValueError("--task-classes fixes the order, so --order-seeds would repeat one run")
        if self.recipe is not None and self.recipe not in RECIPES:
            raise ValueError(f"unknown --recipe {self.recipe!r}; choose from {', '.join(RECIPES)}")
        if self.recipe and self.parent:
            raise ValueError("--from brings its own settings, and so does not go with --recipe")
        if (self.parent or self.recipe) and not self.shards:
            raise ValueError(f"{'--from' if self.parent else '--recipe'} needs --shards")
