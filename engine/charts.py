"""Markup for the report. It is built as a tree and never from strings, so that any name stays text."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 52, 16, 12, 42


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    element = Element(name, {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def table(header: Sequence[Element | str], rows: Sequence[Sequence[Element | str]], kind: str) -> Element:
    """A string becomes a cell; an element must be one."""
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) if isinstance(cell, str) else cell for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body), class_=kind), class_="scroll")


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


def line_chart(lines: Sequence[Line], x_label: str, y_label: str, dots: bool, ceiling: float = math.inf) -> Element:
    """Each line lies in a band of plus and minus its spread, which is cut off at 0 and at `ceiling`."""
    points = [point for line in lines for point in line.points]
    if not points:
        return tag("p", "Nothing was measured.", class_="note")

    def edge(point: Point, sign: int) -> float:
        return min(max(point.y + sign * point.spread, 0), ceiling)

    xs = _ticks(min(p.x for p in points), max(p.x for p in points), whole=True)
    ys = _ticks(min(edge(p, -1) for p in points), max(edge(p, 1) for p in points))

    def across(x: float) -> float:
        return round(LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (WIDTH - LEFT - RIGHT), 1)

    def down(y: float) -> float:
        return round(HEIGHT - BOTTOM - (y - ys[0]) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM), 1)

    def outline(points: Sequence[Point], sign: int) -> str:
        return " ".join(f"{across(point.x)},{down(edge(point, sign))}" for point in points)

    svg = tag("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"{y_label} by {x_label}")
    for y in ys:
        svg.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=down(y), y2=down(y)))
        svg.append(tag("text", f"{y:g}", x=LEFT - 6, y=down(y) + 4, text_anchor="end"))
    svg.extend(tag("text", f"{x:g}", x=across(x), y=HEIGHT - BOTTOM + 17, text_anchor="middle") for x in xs)
    svg.append(tag("text", x_label, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))
    turned = f"translate(11 {(TOP + HEIGHT - BOTTOM) / 2}) rotate(-90)"
    svg.append(tag("text", y_label, transform=turned, text_anchor="middle"))
    for name, colour, own, dashed in lines:
        if any(point.spread for point in own):
            svg.append(tag("polygon", points=f"{outline(own, 1)} {outline(own[::-1], -1)}", fill=colour))
        dashes = "6 4" if dashed else "none"
        svg.append(tag("polyline", tag("title", name), points=outline(own, 0), stroke=colour, stroke_dasharray=dashes))
        for x, y, spread in own if dots or len(own) == 1 else ():
            hint = tag("title", f"{name}: {y:.4g}" + (f" ± {spread:.2f}" if spread else ""))
            svg.append(tag("circle", hint, cx=across(x), cy=down(y), r=3, fill=colour))
    return svg
