"""The click and session metrics as functions of sums, which is the form that the jackknife needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayrec.tasks.click.metrics import (
    SortedClass,
    Weights,
    group_aucs,
    log_losses,
    metrics_of_sums,
    probabilities,
    ratio,
    weighted,
    weights_of,
)
from rayrec.tasks.jackknife import SLICE_ROWS, Groups, Tally, Values
from rayrec.tasks.session.metrics import rank_gains

_ROUNDING = 1e-12  # of a total of weights: no more is left where one group had it all


class ClickTally:
    def __init__(
        self, logits: np.ndarray, labels: np.ndarray, weights: Weights, groups: Groups, with_gauc: bool
    ) -> None:
        self.logits, self.labels, self.weights, self.with_gauc = logits, labels, weights, with_gauc
        self.grouped = groups.count < len(labels)
        self.scores = np.concatenate([probabilities(part) for part in _in_slices(logits)])
        self.doubled_wins = _doubled_wins(self.scores, labels, weights)
        # A pair belongs to the groups of both its rows, so these do not add up as the other sums do.
        all_wins = self.doubled_wins.sum(dtype=np.int64 if weights is None else np.float64) / 4
        self.totals = _totals(self, groups) | {"wins": all_wins}

    def sums(self, rows: Any, groups: np.ndarray) -> Values:
        labels, scores, weights = self.labels[rows], self.scores[rows], weights_of(rows, self.weights)
        each = {"clicks": labels, "others": ~labels, "predicted": scores, "loss": log_losses(self.logits[rows], labels)}
        sums: Values = {name: np.bincount(groups, weighted(values, weights)) for name, values in each.items()}
        sums["wins"] = np.bincount(groups, self.doubled_wins[rows]) / 2
        if self.grouped or self.with_gauc:
            aucs, sizes = group_aucs(scores, labels, groups, weights)
            sums["wins"] -= aucs * sums["clicks"] * sums["others"]  # pairs inside a group
            sums |= {"sized_aucs": aucs * sizes, "sizes": sizes}
        return sums

    def metrics(self, sums: Values) -> Values:
        if self.weights is not None:
            divisors = sums.keys() & {"clicks", "others", "sizes"}
            sums = sums | {
                name: np.where(sums[name] > _ROUNDING * self.totals[name], sums[name], 0) for name in divisors
            }
        metrics = metrics_of_sums(sums)
        if self.with_gauc:
            metrics["gauc"] = ratio(sums["sized_aucs"], sums["sizes"])
        return metrics

    def merit(self, name: str, value: Any) -> Any:
        return -abs(value - 1) if name == "calibration" else value if name.endswith("auc") else -value


class SessionTally:
    def __init__(self, ranks: np.ndarray, cutoffs: Sequence[int], groups: Groups) -> None:
        self.ranks, self.cutoffs = ranks, cutoffs
        self.totals = _totals(self, groups)

    def sums(self, rows: Any, groups: np.ndarray) -> Values:
        gains = rank_gains(self.ranks[rows], self.cutoffs)
        return {name: np.bincount(groups, values) for name, values in gains} | {"rows": np.bincount(groups)}

    def metrics(self, sums: Values) -> Values:
        return {name: total / sums["rows"] for name, total in sums.items() if name != "rows"}

    def merit(self, name: str, value: Any) -> Any:
        return value


def _totals(tally: Tally, groups: Groups) -> Values:
    totals: Values = defaultdict(float)
    for rows, numbers in groups:
        for name, values in tally.sums(rows, numbers).items():
            totals[name] += values.sum(dtype=np.float64)
    return dict(totals)


def _in_slices(array: np.ndarray, rows: int = SLICE_ROWS) -> list[np.ndarray]:
    return np.array_split(array, range(rows, len(array), rows))


def _doubled_wins(scores: np.ndarray, labels: np.ndarray, weights: Weights) -> np.ndarray:
    """For each row, twice the weight of its pairs with the other class that are in the right order. A tie is half."""
    positives, negatives = SortedClass(scores, labels, weights), SortedClass(scores, ~labels, weights)
    wins = np.empty(len(scores), np.uint32 if weights is None else np.float64)
    for own, clicked, found in zip(*(_in_slices(each, 2**20) for each in (scores, labels, wins)), strict=True):
        order = np.argsort(own)  # searching in ascending order stays in the cache
        for label, others in ((True, negatives), (False, positives)):
            rows = order[clicked[order] == label]
            below = others.doubled_below(own[rows])
            found[rows] = below if label else 2 * others.total - below
    return weighted(wins, weights)
