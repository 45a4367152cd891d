"""Runs' results, grouped so that those which differ only in their seeds are averaged."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from statistics import fmean, stdev
from typing import Any, NamedTuple

from engine.errors import NacreError
from engine.settings import flatten
from engine.store import migrate
from engine.store.results import RESULTS_FILE, RESULTS_VERSION

Results = dict[str, Any]

# Flags that leave the experiment the same. The data and the weights are compared by their hashes instead.
INCIDENTAL = ("seed", "order-seed", "shards", "weights", "from", "device", "ranks", "as-published")
PROTOCOL = ("shots", "long-tail", "validation", "tasks", "sizes", "tested", "gaps", "data")
PLANNED = ("recipe", "pearl.slice-rows", "coda.share")


@dataclass(frozen=True)
class Group:
    name: str
    runs: dict[Path, Results]

    @property
    def first(self) -> Results:
        return next(iter(self.runs.values()))

    def statistic(self, value: Callable[[Results], float | None]) -> tuple[float, float] | None:
        """The mean and the sample standard deviation over the runs that have the value."""
        known = [found for run in self.runs.values() if (found := value(run)) is not None]
        return (fmean(known), stdev(known) if len(known) > 1 else 0.0) if known else None


def runs_in(folder: Path) -> list[Path]:
    """The folder itself or, as after --seeds, the runs in its subfolders."""
    inner = [] if (folder / RESULTS_FILE).exists() else sorted(folder.glob(f"[!.]*/{RESULTS_FILE}"))
    return [path.parent for path in inner] or [folder]


def read_results(folder: Path) -> Results:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise NacreError(f"{folder} holds no {RESULTS_FILE}; give the folder of a run that has finished a task")
    try:
        results = json.loads(path.read_bytes())
        if results["format_version"] > RESULTS_VERSION:
            raise NacreError(f"{path} has format version {results['format_version']}; upgrade Nacre to read it")
        results = migrate.results(results) if results["format_version"] == 1 else results
        _traits(results)
    except (ValueError, KeyError, TypeError) as error:
        advice = "the command that made the run rebuilds it"
        raise NacreError(f"{path} is damaged, or was not written by Nacre ({error!r}); {advice}") from error
    return results


def _traits(run: Results) -> dict[str, str]:
    """What tells experiments apart, each as it would be named."""
    config = {name.replace("_", "-"): value for name, value in flatten(run["config"]).items()}
    flags = {flag: value for flag, value in config.items() if flag not in INCIDENTAL}
    sizes = [len(task["classes"]) for task in run["tasks"]]
    return {
        "maths": "as published" if run["config"]["as_published"] else "Nacre's defaults",
        "data": f"data {'+'.join(digest[:6] for digest in run['hashes']['data'])}",
        **{flag: f"{flag} {'default' if value is None else value}" for flag, value in flags.items()},
        "weights": f"weights {run['hashes']['weights'][:6]}",
        "sizes": f"classes per task {'+'.join(map(str, sizes))}",
        "tested": f"{len(run['by_class'])} classes tested" if run["untested_classes"] else "all classes tested",
        "gaps": f"{run['curve'].count(None)} tasks without a figure",
    }


def group_runs(folders: Sequence[Path]) -> list[Group]:
    """A group is named by its method, and by just enough of its traits to tell it from the method's other groups."""
    members: defaultdict[frozenset[tuple[str, str]], dict[Path, Results]] = defaultdict(dict)
    for folder in {each.resolve(): each for given in folders for each in runs_in(given)}.values():
        run = read_results(folder)
        members[frozenset(_traits(run).items())][folder] = run
    names = _names([_traits(next(iter(runs.values()))) for runs in members.values()])
    return list(map(Group, names, members.values()))


def _names(everyone: Sequence[dict[str, str]]) -> Iterator[str]:
    for traits in everyone:
        # Different data is named across methods too, because such curves cannot be compared.
        rivals = [o for o in everyone if o["method"] == traits["method"] or o.get("data") != traits.get("data")]
        words = [traits["method"].removeprefix("method "), *["as published"] * (traits["maths"] == "as published")]
        rivals = [o for o in rivals if o["maths"] == traits["maths"] or o.get("data") != traits.get("data")]
        yield ", ".join(words + _telling(traits | {"maths": ""}, [other | {"maths": ""} for other in rivals]))


def _telling(traits: dict[str, str], rivals: Sequence[dict[str, str]]) -> list[str]:
    """Just enough of the traits to tell them from the rivals'."""
    words: list[str] = []
    for key, word in traits.items():
        alike = [other for other in rivals if other.get(key) == word]
        if len(alike) < len(rivals):
            rivals, words = alike, [*words, word]
    return words


class Grid(NamedTuple):
    """The groups by method, with its settings, and by experiment: the data set, with its protocol."""

    methods: list[str]
    experiments: list[str]
    cells: dict[tuple[str, str], Group]


def arrange(groups: Sequence[Group]) -> Grid:
    everyone = [_traits(group.first) for group in groups]
    sets = [PurePosixPath(str(group.first["config"]["shards"])).name for group in groups]
    protocols = [{key: traits.get(key, f"no {key}") for key in PROTOCOL} for traits in everyone]
    experiments = [
        ", ".join([name, *_telling(own, [other for other, same in zip(protocols, sets, strict=True) if same == name])])
        for name, own in zip(sets, protocols, strict=True)
    ]
    # What follows from the experiment sets no row apart, unless two groups would otherwise share a cell.
    for ignored in ((*PROTOCOL, *PLANNED), PROTOCOL):
        methods = list(
            _names([{key: word for key, word in traits.items() if key not in ignored} for traits in everyone])
        )
        if len(cells := dict(zip(zip(methods, experiments, strict=True), groups, strict=True))) == len(groups):
            break
    return Grid(list(dict.fromkeys(methods)), list(dict.fromkeys(experiments)), cells)
