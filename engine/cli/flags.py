"""The flags of `engine.train`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from data_shards.locate import DISK_CACHE_GB
from engine.errors import FlagError
from engine.run.recipes import RECIPES
from engine.settings import COMMON, ORDER_SEED, CommonSettings, Hardware, flatten, require_range

PROG = "python -m engine.train"


@dataclass(frozen=True)
class TrainCommand:
    """Learn classes task by task on a frozen ViT. With no --shards, runs a demo on handwritten digits."""

    shards: str | None = None
    """A folder or URL with WebDataset shards, or anything that `nacre pack` takes, such as a folder of photos."""
    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")] = None
    """Flags from a file, and values to sweep over. Flags that are typed override it."""
    recipe: str | None = None
    """Start from the settings of a published result. Other flags still override them."""
    list_recipes: tyro.conf.FlagCreatePairsOff[bool] = False
    """Show the recipes, and exit."""
    out: Path | None = None
    """The run's folder. Default: one under runs/, named after the flags. The same command resumes it."""
    weights: Path | None = None
    """A local file with the backbone's weights, instead of timm's download."""
    tasks: int | None = None
    """How many tasks the classes are split into. Default: 10, or fewer so that each has two; 1 with --from."""
    task_sizes: tuple[int, ...] = ()
    """The number of classes in each task, instead of --tasks."""
    increment: int | None = None
    """The number of classes in each task, or in each after --base, instead of --tasks."""
    base: int | None = None
    """With --increment: the number of classes in the first task."""
    task_classes: Path | None = None
    """A JSON file with a list of class names for each task, instead of --tasks and --order-seed."""
    order_seed: int | None = ORDER_SEED
    """Shuffles the sorted class names. None keeps them sorted."""
    validation: Annotated[float | None, tyro.conf.arg(metavar="SHARE")] = None
    """Hold out this share of each class's training images, and report on them in place of the test split."""
    shots: int | None = None
    """Train on at most this many images per class."""
    long_tail: Annotated[float | None, tyro.conf.arg(metavar="RATIO")] = None
    """Thin the training images until the largest class is this many times the smallest."""
    methods: tuple[str, ...] = ()
    """One run for each of these values of --method, in subfolders of --out. A flag applies to those that read it."""
    seeds: tuple[int, ...] = ()
    """One run for each of these values of --seed, in subfolders of --out, and their mean and spread."""
    order_seeds: tuple[int, ...] = ()
    """Likewise for --order-seed. With --seeds, every combination runs."""
    parent: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """Add the shards' classes to this run's model, which is left untouched."""
    test_shards: tuple[str, ...] = ()
    """With --from: shards whose test images cover the classes learnt earlier."""
    disk_cache_gb: float = DISK_CACHE_GB
    """Disk space for the parts of remote shards that have been read."""
    checkpoint_seconds: float = 300.0
    """The time between checkpoints within a task."""
    deepspeed_config: Path | None = None
    """Under torchrun or deepspeed: your own DeepSpeed JSON. Default: ZeRO 0."""
    settings: Annotated[CommonSettings, tyro.conf.arg(name="")] = CommonSettings()
    hardware: Annotated[Hardware, tyro.conf.arg(name="")] = Hardware()

    def __post_init__(self) -> None:
        require_range(self, "", 1, math.inf, "tasks", "increment", "shots", "long_tail")
        require_range(self, "", 0, math.inf, "base")
        require_range(self, "", 0, 2**32 - 1, "order_seed", "checkpoint_seconds", "disk_cache_gb")
        if self.validation is not None and not 0 < self.validation < 1:
            raise FlagError(f"--validation is a share above 0 and below 1, such as 0.2, not {self.validation}")
        if min(self.task_sizes, default=1) < 1:
            raise FlagError("every one of --task-sizes must be at least 1")
        if self.task_sizes and self.task_classes:
            raise FlagError("give --task-sizes or --task-classes, not both")
        if self.tasks and (self.task_sizes or self.task_classes):
            raise FlagError("--task-sizes and --task-classes take the place of --tasks; give only one")
        if self.increment and (self.tasks or self.task_sizes or self.task_classes):
            raise FlagError("--increment takes the place of --tasks, --task-sizes and --task-classes; give only one")
        if self.base is not None and not self.increment:
            raise FlagError("--base needs --increment")
        if self.test_shards and not self.parent:
            raise FlagError("--test-shards only goes with --from")
        if not all(0 <= seed < 2**32 for seed in (*self.seeds, *self.order_seeds)):
            raise FlagError(f"--seeds and --order-seeds must be between 0 and {2**32 - 1}")
        if self.order_seeds and self.task_classes:
            raise FlagError("--task-classes fixes the order, so --order-seeds would repeat one run")
        if self.recipe is not None and self.recipe not in RECIPES:
            raise FlagError(f"unknown --recipe {self.recipe!r}; choose from {', '.join(RECIPES)}")
        if self.recipe and self.parent:
            raise FlagError("--from brings its own settings, and so does not go with --recipe")
        if (self.parent or self.recipe) and not self.shards:
            raise FlagError(f"{'--from' if self.parent else '--recipe'} needs --shards")


@dataclass(frozen=True)
class Typed:
    """A parsed command line."""

    command: TrainCommand
    names: frozenset[str]  # of the flags that were given, such as "pearl.depth"
    settings: dict[str, Any]  # the values of those that are settings or a method's options


def first_look(args: Sequence[str], prog: str = PROG) -> TrainCommand:
    """All but the methods' options, which cannot be known without importing PyTorch."""
    args = [arg for arg in args if arg not in ("-h", "--help")]
    return tyro.cli(TrainCommand, prog=prog, args=args, return_unknown_args=True)[0]


def parse(args: Sequence[str], prog: str = PROG) -> Typed:
    """Every built-in method's options are flags, so that one that does not apply can be refused as such."""
    from engine.methods.registry import METHODS, method_type

    command = first_look(args, prog)
    groups: dict[str, type] = {}
    for method in (*METHODS, *(command.methods or [command.settings.method])):
        for group, kind in method_type(method).options.items():
            if group in (*COMMON, *vars(command), *vars(command.hardware)):
                raise FlagError(f"--method {method} has options named {group!r}, which is one of Nacre's own flags")
            if not issubclass(groups.get(group, object), kind):
                groups[group] = kind
    fields = [(group, kind, dataclasses.field(default_factory=kind)) for group, kind in groups.items()]
    everything = dataclasses.make_dataclass("Flags", fields, bases=(TrainCommand,), frozen=True)
    parsed: Any = tyro.cli(
        everything, prog=prog, args=args, description=f"{TrainCommand.__doc__}\n\nMethods: {', '.join(METHODS)}."
    )
    values = vars(parsed.settings) | flatten({group: vars(getattr(parsed, group)) for group in groups})
    names = frozenset(name for arg in args for name in flag_names(arg))
    return Typed(parsed, names, {name: value for name, value in values.items() if name in names})


def flag_names(arg: str) -> tuple[str, ...]:
    """What a flag sets: its own name, or that without the "no" of a switch."""
    group, dot, field = arg[2:].partition("=")[0].replace("-", "_").rpartition(".")
    return (group + dot + field, group + dot + field.removeprefix("no_")) if arg.startswith("--") else ()
