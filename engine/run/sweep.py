"""Several runs in one process, with each method's mean and spread."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from engine.run.plan import Plan
from engine.run.run import run
from engine.runtime.world import World
from engine.store.results import SUMMARY, percent


def sweep(plans: Sequence[Plan], world: World) -> dict[str, list[dict[str, Any]]]:
    """Each method's results. The runs share compiled code."""
    results = defaultdict(list)
    for plan in plans:
        results[plan.settings.method].append(run(plan, world))
    for method, own in results.items():
        if len(own) > 1 and world.rank == 0:
            print(f"{method}: " * (len(results) > 1) + spread_line(own))
    return results


def spread_line(results: Sequence[dict[str, Any]]) -> str:
    parts = []
    for label, key in SUMMARY.items():
        if None not in (values := [result[key] for result in results]):
            parts.append(f"{label} {percent(statistics.fmean(values))} ± {statistics.stdev(values):.2f}")
    return f"mean ± standard deviation of {len(results)} runs: {'  '.join(parts) or 'n/a'}"
