"""The hook of `compare`: which metrics two models share, and how they differ in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rayrec.data.rows import Rows, take_rows
from rayrec.tasks.jackknife import Difference, Groups, block_differences

MetricsFunction = Callable[[Rows], Mapping[str, float | None]]


class ComparedMetric(NamedTuple):
    """A metric that can give the verdict of a comparison."""

    name: str
    by_default: bool = True
    """Whether it is tested when the user names no metrics."""
    tolerance: float = 0
    """When it is tested by default, a difference counts only where it is surely larger than this."""
    needs_groups: bool = False


class Comparison(ABC):
    """Compares model A with model B, both of one task."""

    metrics: list[ComparedMetric]

    @abstractmethod
    def differences(self, a: Rows, b: Rows, groups: Groups) -> dict[str, Difference]:
        """How B differs from A in each metric.

        `a` and `b` are what `eval_step` gave for the same rows, in the same order. Both have the same GROUP and the
        same WEIGHT, or neither has it.
        """


class BlockComparison(Comparison):
    """Works for any metrics, by computing them again without each block of groups."""

    def __init__(
        self, metrics_a: MetricsFunction, metrics_b: MetricsFunction, higher_is_better: Mapping[str, bool]
    ) -> None:
        self._metrics_a = metrics_a
        self._metrics_b = metrics_b
        self._higher_is_better = higher_is_better
        self.metrics = [ComparedMetric(name) for name in higher_is_better]

    def differences(self, a: Rows, b: Rows, groups: Groups) -> dict[str, Difference]:
        def measure(rows: np.ndarray) -> tuple[Mapping[str, float | None], Mapping[str, float | None]]:
            return self._metrics_a(take_rows(a, rows)), self._metrics_b(take_rows(b, rows))

        return block_differences(measure, self._higher_is_better, groups)
