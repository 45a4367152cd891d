"""The geometry of a line chart. The page's template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 12, 42


class Point(NamedTuple):
    x: float
    y: float
    spread: float = 0.0


class Line(NamedTuple):
    name: str
    colour: str
    points: Sequence[Point]
    dashed: bool = False


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About six round numbers, from at most `low` to at least `high`."""
    if math.isclose(low, high):
        low, high = (low - 1, high) if low >= 1 else (low, high + 1)
    rough = max((high - low) / 6, whole)
    step = next(s for factor in (1, 2, 5, 10) if (s := factor * 10 ** math.floor(math.log10(rough))) >= rough)
    return [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


@dataclass
class Chart:
    """Each line lies in a band of plus and minus its spread, which is cut off at 0 and at `ceiling`."""

    lines: Sequence[Line]
    x_label: str
    y_label: str
    dots: bool
    ceiling: float = math.inf

    width, height = WIDTH, HEIGHT
    left, right, top, bottom = LEFT, WIDTH - RIGHT, TOP, HEIGHT - BOTTOM  # the edges of the plot

    def __post_init__(self) -> None:
        self.xs: list[float] = []
        if points := [point for line in self.lines for point in line.points]:
            self.xs = _ticks(min(p.x for p in points), max(p.x for p in points), whole=True)
            self.ys = _ticks(min(self._edge(p, -1) for p in points), max(self._edge(p, 1) for p in points))

    def across(self, x: float) -> float:
        return round(self.left + (x - self.xs[0]) / (self.xs[-1] - self.xs[0]) * (self.right - self.left), 1)

    def down(self, y: float) -> float:
        return round(self.bottom - (y - self.ys[0]) / (self.ys[-1] - self.ys[0]) * (self.bottom - self.top), 1)

    def outline(self, points: Sequence[Point], sign: int) -> str:
        """The line itself, or with a `sign` one edge of its band."""
        return " ".join(f"{self.across(point.x)},{self.down(self._edge(point, sign))}" for point in points)

    def _edge(self, point: Point, sign: int) -> float:
        return min(max(point.y + sign * point.spread, 0), self.ceiling)
