"""Metrics of the ranks at which a query's targets were offered, and the comparison of two models by them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.base import Metrics
from rayrec.tasks.catalogue.search import NEVER
from rayrec.tasks.comparison import ComparedMetric, Comparison
from rayrec.tasks.jackknife import Difference, Groups, RowIndex, Values, add_up, paired_differences

RANK, POPULAR_RANK, TOP = "rank", "popular_rank", "top"
"""What `eval_step` gives for each query: the ranks of its targets by the model and by popularity, and its top items
[queries, largest cutoff]. Ranks are an array if each query has one target, and else Ragged with at least one each."""


@dataclass(frozen=True)
class RankingMetrics:
    """Some of `hr`, `mrr`, `ndcg` and `recall` at some cutoffs. Each is a mean over the queries.

    `hr` is whether any target is among the top k, `mrr` is by the best target, and `recall` is the share of targets.
    """

    kinds: Sequence[str]
    cutoffs: Sequence[int]

    @property
    def names(self) -> list[str]:
        return [f"{kind}@{k}" for k in self.cutoffs for kind in self.kinds]

    def gains(self, ranks: np.ndarray | Ragged) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each metric's name, and its value for every query."""
        ranks = ranks if isinstance(ranks, Ragged) else Ragged(np.arange(len(ranks) + 1), ranks)
        queries, lengths = ranks.row_numbers(), ranks.lengths
        best = np.full(len(ranks), float(NEVER))
        np.minimum.at(best, queries, ranks.values.astype(np.float64))
        discounts = 1 / np.log2(ranks.values + 1.0)
        ideal = np.cumsum(1 / np.log2(np.arange(lengths.max(initial=1)) + 2))
        for k in self.cutoffs:
            hits = ranks.values <= k
            by_kind = {
                "hr": (best <= k).astype(np.float64),
                "mrr": (best <= k) / best,
                "ndcg": np.bincount(queries, hits * discounts, len(ranks)) / ideal[lengths.clip(1, k) - 1],
                "recall": np.bincount(queries, hits, len(ranks)) / lengths.clip(min=1),
            }
            yield from ((f"{kind}@{k}", by_kind[kind]) for kind in self.kinds)

    def of(self, observed: Rows, num_items: int) -> Metrics:
        """The model's metrics, the share of all items that any query's top k holds, and the baseline's metrics."""

        def means(ranks: np.ndarray | Ragged, prefix: str) -> Metrics:
            return {prefix + name: float(gains.mean()) if len(gains) else None for name, gains in self.gains(ranks)}

        coverage: Metrics = {}
        for k in self.cutoffs:
            top = observed[TOP][:, :k]
            coverage[f"coverage@{k}"] = len(np.unique(top[top != NO_ITEM])) / num_items if len(top) else None
        return means(observed[RANK], "") | coverage | means(observed[POPULAR_RANK], "popular_")


class RankingTally:
    """The means of `RankingMetrics.gains`, as a Tally for the jackknife."""

    def __init__(self, ranks: np.ndarray | Ragged, metrics: RankingMetrics, groups: Groups) -> None:
        self._ranks = ranks
        self._metrics = metrics
        self.totals = add_up(self, groups)

    def sums(self, rows: RowIndex, groups: np.ndarray) -> Values:
        ranks = self._ranks[rows] if isinstance(rows, slice) else self._ranks.take(rows)
        sums = {name: np.bincount(groups, values) for name, values in self._metrics.gains(ranks)}
        return sums | {"rows": np.bincount(groups)}

    def metrics(self, sums: Values) -> Values:
        return {name: total / sums["rows"] for name, total in sums.items() if name != "rows"}

    def merit(self, name: str, value: Any) -> Any:
        return value


class RankingComparison(Comparison):
    """Compares two models at the cutoffs of both. By default it shows the first two kinds of metric."""

    def __init__(self, a: RankingMetrics, b: RankingMetrics) -> None:
        self._metrics = RankingMetrics(a.kinds, list(dict.fromkeys([*a.cutoffs, *b.cutoffs])))
        self.metrics = [
            ComparedMetric(name, by_default=name.partition("@")[0] in a.kinds[:2]) for name in self._metrics.names
        ]

    def differences(self, a: Rows, b: Rows, groups: Groups) -> dict[str, Difference]:
        tally_a, tally_b = (RankingTally(rows[RANK], self._metrics, groups) for rows in (a, b))
        return paired_differences(tally_a, tally_b, groups)
