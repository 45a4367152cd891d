"""Several runs in one process, with the mean and spread of those that differ only in their seeds."""

import statistics
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from data_shards.errors import ShardError
from data_shards.text import visible_lines
from engine.errors import NacreError
from engine.run.plan import Plan
from engine.run.run import run
from engine.runtime.world import World
from engine.store.results import SUMMARY, percent


def sweep(groups: Mapping[str, Sequence[Plan]], world: World) -> dict[str, list[dict[str, Any]]]:
    """Each group's results. The runs share compiled code. Without a launcher, one that fails does not stop the rest."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in groups}
    total, failed = sum(map(len, groups.values())), []
    for name, plans in groups.items():
        for plan in plans:
            try:
                results[name].append(run(plan, world))
            except Exception as error:
                if total == 1 or world.launched:
                    raise
                if not isinstance(error, NacreError | ShardError | OSError):
                    traceback.print_exc()
                print(f"failed: {visible_lines(f'{plan.folder}: {error}')}", file=sys.stderr)
                failed.append(plan.folder)
    for name, own in results.items():
        if len(own) > 1 and world.rank == 0:
            print(f"{name}: " * (len(results) > 1) + spread_line(own))
    if failed:
        raise NacreError(f"{len(failed)} of {total} runs failed, first {failed[0]}; the same command tries them again")
    return results


def spread_line(results: Sequence[dict[str, Any]]) -> str:
    parts = []
    for label, key in SUMMARY.items():
        if None not in (values := [result[key] for result in results]):
            parts.append(f"{label} {percent(statistics.fmean(values))} ± {statistics.stdev(values):.2f}")
    return f"mean ± standard deviation of {len(results)} runs: {'  '.join(parts) or 'n/a'}"
