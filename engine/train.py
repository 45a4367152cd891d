"""`python -m engine.train`. PyTorch is imported only once the flags have been found sound."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from data_shards import cli
from data_shards.locate import open_shards
from engine import demo
from engine.command import TrainCommand
from engine.errors import NacreError
from engine.recipes import RECIPES
from engine.use import collect_seldom

if TYPE_CHECKING:
    from engine.runtime.world import World


def defaults_for(command: TrainCommand) -> TrainCommand | None:
    """What the flags that were not given fall back to, where that depends on those that were."""
    if command.recipe:
        recipe = RECIPES[command.recipe]
        settings = recipe.settings_for(command.settings.method)
        return TrainCommand(settings=settings, tasks=recipe.tasks, order_seed=recipe.order_seed)
    if command.parent:
        from engine.storage import SavedModel

        return TrainCommand(settings=SavedModel.open(command.parent).settings)
    return None if command.shards else demo.DEFAULTS


def list_recipes() -> None:
    print(f"{'recipe':<20} classes  tasks  published average / final")
    for name, recipe in RECIPES.items():
        print(
            f"{name:<20} {recipe.classes:>7}  {recipe.tasks:>5}  {recipe.published[0]:.2f} / {recipe.published[1]:.2f}"
        )


def join_world(command: TrainCommand) -> "World":
    if "LOCAL_RANK" not in os.environ:
        from engine.runtime.world import World

        return World()
    import torch

    from engine.runtime.ranks import LaunchedWorld

    return LaunchedWorld(gpu=command.hardware.device != "cpu" and torch.cuda.is_available())


def train(command: TrainCommand, world: "World") -> None:
    world.configure(command.deepspeed_config, command.settings.batch_size, command.hardware.accumulate)
    if not command.shards:
        if world.rank == 0:
            demo.pack_digits()
        world.collect(None)
    shards = open_shards(command.shards or str(demo.SHARDS))
    from engine.sweep import sweep

    sweep(command, shards, world)


def _run(command: TrainCommand) -> None:
    if command.list_recipes:
        list_recipes()
        return
    world = join_world(command)
    with world.guard():
        train(command, world)


def main(args: Sequence[str] | None = None) -> None:
    # The deepspeed launcher adds this flag; the environment says the same.
    args = [arg for arg in (sys.argv[1:] if args is None else args) if not arg.startswith("--local_rank=")]
    cli.run(TrainCommand, _run, prog="python -m engine.train", errors=(NacreError,), args=args, defaults=defaults_for)


if __name__ == "__main__":
    collect_seldom()
    main()
