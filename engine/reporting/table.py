"""A paper's table: a row per method, and columns per experiment, as CSV, LaTeX or Markdown. Names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from data_shards.text import cell, visible
from engine.reporting.comparison import Grid, Group, Results

FIRST, LAST = "Method", "Trained parameters"
MEASURES: dict[str, Callable[[Results], float | None]] = {
    "average": lambda run: run["average_accuracy"],
    "final": lambda run: run["final_accuracy"],
    "balanced": lambda run: run.get("balanced_accuracy"),
}
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}",
}  # fmt: skip


class Figure(NamedTuple):
    mean: str
    spread: str | None = None  # of several runs
    best: bool = False


class Column(NamedTuple):
    heading: str
    figures: list[Figure | None]
    spreads: bool = False


def _columns(grid: Grid) -> Iterator[Column]:
    for experiment in grid.experiments:
        groups = [grid.cells.get((row, experiment)) for row in grid.methods]
        shown = {name: [_figure(group, value) for group in groups] for name, value in MEASURES.items()}
        if shown["balanced"] == shown["final"] or not any(shown["balanced"]):
            del shown["balanced"]
        for name, figures in shown.items():
            best = max((float(figure.mean) for figure in figures if figure), default=None)
            marked = [figure and figure._replace(best=float(figure.mean) == best) for figure in figures]
            yield Column(f"{experiment} {name}", marked, spreads=True)
        yield Column(
            f"{experiment} time (s)", [_whole(group, lambda run: sum(run["seconds"].values())) for group in groups]
        )
    rows = [[group for (row, _), group in grid.cells.items() if row == method] for method in grid.methods]
    sizes = [[_whole(group, lambda run: run.get("trained_parameters")) for group in groups] for groups in rows]
    yield Column(LAST, [max(filter(None, row), key=lambda size: int(size.mean), default=None) for row in sizes])


def _figure(group: Group | None, value: Callable[[Results], float | None]) -> Figure | None:
    if not group or not (pair := group.statistic(value)):
        return None
    return Figure(f"{pair[0]:.2f}", f"{pair[1]:.2f}" if len(group.runs) > 1 else None)


def _whole(group: Group | None, value: Callable[[Results], float | None]) -> Figure | None:
    pair = group and group.statistic(value)
    return Figure(f"{pair[0]:.0f}") if pair else None


def as_csv(grid: Grid) -> str:
    """Each deviation has a column of its own, so that every figure is a number."""
    table = [[FIRST, *map(cell, grid.methods)]]
    for heading, figures, spreads in _columns(grid):
        table.append([cell(heading), *(figure.mean if figure else "" for figure in figures)])
        if spreads:
            table.append([cell(f"{heading} deviation"), *((figure and figure.spread) or "" for figure in figures)])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(zip(*table, strict=True))
    return text.getvalue()


def _rows(grid: Grid, escape: Callable[[str], str], plus_minus: str, bold: str) -> Sequence[Sequence[str]]:
    def text(figure: Figure | None) -> str:
        if figure is None:
            return "n/a"
        return (bold if figure.best else "{}").format(figure.mean) + (
            plus_minus + figure.spread if figure.spread else ""
        )

    table = [[FIRST, *(escape(visible(name)) for name in grid.methods)]]
    table += [[escape(visible(heading)), *map(text, figures)] for heading, figures, _ in _columns(grid)]
    return list(zip(*table, strict=True))


def as_latex(grid: Grid) -> str:
    header, *rows = _rows(grid, lambda text: text.translate(str.maketrans(_LATEX)), r" $\pm$ ", r"\textbf{{{}}}")
    first, *others = (" & ".join(row) + r" \\" for row in (header, *rows))
    start = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join([start, r"\toprule", first, r"\midrule", *others, r"\bottomrule", "\\end{tabular}\n"])


def as_markdown(grid: Grid) -> str:
    header, *rows = _rows(grid, lambda text: re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text), " ± ", "**{}**")
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
