"""The report's page: the comparison of all groups, then each run on its own. Its template escapes every name."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined

from engine.reporting.charts import Chart, Line, Point
from engine.reporting.comparison import Group, Results
from engine.store.metrics import mean
from engine.store.results import forgetting, percent, summary_line

OPENING = "<!doctype html>\n<!-- Nacre report -->\n"
COLOURS = ("#2f7ed8", "#e07b1a", "#1fa37a", "#d6455d", "#8e6bd0", "#a0794f", "#d96fb8", "#7f8b99")
PHASES = {"decode": "#9aa5b4", "train": "#4c5fa8", "fit": "#62b3c4", "evaluate": "#d9b44a"}
GAUGES = {
    "alpha": ("α", "The share of PEARL's remembered prefix that each step keeps."),
    "mae": ("mae", "How far the old classes' logits have moved, times the gain. It drives α."),
}


def render(groups: Sequence[Group]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__ or "", "."), autoescape=True, undefined=StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    seconds = [[mean([run["seconds"][p] for run in group.runs.values()]) or 0 for p in PHASES] for group in groups]
    return OPENING + environment.get_template("report.html.j2").render(
        groups=groups,
        accuracy=_curves(groups, "accuracy, %", lambda task, run: run["curve"][task]),
        forgetting=_curves(groups, "forgetting, points", lambda task, run: forgetting(run["tasks"][: task + 1])),
        phases=PHASES,
        seconds=seconds,
        longest=max(map(sum, seconds)) or 1,
        figure=_figure,
        gauges=_gauges,
        percent=percent,
        summary_line=summary_line,
    )


def _figure(group: Group, key: str) -> str:
    found = group.statistic(lambda run: run[key])
    return "n/a" if found is None else f"{found[0]:.2f}" + f" ± {found[1]:.2f}" * (len(group.runs) > 1)


def _curves(groups: Sequence[Group], label: str, value: Callable[[int, Results], float | None]) -> Chart:
    lines = []
    for n, group in enumerate(groups):
        known = accumulate(len(task["classes"]) for task in group.first["tasks"])
        found = ((classes, group.statistic(partial(value, task))) for task, classes in enumerate(known))
        points = [Point(classes, *pair) for classes, pair in found if pair]
        lines.append(Line(group.name, COLOURS[n % len(COLOURS)], points, dashed=n >= len(COLOURS)))
    return Chart(lines, "classes learnt", label, dots=True, ceiling=100)


def _gauges(run: Results) -> Iterator[tuple[Chart, str]]:
    """A chart and a note for each gauge that the run has."""
    traces = {n: task["trace"] for n, task in enumerate(run["tasks"], 1) if task["trace"]}
    starts = [0, *accumulate(trace["step"][-1] for trace in traces.values())]
    for gauge, (symbol, note) in GAUGES.items():
        lines = []
        for (n, trace), start in zip(traces.items(), starts, strict=False):
            if gauge in trace:
                points = zip(trace["step"], trace[gauge], strict=True)
                lines.append(Line(f"task {n}", COLOURS[0], [Point(start + x, y) for x, y in points if y is not None]))
        if lines:
            yield Chart(lines, "training step (one line per task)", symbol, dots=False), note
