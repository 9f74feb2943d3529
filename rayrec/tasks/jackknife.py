"""Intervals for the difference between two models' metrics, by leaving out one group of rows at a time.

Unlike a bootstrap, the jackknife keeps its coverage when groups are few or uneven (Hansen, "Jackknife standard errors
for clustered regression", 2022). Where a metric is a function of a few sums, its value without a group is exact and
takes no further pass: see `paired_differences`. For any other metric there is `block_differences`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

import numpy as np

SLICE_ROWS = 2**16
MAX_BLOCKS = 100
CONFIDENCE = 0.95
BETTER, WORSE, UNDECIDED = "better", "worse", "not distinguishable"

Values = dict[str, Any]
"""By name, a number or an array with one for each group. NaN where a metric is undefined."""
RowIndex = slice | np.ndarray


class Groups:
    """A division of the rows into groups that are independent of one another."""

    def __init__(self, num_rows: int, keys: np.ndarray | None = None) -> None:
        """Rows with one key form a group. Without keys, each row does."""
        self.num_rows = num_rows
        self._order = None if keys is None else np.argsort(keys)
        self._starts_group = np.ones(num_rows + 1, bool)
        if keys is not None:
            ordered = keys[self._order]
            self._starts_group[1:-1] = ordered[1:] != ordered[:-1]
        self.count = int(self._starts_group.sum()) - 1

    @property
    def largest(self) -> int:
        """The number of rows in the largest group."""
        return int(np.diff(np.flatnonzero(self._starts_group)).max())

    @property
    def num_blocks(self) -> int:
        """In how many blocks the groups are left out, where doing so one by one would take too long."""
        return min(self.count, MAX_BLOCKS)

    def __iter__(self) -> Iterator[tuple[RowIndex, np.ndarray]]:
        """Yield some whole groups at a time: their rows, and the group of each, numbered from 0."""
        start = 0
        while start < self.num_rows:
            stop = min(start + SLICE_ROWS, self.num_rows)
            stop += int(self._starts_group[stop:].argmax())
            rows = slice(start, stop) if self._order is None else self._order[start:stop]
            yield rows, np.cumsum(self._starts_group[start:stop]) - 1
            start = stop

    def blocks(self, num_blocks: int) -> np.ndarray:
        """For each row, the block that its group is dealt to.

        The deal is shuffled, with a fixed seed. Dealt in turn, a sorted file would give blocks that are too alike.
        """
        block_of_group = np.random.default_rng(0).permutation(self.count) % num_blocks
        blocks = np.empty(self.num_rows, np.int32)
        rows = slice(None) if self._order is None else self._order
        blocks[rows] = block_of_group[np.cumsum(self._starts_group[:-1]) - 1]
        return blocks


class Tally(Protocol):
    """One model's metrics, as functions of sums over the rows."""

    totals: Values

    def sums(self, rows: RowIndex, groups: np.ndarray) -> Values:
        """What leaving out each of these groups takes from the totals."""

    def metrics(self, sums: Values) -> Values:
        """The metrics of rows that have these sums."""

    def merit(self, name: str, value: Any) -> Any:
        """The metric, turned so that higher is better."""


def add_up(tally: Tally, groups: Groups) -> Values:
    """The totals of a tally's sums over all groups."""
    totals: Values = defaultdict(float)
    for rows, group_numbers in groups:
        for name, values in tally.sums(rows, group_numbers).items():
            totals[name] += values.sum(dtype=np.float64)
    return dict(totals)


class Estimate(NamedTuple):
    """A number with its standard error, which is NaN if the number is undefined without some group."""

    value: float
    error: float
    degrees_of_freedom: float

    def margin(self, confidence: float) -> float:
        """Half the width of its interval."""
        return t_quantile(self.degrees_of_freedom, confidence) * self.error if self.error > 0 else self.error


class DifferenceJson(TypedDict):
    """One entry of `metrics` in the result of `compare`. None stands for undefined."""

    a: float | None
    b: float | None
    difference: float | None
    low: float | None
    high: float | None
    verdict: str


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

    def as_json(self) -> DifferenceJson:
        change = self.change.value
        margin = self.change.margin(CONFIDENCE)
        return DifferenceJson(
            a=finite_or_none(self.a),
            b=finite_or_none(self.b),
            difference=finite_or_none(change),
            low=finite_or_none(change - margin),
            high=finite_or_none(change + margin),
            verdict=self.verdict(),
        )


def finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def paired_differences(a: Tally, b: Tally, groups: Groups) -> dict[str, Difference]:
    """For each metric that both tallies have, how B differs from A."""

    def change_and_gain(of_a: Values, of_b: Values, name: str) -> np.ndarray:
        return np.array([of_b[name] - of_a[name], b.merit(name, of_b[name]) - a.merit(name, of_a[name])])

    with np.errstate(divide="ignore", invalid="ignore"):
        all_a, all_b = a.metrics(a.totals), b.metrics(b.totals)
        on_all_rows = {name: change_and_gain(all_a, all_b, name) for name in all_a if name in all_b}
        power_sums = {name: np.zeros((2, 3)) for name in on_all_rows}
        for rows, group_numbers in groups:
            rest_a, rest_b = (_metrics_without(tally, rows, group_numbers) for tally in (a, b))
            for name, values in on_all_rows.items():
                power_sums[name] += _power_sums(change_and_gain(rest_a, rest_b, name) - values[:, None])
        differences = {}
        for name, values in on_all_rows.items():
            change = _estimate(values[0], power_sums[name][0], groups.count)
            gain = _estimate(values[1], power_sums[name][1], groups.count)
            differences[name] = Difference(float(all_a[name]), float(all_b[name]), change, gain)
    return differences


def block_differences(
    measure: Callable[[np.ndarray], tuple[Mapping[str, float | None], Mapping[str, float | None]]],
    higher_is_better: Mapping[str, bool],
    groups: Groups,
) -> dict[str, Difference]:
    """How B differs from A, where `measure` gives the metrics of both on the rows with these numbers.

    Each measuring is a pass over the rows, so the groups are left out in at most MAX_BLOCKS blocks.
    """
    num_blocks = groups.num_blocks
    blocks = groups.blocks(num_blocks)
    measured = [measure(np.arange(groups.num_rows))]
    measured += [measure(np.flatnonzero(blocks != block)) for block in range(num_blocks)]
    differences = {}
    for name, is_higher_better in higher_is_better.items():
        a, b = np.array([(of_a.get(name), of_b.get(name)) for of_a, of_b in measured], np.float64).T  # None is NaN
        differences[name] = difference_by_blocks(a, b, is_higher_better)
    return differences


def difference_by_blocks(a: np.ndarray, b: np.ndarray, higher_is_better: bool) -> Difference:
    """How B differs from A, given a metric of each on all rows and then without each block."""
    changes = b - a
    change = _estimate(changes[0], _power_sums(changes[1:] - changes[0]), len(changes) - 1)
    gain = change if higher_is_better else change._replace(value=-change.value)
    return Difference(float(a[0]), float(b[0]), change, gain)


def _metrics_without(tally: Tally, rows: RowIndex, group_numbers: np.ndarray) -> Values:
    """Each metric as an array, with its value on all rows but those of each of these groups."""
    sums = tally.sums(rows, group_numbers)
    return tally.metrics({name: total - sums[name] for name, total in tally.totals.items()})


def _power_sums(shifts: np.ndarray) -> np.ndarray:
    """The sums of the first, second and fourth powers: [..., groups] -> [..., 3]."""
    squares = shifts * shifts
    return np.stack([shifts.sum(-1), squares.sum(-1), (squares * squares).sum(-1)], axis=-1)


def _estimate(value: float, power_sums: np.ndarray, num_groups: int) -> Estimate:
    """`value` with its error, from the `_power_sums` of the shifts that leaving out each group causes."""
    first, second, fourth = power_sums
    if second == 0:
        return Estimate(float(value), 0.0, num_groups - 1)
    if not np.isfinite(second):
        return Estimate(float(value), np.nan, num_groups - 1)
    variance = max(0, second - first**2 / num_groups) * (num_groups - 1) / num_groups
    # Satterthwaite's degrees of freedom: where a few groups make most of the variance, little is known of it.
    degrees_of_freedom = 2 / max(fourth / second**2 - 1 / num_groups, 2 / (num_groups - 1))
    return Estimate(float(value), float(variance**0.5), float(degrees_of_freedom))


def t_quantile(degrees_of_freedom: float, confidence: float) -> float:
    """The bound within which Student's t lies with probability `confidence`. This spares a dependency on SciPy.

    With t = sqrt(degrees_of_freedom) tan(angle), the density is a power of the cosine, which is summed on a grid.
    """
    widest = min(np.pi / 2, 10 / degrees_of_freedom**0.5)
    edges = np.linspace(0, widest, 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees_of_freedom - 1))
    return float(degrees_of_freedom**0.5 * np.tan(np.interp(confidence * mass[-1], mass, edges[1:])))
