"""Metrics of the rank at which the next item was offered, and the comparison of two models by them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rayrec.data.rows import Rows
from rayrec.tasks.comparison import ComparedMetric, Comparison
from rayrec.tasks.jackknife import Difference, Groups, RowIndex, Values, add_up, paired_differences


def rank_gains(ranks: np.ndarray, cutoffs: Sequence[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each metric's name, and its value on every example. The metric is their mean."""
    ranks = ranks.astype(np.float64)
    for k in cutoffs:
        hits = ranks <= k
        yield f"hr@{k}", hits.astype(np.float64)
        yield f"mrr@{k}", hits / ranks
        yield f"ndcg@{k}", hits / np.log2(ranks + 1)


def metric_names(cutoffs: Sequence[int]) -> list[str]:
    return [name for name, _ in rank_gains(np.ones(0), cutoffs)]


class SessionTally:
    """The means of `rank_gains`, as a Tally for the jackknife."""

    def __init__(self, ranks: np.ndarray, cutoffs: Sequence[int], groups: Groups) -> None:
        self.ranks = ranks
        self.cutoffs = cutoffs
        self.totals = add_up(self, groups)

    def sums(self, rows: RowIndex, groups: np.ndarray) -> Values:
        gains = rank_gains(self.ranks[rows], self.cutoffs)
        return {name: np.bincount(groups, values) for name, values in gains} | {"rows": np.bincount(groups)}

    def metrics(self, sums: Values) -> Values:
        return {name: total / sums["rows"] for name, total in sums.items() if name != "rows"}

    def merit(self, name: str, value: Any) -> Any:
        return value


class SessionComparison(Comparison):
    """Compares two session models at the same cutoffs, whichever they were trained with."""

    def __init__(self, cutoffs: Sequence[int]) -> None:
        self._cutoffs = list(dict.fromkeys(cutoffs))
        # ndcg would repeat what the other two say.
        self.metrics = [
            ComparedMetric(name, by_default=not name.startswith("ndcg")) for name in metric_names(self._cutoffs)
        ]

    def differences(self, a: Rows, b: Rows, groups: Groups) -> dict[str, Difference]:
        tally_a, tally_b = (SessionTally(rows["rank"], self._cutoffs, groups) for rows in (a, b))
        return paired_differences(tally_a, tally_b, groups)
