"""The accuracy curves as a figure for a paper: a panel per experiment."""

import io
from itertools import accumulate

import numpy as np

from data_shards.text import visible
from engine.errors import NacreError
from engine.reporting.comparison import Grid
from engine.reporting.page import COLOURS

CREATOR = "Nacre report"
MARKERS = "osD^v"


def as_figure(grid: Grid, kind: str) -> bytes:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise NacreError("a figure needs the plots extra: pip install 'nacre-cil[plots]'") from None
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42, "svg.fonttype": "none", "font.size": 9}):
        figure, lines = Figure((3.4 * len(grid.experiments) + 1.6, 2.9), layout="constrained"), {}
        for axes, experiment in zip(
            figure.subplots(1, len(grid.experiments), squeeze=False)[0], grid.experiments, strict=True
        ):
            for n, method in enumerate(grid.methods):
                if group := grid.cells.get((method, experiment)):
                    known = list(accumulate(len(task["classes"]) for task in group.first["tasks"]))
                    curves = np.array([run["curve"] for run in group.runs.values()], float)
                    mean, colour = curves.mean(0), COLOURS[n % len(COLOURS)]
                    (lines[method],) = axes.plot(
                        known, mean, color=colour, marker=MARKERS[n % len(MARKERS)], markersize=3
                    )
                    if len(curves) > 1:
                        spread = curves.std(0, ddof=1)
                        axes.fill_between(known, mean - spread, mean + spread, color=colour, alpha=0.15, linewidth=0)
            axes.set(title=visible(experiment), xlabel="Classes learnt", ylabel="Accuracy, %")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        figure.legend(lines.values(), list(map(visible, lines)), loc="outside right center", frameon=False)
        figure.savefig(file := io.BytesIO(), format=kind, metadata={"Creator": CREATOR})
    return file.getvalue()
