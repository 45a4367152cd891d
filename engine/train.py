"""`python -m engine.train`. PyTorch is imported only once the common flags have been found sound."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from data_shards import cli
from data_shards._sources.listing import HOLDOUT
from engine.cli import demo
from engine.cli.flags import PROG, TrainCommand, Typed, first_look, parse
from engine.errors import NacreError
from engine.model.sources import as_shards
from engine.run.recipes import RECIPES
from engine.store.metrics import mean
from engine.store.results import percent

if TYPE_CHECKING:
    from engine.runtime.world import World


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


def train(typed: Typed, world: "World", opened: ExitStack) -> None:
    from engine.cli.planning import overridden, plan_runs
    from engine.run.sweep import sweep

    command, speaks = typed.command, world.rank == 0
    if not command.shards:
        if speaks:
            demo.pack_digits()
        world.collect(None)
    shards, *tests = (
        opened.enter_context(as_shards(location, speaks, holdout=HOLDOUT, disk_cache_gb=command.disk_cache_gb))
        for location in (command.shards or demo.SHARDS, *command.test_shards)
    )
    plans, recipe = plan_runs(typed, shards, world.local_size, tests), RECIPES.get(command.recipe or "")
    batch_size = next((plan.settings.batch_size for plan in plans if plan.settings.batch_size), None)
    world.configure(command.deepspeed_config, batch_size, command.hardware.accumulate)
    if recipe and len(shards.classes) != recipe.classes and speaks:
        found = f"--recipe {command.recipe} is for {recipe.classes} classes, but the shards have {len(shards.classes)}"
        print(f"warning: {found}; its published figures will not be comparable", file=sys.stderr)
    for method, results in sweep(plans, world).items():
        if recipe and speaks:
            average, final = (mean([each[key] for each in results]) for key in ("average_accuracy", "final_accuracy"))
            changes = ", ".join(overridden(recipe, next(p for p in plans if p.settings.method == method), typed))
            note = f"Not the published experiment: this run changes {changes}." if changes else recipe.note
            print(
                f"{command.recipe}: average {percent(average)} (published {percent(recipe.published[0])})  "
                f"final {percent(final)} (published {percent(recipe.published[1])}). {note}"
            )


def main(args: Sequence[str] | None = None, prog: str = PROG) -> None:
    # The deepspeed launcher adds this flag; the environment says the same.
    args = [arg for arg in (sys.argv[1:] if args is None else args) if not arg.startswith("--local_rank=")]
    with cli.reporting(NacreError):
        if first_look(args, prog).list_recipes:
            list_recipes()
            return
        typed = parse(args, prog)
        world = join_world(typed.command)
        with world.guard(), ExitStack() as opened:
            train(typed, world, opened)


if __name__ == "__main__":
    cli.start(main)
