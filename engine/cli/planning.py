"""From a command line to its runs' plans. What the flags leave open comes from --from, a recipe or the demo."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data_shards.index import ShardSet, short_name
from data_shards.locate import without_credentials
from engine.cli import demo
from engine.cli.config import as_toml
from engine.cli.flags import TrainCommand, Typed
from engine.data import tasks
from engine.data.budget import host_share
from engine.data.decoded import RememberingSet
from engine.data.fingerprints import unlearnt_tests
from engine.data.protocols import thinned
from engine.data.validation import held_out
from engine.errors import FlagError, NacreError
from engine.methods.base import TRAINING
from engine.methods.registry import refuse_unread, resolve, trusted, used
from engine.model.features import tested_classes
from engine.model.model import refuse_known
from engine.run.folder import identity_in
from engine.run.plan import Plan
from engine.run.recipes import RECIPES, Recipe
from engine.settings import Settings, flag
from engine.store import migrate
from engine.store.record import FORMAT_VERSION, Tasks
from engine.store.saved import SEEN, SavedModel

# What may differ from the run named by --from. Anything else would change the meaning of what that run has learnt.
ADJUSTABLE = (*TRAINING, "retention", "loss", "seed")
PROTOCOL = ("task_sizes", "task_classes", "base", "increment", "shots", "long_tail", "validation")


def plan_groups(
    variants: Mapping[str, Typed], sets: Mapping[str, ShardSet], local_ranks: int
) -> dict[str, tuple[Typed, list[Plan]]]:
    """The plans that differ only in their seeds, by variant and method. `sets` are by location."""
    groups: dict[str, tuple[Typed, list[Plan]]] = {}
    if len(variants) > 1:
        room = host_share(next(iter(variants.values())).command.hardware) / local_ranks / len(sets)
        sets = {location: RememberingSet.of(shards, room) for location, shards in sets.items()}
    planned = []
    for variant, typed in variants.items():
        shards, *tests = (sets[each] for each in (typed.command.shards or str(demo.SHARDS), *typed.command.test_shards))
        for plan in plan_runs(typed, shards, local_ranks, tests, variant):
            if (run := (plan.identity, plan.weights, plan.hardware)) not in planned:  # it may ignore what is swept
                planned.append(run)
                groups.setdefault(f"{variant} {plan.settings.method}".strip(), (typed, []))[1].append(plan)
    return groups


def plan_runs(
    typed: Typed, shards: ShardSet, local_ranks: int, tests: Sequence[ShardSet] = (), variant: str = ""
) -> list[Plan]:
    """One for each method, class order and seed. They share the decoded images, as far as those fit.

    `variant` starts the names of their subfolders.
    """
    command = typed.command
    if command.methods and "method" in typed.names:
        raise FlagError("give --method or --methods, not both")
    recipe, parent = RECIPES.get(command.recipe or ""), SavedModel.open(command.parent) if command.parent else None
    order = recipe.order_seed if recipe and "order_seed" not in typed.names else command.order_seed
    methods, orders, seeds = command.methods or [None], command.order_seeds or [order], command.seeds or [None]
    runs = list(dict.fromkeys(itertools.product(methods, orders, seeds)))
    if len(runs) > 1:
        shards = RememberingSet.of(shards, host_share(command.hardware) / local_ranks)
    sources, plans = _sources(command, [shards, *tests], parent), []
    for method, order, seed in runs:
        given: dict[str, Any] = (
            typed.settings | ({"method": method} if method else {}) | ({} if seed is None else {"seed": seed})
        )
        base = _base(command, recipe, parent, given.get("method"))
        parts = [variant] * bool(variant) + ([short_name(method)] if method else [])
        parts += [f"order-{order}-seed-{given.get('seed', base.seed)}"] if command.seeds or command.order_seeds else []
        plans.append(_plan(command, base, given, order, sources, parent, command.out and command.out / "-".join(parts)))
    if all(plan.begun_in_format == FORMAT_VERSION for plan in plans):  # such flags used to be accepted
        refuse_unread([plan.settings for plan in plans], typed.settings)
    return plans


def overridden(recipe: Recipe, plan: Plan, typed: Typed) -> list[str]:
    """The flags that make this another experiment than the recipe's."""
    own = used(resolve(recipe.settings_for(plan.settings.method), len(plan.tasks))) | {"method": recipe.settings.method}
    own |= {"tasks": recipe.tasks, "order_seed": recipe.order_seed}
    given = used(plan.settings) | {"tasks": len(plan.tasks), "order_seed": plan.origin["order_seed"]}
    changed = [name for name, value in own.items() if given.get(name, value) != value and name != "seed"]
    replacing = [name for name in (*PROTOCOL, "order_seeds") if name in typed.names]
    return [flag(name) for name in changed + replacing]


def _sources(command: TrainCommand, sources: list[ShardSet], parent: SavedModel | None) -> list[ShardSet]:
    if parent and sources[1:] and not command.validation and (seen := parent.tensors().get(SEEN)) is not None:
        sources = [sources[0], *(unlearnt_tests(source, seen[:, 0].numpy()) for source in sources[1:])]
    if (
        command.validation
        and parent
        and command.test_shards
        and parent.record.environment["config"].get("validation") != command.validation
    ):
        raise NacreError(
            f"--from {parent.folder} was not trained with --validation {command.validation}, so it may "
            "have seen the images that would be held out of --test-shards; leave --test-shards out"
        )
    first, *others = (held_out(source, command.validation) if command.validation else source for source in sources)
    return [thinned(first, command.shots, command.long_tail), *others]


def _base(command: TrainCommand, recipe: Recipe | None, parent: SavedModel | None, method: str | None) -> Settings:
    """What the settings that were not given fall back to."""
    if parent:
        stored = parent.record.as_settings()
        return stored.changed({"method": trusted(stored.method, method, f"--from {parent.folder}")})
    if recipe:
        return recipe.settings_for(method or recipe.settings.method)
    return Settings() if command.shards else demo.settings_for(method)


def _plan(
    command: TrainCommand, base: Settings, given: dict[str, Any], order: int | None, sources: list[ShardSet],
    parent: SavedModel | None, out: Path | None,
) -> Plan:  # fmt: skip
    held = identity_in(out) if out and not (parent and out.resolve().is_relative_to(parent.folder.resolve())) else None
    version = held.begun_in_format if held else FORMAT_VERSION
    if version == 1:
        base = (base if command.shards else Settings(**migrate.DEMO_DEFAULTS)).changed(migrate.DEFAULTS)
    inherited = parent.record.tasks if parent else []
    added = _tasks(command, sources[0].classes, order, version)
    refuse_known((name for task in added for name in task), inherited, "add only new classes, or use `nacre learn`")
    for source in sources[1:]:
        if tested_classes(source).isdisjoint(name for task in inherited + added for name in task):
            raise NacreError(
                f"--test-shards {source.folder} has no test image of any of the model's classes, or only learnt ones"
            )
    settings = resolve(base.changed(given), len(inherited + added))
    if parent:
        wanted = settings.flat()
        for name, value in used(base).items():
            if name.partition(".")[0] not in ADJUSTABLE and wanted[name] != value:
                raise NacreError(f"{flag(name)} must stay {value}, as in --from {parent.folder}")
    origin = {
        "shards": without_credentials(command.shards or str(sources[0].folder)),
        "recipe": command.recipe,
        "from": parent and str(parent.folder),
        "tasks": len(inherited + added),
        "order_seed": order,
        "validation": command.validation,
    } | {name: value for name in ("shots", "long_tail") if (value := getattr(command, name))}
    resolved = {name: getattr(command, name) for name in (*PROTOCOL, "recipe", "weights")} | {
        "shards": command.shards and origin["shards"],
        "tasks": None if command.task_sizes or command.task_classes or command.increment else len(added),
        "order_seed": "None" if order is None else order,
        "from": command.parent,
        "test_shards": tuple(map(without_credentials, command.test_shards)),
        "precision": command.hardware.precision,
    }
    plan = Plan(
        settings, inherited + added, sources, command.validation, parent, command.weights, command.hardware,
        command.checkpoint_seconds, origin, out, version, as_toml(resolved | dict(sorted(used(settings).items()))),
    )  # fmt: skip
    if parent and plan.folder.resolve().is_relative_to(parent.folder.resolve()):
        raise NacreError(f"--out must lie outside --from {parent.folder}, which is left untouched")
    return plan


def _tasks(command: TrainCommand, classes: tuple[str, ...], order: int | None, version: int) -> Tasks:
    if command.task_classes:
        return tasks.read_task_classes(command.task_classes, classes)
    if command.recipe:
        count = RECIPES[command.recipe].tasks
    elif command.parent or not command.shards:
        count = 1 if command.parent else demo.TASKS
    else:
        count = (migrate if version == 1 else tasks).default_count(len(classes))
    if command.increment:
        sizes: Sequence[int] = tasks.incremental_sizes(len(classes), command.base, command.increment)
    else:
        sizes = command.task_sizes or tasks.even_sizes(len(classes), command.tasks or count)
    return tasks.cut(tasks.class_order(classes, order), sizes)
