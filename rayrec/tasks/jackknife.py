"""Paired intervals, by leaving out one group of rows at a time.

Every metric here is a function of a few sums, so its value without a group is exact and takes no further pass. Unlike
a bootstrap this needs no seed, and it keeps its coverage when groups are few or uneven (Hansen, "Jackknife standard
errors for clustered regression", 2022).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

SLICE_ROWS = 2**16
CONFIDENCE = 0.95
BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"

Values = dict[str, Any]
"""By name, a number or an array with one for each group. NaN where a metric is undefined."""


class Groups:
    def __init__(self, num_rows: int, keys: np.ndarray | None = None) -> None:
        """Rows with one key form a group. Without keys, each row does."""
        self._order = None if keys is None else np.argsort(keys)
        self._starts_group = np.ones(num_rows + 1, bool)
        if keys is not None:
            ordered = keys[self._order]
            self._starts_group[1:-1] = ordered[1:] != ordered[:-1]
        self.count = int(self._starts_group.sum()) - 1

    @property
    def largest(self) -> int:
        return int(np.diff(np.flatnonzero(self._starts_group)).max())

    def __iter__(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Some whole groups at a time: their rows, and the group of each, numbered from 0."""
        start, num_rows = 0, len(self._starts_group) - 1
        while start < num_rows:
            stop = min(start + SLICE_ROWS, num_rows)
            stop += int(self._starts_group[stop:].argmax())
            rows = slice(start, stop) if self._order is None else self._order[start:stop]
            yield rows, np.cumsum(self._starts_group[start:stop]) - 1
            start = stop


class Tally(Protocol):
    """One model's metrics, as functions of sums over the rows."""

    totals: Values

    def sums(self, rows: Any, groups: np.ndarray) -> Values:
        """What leaving out each of these groups takes from the totals."""

    def metrics(self, sums: Values) -> Values: ...

    def merit(self, name: str, value: Any) -> Any:
        """The metric, turned so that higher is better."""


class Estimate(NamedTuple):
    """A number with its standard error, which is NaN if the number is undefined without some group."""

    value: float
    error: float
    freedom: float

    def margin(self, confidence: float) -> float:
        """Half the width of its interval."""
        return t_quantile(self.freedom, confidence) * self.error if self.error > 0 else self.error


@dataclass(frozen=True)
class Difference:
    """One metric of two models."""

    a: float
    b: float
    change: Estimate
    """B - A."""
    gain: Estimate
    """By how much B is better."""

    @property
    def has_interval(self) -> bool:
        return bool(np.isfinite(self.change.error))

    def verdict(self, confidence: float = CONFIDENCE, tolerance: float = 0) -> str:
        """B is better or worse if the whole interval of its gain lies more than `tolerance` from zero."""
        if abs(self.gain.value) > self.gain.margin(confidence) + tolerance:
            return BETTER if self.gain.value > 0 else WORSE
        return UNDECIDED

    def as_json(self) -> dict[str, Any]:
        change, margin = self.change.value, self.change.margin(CONFIDENCE)
        numbers = {"a": self.a, "b": self.b, "difference": change, "low": change - margin, "high": change + margin}
        return {key: value if np.isfinite(value) else None for key, value in numbers.items()} | {
            "verdict": self.verdict()
        }


def paired_differences(a: Tally, b: Tally, groups: Groups) -> dict[str, Difference]:
    """For each metric that both tallies have, how B differs from A."""

    def differences(first: Values, second: Values, name: str) -> np.ndarray:
        return np.array([second[name] - first[name], b.merit(name, second[name]) - a.merit(name, first[name])])

    with np.errstate(divide="ignore", invalid="ignore"):
        of_a, of_b = a.metrics(a.totals), b.metrics(b.totals)
        whole = {name: differences(of_a, of_b, name) for name in of_a if name in of_b}
        powers: dict[str, Any] = defaultdict(float)
        for rows, numbers in groups:
            without = [each.metrics(_less(each.totals, each.sums(rows, numbers))) for each in (a, b)]
            for name in whole:
                shifts = differences(without[0], without[1], name) - whole[name][:, None]
                squares = shifts * shifts
                powers[name] += np.stack([shifts.sum(1), squares.sum(1), (squares * squares).sum(1)], axis=1)
        found = {}
        for name, values in whole.items():
            change, gain = (_estimate(*each, groups.count) for each in zip(values, powers[name], strict=True))
            found[name] = Difference(float(of_a[name]), float(of_b[name]), change, gain)
    return found


def _less(totals: Mapping[str, Any], sums: Mapping[str, Any]) -> Values:
    return {name: total - sums[name] for name, total in totals.items()}


def _estimate(value: float, powers: np.ndarray, count: int) -> Estimate:
    """`powers` are the sums of the first, second and fourth powers of the shifts that leaving out a group causes."""
    first, second, fourth = powers
    if not np.isfinite(second) or not second:
        return Estimate(float(value), np.nan if second else 0.0, count - 1)
    variance = max(0, second - first**2 / count) * (count - 1) / count
    # Satterthwaite's degrees of freedom: where a few groups make most of the variance, little is known of it.
    freedom = 2 / max(fourth / second**2 - 1 / count, 2 / (count - 1))
    return Estimate(float(value), float(variance**0.5), float(freedom))


def t_quantile(freedom: float, confidence: float) -> float:
    """The bound within which Student's t lies with this chance.

    With t = sqrt(freedom) tan(angle), the density is a power of the cosine.
    """
    widest = min(np.pi / 2, 10 / freedom**0.5)
    edges = np.linspace(0, widest, 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(confidence * mass[-1], mass, edges[1:])))
