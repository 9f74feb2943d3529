"""Laying out a chart for the page template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

WIDTH, HEIGHT = 460, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 446, 12, 224
MAX_POINTS = 1000


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    style: Literal["main", "best", "faint", "guide", "start"] = "main"
    line: bool = True
    title: str = ""  # shown under the pointer


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    categories: Sequence[str] = ()  # for the values 0, 1, ...


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    x_ticks: list[tuple[float, str]] = field(init=False)
    y_ticks: list[tuple[float, str]] = field(init=False)

    def __post_init__(self) -> None:
        xs, ys = zip(*[point for series in self.series for point in series.points] or [(1, 1)], strict=True)
        self._x, self._y = _Scale(self.x, xs, LEFT, RIGHT), _Scale(self.y, ys, BOTTOM, TOP)
        self.x_ticks, self.y_ticks = self._x.ticks(), self._y.ticks()

    def place(self, series: Series) -> list[tuple[float, float]]:
        return [(self._x(x), self._y(y)) for x, y in series.points[:: len(series.points) // MAX_POINTS + 1]]


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, stop: float) -> None:
        self.axis, self.start, self.stop = axis, start, stop
        low, high = self._linear(min(values)), self._linear(max(values))
        if axis.categories:
            self.low, self.high = -0.5, len(axis.categories) - 0.5
        else:
            margin = 0.04 * (high - low) or 0.05 * abs(low) or 1
            self.low, self.high = low - margin, high + margin

    def __call__(self, value: float) -> float:
        return round(
            self.start + (self._linear(value) - self.low) / (self.high - self.low) * (self.stop - self.start), 1
        )

    def ticks(self) -> list[tuple[float, str]]:
        if self.axis.categories:
            room = max(3, 90 // len(self.axis.categories))
            names = [name if len(name) <= room else name[: room - 1] + "…" for name in self.axis.categories]
            return [(self(at), name) for at, name in enumerate(names)]
        if self.axis.log and self.high - self.low > 0.9:
            decades = range(math.floor(self.low), math.ceil(self.high) + 1)
            firsts = (1,) if len(decades) > 5 else (1, 3) if len(decades) > 4 else (1, 2, 5)
            values = [first * 10.0**decade for decade in decades[:: len(decades) // 9 + 1] for first in firsts]
        else:
            low, high = (10**self.low, 10**self.high) if self.axis.log else (self.low, self.high)
            unit = 10 ** math.floor(math.log10((high - low) / 6))
            step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
            values = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [(self(value), _label(value)) for value in values if self.low <= self._linear(value) <= self.high]

    def _linear(self, value: float) -> float:
        return math.log10(value) if self.axis.log else value


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.6g}"
