"""The report's page: the comparison of all groups, then each run on its own. It has no script and loads nothing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from engine import metrics
from engine.charts import Line, Point, line_chart, table, tag
from engine.comparison import Group, Results
from engine.results import percent, summary_line

OPENING = "<!doctype html>\n<!-- Nacre report -->\n"
COLOURS = ("#2f7ed8", "#e07b1a", "#1fa37a", "#d6455d", "#8e6bd0", "#a0794f", "#d96fb8", "#7f8b99")
PHASES = {"decode": "#9aa5b4", "train": "#4c5fa8", "fit": "#62b3c4", "evaluate": "#d9b44a"}
GAUGES = {
    "alpha": ("α", "The share of PEARL's remembered prefix that each step keeps."),
    "mae": ("mae", "How far the old classes' logits have moved, times the gain. It drives α."),
}
CONFUSIONS = 10


def render(groups: Sequence[Group]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "Nacre report"),
        tag("style", files("engine").joinpath("report.css").read_text()),
    )
    runs = [(group, folder) for group in groups for folder in group.runs]
    body = tag(
        "body",
        tag("h1", "Nacre report"),
        tag("div", *_comparison(groups), class_="cards"),
        tag("h2", "Runs"),
        *(_run(group, folder, unfolded=n == 0) for n, (group, folder) in enumerate(runs)),
    )
    return OPENING + tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html") + "\n"


def _card(title: str, note: str, *content: Element, wide: bool = False) -> Element:
    return tag("section", tag("h3", title), tag("p", note, class_="note"), *content, class_="wide" * wide)


def _key(name: str, colour: str, dashed: bool = False) -> Element:
    return tag("span", tag("i", class_="key", style=f"color:{colour}" + ";border-top-style:dotted" * dashed), name)


def _legend(keys: Iterable[Element]) -> Element:
    return tag("div", *keys, class_="legend")


def _line(n: int, name: str, points: Sequence[Point] = ()) -> Line:
    return Line(name, COLOURS[n % len(COLOURS)], points, dashed=n >= len(COLOURS))


def _key_of(line: Line) -> Element:
    return _key(line.name, line.colour, line.dashed)


def _comparison(groups: Sequence[Group]) -> Iterator[Element]:
    def figure(group: Group, key: str) -> str:
        found = group.statistic(lambda run: run[key])
        return "n/a" if found is None else f"{found[0]:.2f}" + f" ± {found[1]:.2f}" * (len(group.runs) > 1)

    def curves(label: str, value: Callable[[int, Results], float | None]) -> Iterator[Element]:
        lines = []
        for n, group in enumerate(groups):
            known = accumulate(len(task["classes"]) for task in group.first["tasks"])
            found = ((classes, group.statistic(partial(value, task))) for task, classes in enumerate(known))
            lines.append(_line(n, group.name, [Point(classes, *pair) for classes, pair in found if pair]))
        yield line_chart(lines, "classes learnt", label, dots=True, ceiling=100)
        yield _legend(map(_key_of, lines))

    keys = [_key_of(_line(n, group.name)) for n, group in enumerate(groups)]
    rows: list[list[Element | str]] = [
        [
            tag("td", key),
            str(len(group.runs)),
            str(len(group.first["tasks"]))
            + ("" if group.first["finished"] else f" of {group.first['config']['tasks']}"),
            f"{len(group.first['by_class'])} of {len(group.first['class_order'])}",
            *(figure(group, name) for name in ("average_accuracy", "final_accuracy", "forgetting")),
        ]
        for key, group in zip(keys, groups, strict=True)
    ]
    yield _card(
        "Summary",
        "In percent. Runs that differ only in --seed or --order-seed share a row: mean ± sample standard deviation.",
        table(["Method", "Runs", "Tasks", "Classes tested", "Average", "Final", "Forgetting"], rows, "figures"),
        wide=True,
    )
    yield _card(
        "Accuracy",
        "On all classes so far, after each task. A band is ± one standard deviation.",
        *curves("accuracy, %", lambda task, run: run["curve"][task]),
    )
    yield _card(
        "Forgetting",
        "How far the earlier tasks have fallen from their best accuracy, on average.",
        *curves("forgetting, points", lambda task, run: metrics.forgetting(run["matrix"][: task + 1])),
    )
    yield _times(groups, keys)


def _times(groups: Sequence[Group], keys: Sequence[Element]) -> Element:
    means = [
        [metrics.mean([run["seconds"][phase] for run in group.runs.values()]) or 0 for phase in PHASES]
        for group in groups
    ]
    longest, rows = max(map(sum, means)) or 1, []
    for key, seconds in zip(keys, means, strict=True):
        parts = zip(seconds, PHASES.values(), strict=True)
        bars = (tag("span", style=f"width:{time / longest:.2%};background:{colour}") for time, colour in parts)
        cells = (tag("td", f"{time:,.1f}") for time in (*seconds, sum(seconds)))
        rows.append([tag("td", key), tag("td", tag("div", *bars, class_="bar")), *cells])
    header: list[Element | str] = ["Method", "", *(_key(*phase) for phase in PHASES.items()), "total"]
    return _card("Time per phase", "Seconds per run, over all tasks.", table(header, rows, "figures"), wide=True)


def _run(group: Group, folder: Path, unfolded: bool) -> Element:
    run = group.runs[folder]
    config = run["config"]
    facts = f" {group.name}, seed {config['seed']} · {summary_line(run)}" + " · unfinished" * (not run["finished"])
    details = tag(
        "details",
        tag("summary", tag("bdi", str(folder)), tag("span", facts, class_="note")),
        tag("p", f"{config['backbone']} on {config['shards']} · {run['path']}", class_="note"),
        tag("div", _matrix(run), _confusions(run), *_gauges(run), _classes(run), class_="cards"),
    )
    if unfolded:
        details.set("open", "")
    return details


def _matrix(run: Results) -> Element:
    matrix = run["matrix"]
    lowest = min((value for row in matrix for value in row if value is not None), default=0)

    def cell(value: float | None) -> Element:
        if value is None:
            return tag("td", "n/a")
        depth = 0.08 + 0.62 * (value - lowest) / (100 - lowest or 1)
        return tag("td", f"{value:.1f}", style=f"background:rgb(47 126 216 / {depth:.2f})")

    rows = [[tag("td", str(n)), *map(cell, row)] for n, row in enumerate(matrix, 1)]
    return _card(
        "Accuracy matrix",
        "Each task's accuracy (columns) after each task (rows), in percent.",
        table(["", *(str(n + 1) for n in range(len(matrix)))], rows, "matrix"),
        wide=len(matrix) > 12,
    )


def _confusions(run: Results) -> Element:
    rows = []
    for pair in run["most_confused"][:CONFUSIONS]:
        names = (tag("td", tag("bdi", pair[side])) for side in ("true", "predicted"))
        rows.append([*names, tag("td", f"{pair['images']} of {run['by_class'][pair['true']]['images']}")])
    if not rows:
        return _card("Most confused classes", "No test image was misclassified.")
    return _card(
        "Most confused classes", "After the last task.", table(["Class", "Taken for", "Images"], rows, "pairs")
    )


def _gauges(run: Results) -> Iterator[Element]:
    traces = {n: task["trace"] for n, task in enumerate(run["tasks"], 1) if task["trace"]}
    starts = [0, *accumulate(trace["step"][-1] for trace in traces.values())]
    for gauge, (symbol, note) in GAUGES.items():
        lines = []
        for (n, trace), start in zip(traces.items(), starts, strict=False):
            if gauge in trace:
                points = zip(trace["step"], trace[gauge], strict=True)
                lines.append(Line(f"task {n}", COLOURS[0], [Point(start + x, y) for x, y in points if y is not None]))
        if lines:
            chart = line_chart(lines, "training step (one line per task)", symbol, dots=False)
            yield _card(f"{symbol} over time", note, chart)


def _classes(run: Results) -> Element:
    def named(name: str) -> Element:
        score = run["by_class"].get(name)
        return tag("bdi", name, title=percent(score["accuracy"]) if score else "no test images")

    rows = [[tag("td", str(n)), tag("td", *map(named, task["classes"]))] for n, task in enumerate(run["tasks"], 1)]
    note = "Point at a class for its final accuracy."
    return _card("Classes", note, table(["Task", "Classes"], rows, "classes"), wide=True)
