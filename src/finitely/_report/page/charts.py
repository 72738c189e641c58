"""Magnitudes over steps or modules, on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from finitely._report import words
from finitely._report.page.markup import Markup, tag

Points = Sequence[tuple[int, float]]


class Line(NamedTuple):
    name: str
    points: Points
    style: str = ""


class _Frame(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    steps: tuple[int, int]
    decades: tuple[float, float]

    def x(self, step: int) -> float:
        first, last = self.steps
        share = (step - first) / (last - first) if last > first else 0.5
        return self.left + share * (self.right - self.left)

    def y(self, value: float) -> float:
        low, high = self.decades
        share = min(max((math.log10(value) - low) / (high - low), 0), 1)
        return self.bottom - share * (self.bottom - self.top)

    def line(self, line: Line) -> Markup:
        places = [(self.x(step), self.y(value)) for step, value in line.points]
        if len(places) == 1:  # one step has no slope, and is drawn as a level
            (x, y), reach = places[0], 2 if self.steps[0] < self.steps[1] else 30
            places = [(x - reach, y), (x + reach, y)]
        peak = words.magnitude(max(value for _, value in line.points))
        title = tag("title", f"{line.name}: up to {peak}")
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        return tag(f"polyline.{line.style}", title, points=points)

    def level(self, kind: str, value: float) -> Markup:
        return tag(f"line.{kind}", x1=self.left, x2=self.right, y1=self.y(value), y2=self.y(value))


def decades(values: Sequence[float]) -> tuple[float, float]:
    low, high = math.log10(min(values)), math.log10(max(values))
    margin = max((high - low) * 0.09, 0.5)
    return low - margin / 2, high + margin


def panel(
    title: str,
    lines: Sequence[Line],
    steps: tuple[int, int],
    limits: Mapping[str, float] | None = None,
    birth: int | None = None,
    unit: str = "step",
) -> Markup:
    limits = limits or {}
    values = [*(value for line in lines for _, value in line.points), *limits.values()]
    frame = _Frame(40, 6, 326, 168, steps, decades(values))
    drawing = tag(
        "svg.chart",
        _axes(frame, unit),
        None if birth is None else _birth(frame, birth, unit),
        (frame.line(line) for line in sorted(lines, key=lambda line: line.style == "first")),
        (frame.level("limit", value) for value in limits.values()),
        (tag("text.limit", name, x=frame.left + 4, y=frame.y(v) - 4) for name, v in limits.items()),
        viewBox="0 0 334 188",
        role="img",
        aria_label=f"{title} over {unit}s",
    )
    return tag("figure", tag("figcaption", title), drawing)


def sparkline(
    line: Line, steps: tuple[int, int], span: tuple[float, float], limit: float
) -> Markup:
    frame = _Frame(1, 1, 109, 27, steps, span)
    return tag("svg.spark", frame.level("limit", limit), frame.line(line), viewBox="0 0 110 28")


def _birth(frame: _Frame, step: int, unit: str) -> Markup:
    x, label = frame.x(step), tag("title", f"born in {unit} {step}")
    return tag("line.birth", label, x1=x, x2=x, y1=frame.top, y2=frame.bottom)


def _axes(frame: _Frame, unit: str) -> Iterator[Markup]:
    low, high = frame.decades
    every = next(n for n in (1, 2, 3, 5, 10, 20, 50, 200) if (high - low) / n <= 6)
    for power in range(math.ceil(low / every) * every, min(math.floor(high), 308) + 1, every):
        if value := 10.0**power:
            label = f"{value:g}" if -2 <= power <= 3 else f"1e{power}"
            yield frame.level("grid", value)
            yield tag("text.end", label, x=frame.left - 5, y=frame.y(value) + 3.5)
    first, last = frame.steps
    yield tag("line.axis", x1=frame.left, x2=frame.right, y1=frame.bottom, y2=frame.bottom)
    if last == first:
        yield tag("text.middle", f"{unit} {first}", x=frame.x(first), y=frame.bottom + 15)
        return
    yield tag("text", f"{unit} {first}", x=frame.left, y=frame.bottom + 15)
    yield tag("text.end", str(last), x=frame.right, y=frame.bottom + 15)
    if last - first > 3:
        middle = (first + last) // 2
        yield tag("text.middle", str(middle), x=frame.x(middle), y=frame.bottom + 15)
