"""The runs that one command asks for: one per seed and class order, with their mean and spread."""

import dataclasses
import itertools
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from data_shards.index import ShardSet
from engine.command import TrainCommand
from engine.data.budget import host_share
from engine.data.decoded import RememberingSet
from engine.metrics import mean
from engine.recipes import RECIPES, Recipe
from engine.results import SUMMARY, flags_of, percent
from engine.run import Run
from engine.runtime.world import World


def single_commands(command: TrainCommand) -> list[TrainCommand]:
    if not (command.seeds or command.order_seeds):
        return [command]
    seeds, orders = command.seeds or [command.settings.seed], command.order_seeds or [command.order_seed]
    return [
        dataclasses.replace(
            command,
            settings=dataclasses.replace(command.settings, seed=seed),
            order_seed=order,
            out=command.out and command.out / f"order-{order}-seed-{seed}",
        )
        for order, seed in dict.fromkeys(itertools.product(orders, seeds))
    ]


def spread_line(results: Sequence[dict[str, Any]]) -> str:
    parts = []
    for label, key in SUMMARY.items():
        if None not in (values := [result[key] for result in results]):
            parts.append(f"{label} {percent(statistics.fmean(values))} ± {statistics.stdev(values):.2f}")
    return f"mean ± standard deviation of {len(results)} runs: {'  '.join(parts) or 'n/a'}"


def overridden(recipe: Recipe, command: TrainCommand) -> list[str]:
    """The flags that make this another experiment than the recipe's."""
    own = dataclasses.asdict(recipe.settings_for(command.settings.method))
    own |= {"tasks": recipe.tasks, "order_seed": recipe.order_seed}
    given = flags_of(dataclasses.asdict(command.settings)) | flags_of(vars(command))
    changed = [flag for flag, value in flags_of(own).items() if given[flag] != value and flag != "seed"]
    replacing = [flag for flag in ("task-sizes", "task-classes", "order-seeds", "validation") if given[flag]]
    return [f"--{flag}" for flag in changed + replacing]


def sweep(command: TrainCommand, shards: ShardSet, world: World) -> None:
    """The runs share one process, and so its compiled code and, as far as they fit, the decoded images."""
    recipe, commands = RECIPES.get(command.recipe or ""), single_commands(command)
    if recipe and len(shards.classes) != recipe.classes and world.rank == 0:
        found = f"--recipe {command.recipe} is for {recipe.classes} classes, but the shards have {len(shards.classes)}"
        print(f"warning: {found}; its published figures will not be comparable", file=sys.stderr)
    if len(commands) > 1:
        shards = RememberingSet.of(shards, host_share(command.hardware) / world.local_size)
    results = [Run(single, shards, world)() for single in commands]
    if world.rank > 0:
        return
    if len(results) > 1:
        print(spread_line(results))
    if recipe:
        average, final = (mean([result[key] for result in results]) for key in ("average_accuracy", "final_accuracy"))
        changes = ", ".join(overridden(recipe, command))
        note = f"Not the published experiment: this run changes {changes}." if changes else recipe.note
        print(
            f"{command.recipe}: average {percent(average)} (published {percent(recipe.published[0])})  "
            f"final {percent(final)} (published {percent(recipe.published[1])}). {note}"
        )
