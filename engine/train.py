"""`python -m engine.train`. PyTorch is imported only once the common flags have been found sound."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from data_shards import cli
from data_shards._sources.listing import HOLDOUT
from engine.cli import demo
from engine.cli.config import command_lines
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


def train(variants: Mapping[str, Typed], world: "World", opened: ExitStack) -> None:
    from engine.cli.planning import overridden, plan_groups
    from engine.run.sweep import sweep

    commands, speaks = [typed.command for typed in variants.values()], world.rank == 0
    if not all(command.shards for command in commands):
        if speaks:
            demo.pack_digits()
        world.collect(None)
    sets = {}
    for command in commands:
        for location in (command.shards or str(demo.SHARDS), *command.test_shards):
            if location not in sets:
                source = as_shards(location, speaks, holdout=HOLDOUT, disk_cache_gb=command.disk_cache_gb)
                sets[location] = opened.enter_context(source)
    groups = plan_groups(variants, sets, world.local_size)
    sizes = (plan.settings.batch_size for _, plans in groups.values() for plan in plans)
    world.configure(commands[0].deepspeed_config, next(filter(None, sizes), None), commands[0].hardware.accumulate)
    for name, count in {(c.recipe, len(sets[c.shards].classes)) for c in commands if c.recipe and c.shards and speaks}:
        if count != RECIPES[name].classes:
            found = f"--recipe {name} is for {RECIPES[name].classes} classes, but the shards have {count}"
            print(f"warning: {found}; its published figures will not be comparable", file=sys.stderr)
    for name, results in sweep({name: plans for name, (_, plans) in groups.items()}, world).items():
        typed, plans = groups[name]
        if (recipe := RECIPES.get(typed.command.recipe or "")) and speaks:
            average, final = (mean([each[key] for each in results]) for key in ("average_accuracy", "final_accuracy"))
            changes = ", ".join(overridden(recipe, plans[0], typed))
            note = f"Not the published experiment: this run changes {changes}." if changes else recipe.note
            print(
                f"{typed.command.recipe}: average {percent(average)} (published {percent(recipe.published[0])})  "
                f"final {percent(final)} (published {percent(recipe.published[1])}). {note}"
            )


def main(args: Sequence[str] | None = None, prog: str = PROG) -> None:
    # The deepspeed launcher adds this flag; the environment says the same.
    args = [arg for arg in (sys.argv[1:] if args is None else args) if not arg.startswith("--local_rank=")]
    with cli.reporting(NacreError):
        lines = command_lines(args)
        if any(first_look(line, prog).list_recipes for line in lines.values()):
            list_recipes()
            return
        variants = {name: parse(line, prog) for name, line in lines.items()}
        world = join_world(next(iter(variants.values())).command)
        with world.guard(), ExitStack() as opened:
            train(variants, world, opened)


if __name__ == "__main__":
    cli.start(main)
