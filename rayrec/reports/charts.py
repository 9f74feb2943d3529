"""Laying out a chart for the page template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

# In pixels: the size of a chart, and the edges of the area inside its axes.
WIDTH, HEIGHT = 460, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 446, 12, 224
MAX_POINTS = 1000  # a longer series is thinned

Point = tuple[float, float]
Style = Literal["main", "best", "faint", "guide", "start"]
"""A CSS class of page.html."""
Tick = tuple[float, str]
"""A position in pixels, and its label."""


@dataclass(frozen=True)
class Series:
    """Points that are drawn in one style, as a line or as dots."""

    points: Sequence[Point]
    style: Style = "main"
    line: bool = True
    title: str = ""  # shown under the pointer


@dataclass(frozen=True)
class Axis:
    """What an axis shows: numbers on a linear or logarithmic scale, or categories."""

    label: str
    log: bool = False
    categories: Sequence[str] = ()  # the names of the values 0, 1, ...
    from_zero: bool = False  # so that a small change looks small


@dataclass
class Chart:
    """Series on a pair of axes, which are scaled to hold them all."""

    title: str
    x: Axis
    y: Axis
    series: list[Series]
    x_ticks: list[Tick] = field(init=False)
    y_ticks: list[Tick] = field(init=False)

    def __post_init__(self) -> None:
        points = [point for series in self.series for point in series.points] or [(1, 1)]
        self._x = _Scale(self.x, [x for x, _ in points], LEFT, RIGHT)
        self._y = _Scale(self.y, [y for _, y in points], BOTTOM, TOP)
        self.x_ticks = self._x.ticks()
        self.y_ticks = self._y.ticks()
        self.x, self.y = self._x.named_axis(), self._y.named_axis()

    def place(self, series: Series) -> list[Point]:
        """The positions of a series' points in pixels."""
        return [(self._x(x), self._y(y)) for x, y in series.points[:: len(series.points) // MAX_POINTS + 1]]


class _Scale:
    """Maps the values on one axis to the pixels from `start` to `stop`."""

    def __init__(self, axis: Axis, values: Sequence[float], start: float, stop: float) -> None:
        self.axis = axis
        self.start = start
        self.stop = stop
        self.origin = 0.0
        low, high = self._linear(min(values)), self._linear(max(values))
        if axis.from_zero:
            low = min(low, 0)
        if axis.categories:
            self.low, self.high = -0.5, len(axis.categories) - 0.5
        else:
            margin = 0.04 * (high - low) or 0.05 * abs(low) or 1
            self.low, self.high = low - margin, high + margin

    def __call__(self, value: float) -> float:
        fraction = (self._linear(value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.stop - self.start), 1)

    def ticks(self) -> list[Tick]:
        if self.axis.categories:
            longest = max(3, 90 // len(self.axis.categories))
            names = [name if len(name) <= longest else name[: longest - 1] + "…" for name in self.axis.categories]
            return [(self(index), name) for index, name in enumerate(names)]
        spans_a_decade = self.axis.log and self.high - self.low > 0.9
        values = self._logarithmic_ticks() if spans_a_decade else self._even_ticks()
        values = [value for value in values if self.low <= self._linear(value) <= self.high]
        labels = list(map(_label, values))
        if len(set(labels)) < len(labels):  # they lie close together, far from zero
            self.origin = values[0]
            labels = [f"+{_label(float(f'{value - self.origin:.3g}'))}" for value in values]
        return [(self(value), label) for value, label in zip(values, labels, strict=True)]

    def named_axis(self) -> Axis:
        """The axis, with a label that says what the ticks count from, if that is not zero."""
        return replace(self.axis, label=f"{self.axis.label} from {self.origin:.15g}") if self.origin else self.axis

    def _logarithmic_ticks(self) -> list[float]:
        """Powers of ten and, where there are few of them, round values in between."""
        decades = range(math.floor(self.low), math.ceil(self.high) + 1)
        if len(decades) > 5:
            leading_digits = [1]
        elif len(decades) == 5:
            leading_digits = [1, 3]
        else:
            leading_digits = [1, 2, 5]
        return [digit * 10.0**decade for decade in decades[:: len(decades) // 9 + 1] for digit in leading_digits]

    def _even_ticks(self) -> list[float]:
        """The multiples of the smallest round step that divides the axis into at most six parts."""
        low, high = (10**self.low, 10**self.high) if self.axis.log else (self.low, self.high)
        unit = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
        return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]

    def _linear(self, value: float) -> float:
        return math.log10(value) if self.axis.log else value


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.6g}"
