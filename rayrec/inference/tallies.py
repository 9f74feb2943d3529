"""The click and session metrics as functions of sums, which is the form that the jackknife needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayrec.inference.jackknife import SLICE_ROWS, Groups, Tally, Values
from rayrec.tasks.click_metrics import entropy, group_aucs, log_losses, probabilities
from rayrec.tasks.session_metrics import rank_gains


class ClickTally:
    def __init__(self, logits: np.ndarray, labels: np.ndarray, groups: Groups, with_gauc: bool) -> None:
        self.logits, self.labels, self.with_gauc = logits, labels, with_gauc
        self.grouped = groups.count < len(labels)
        self.scores = np.concatenate([probabilities(part) for part in _in_slices(logits)])
        self.doubled_wins = _doubled_wins(self.scores, labels)
        # A pair belongs to the groups of both its rows, so these do not add up as the other sums do.
        self.totals = _totals(self, groups) | {"wins": self.doubled_wins.sum(dtype=np.int64) / 4}

    def sums(self, rows: Any, groups: np.ndarray) -> Values:
        labels, scores = self.labels[rows], self.scores[rows]
        each = {"rows": None, "clicks": labels, "predicted": scores, "loss": log_losses(self.logits[rows], labels)}
        sums: Values = {name: np.bincount(groups, values) for name, values in each.items()}
        sums["wins"] = np.bincount(groups, self.doubled_wins[rows]) / 2
        if self.grouped or self.with_gauc:
            aucs, weights = group_aucs(scores, labels, groups)
            sums["wins"] -= aucs * sums["clicks"] * (sums["rows"] - sums["clicks"])  # pairs inside a group
            sums |= {"weighted_aucs": aucs * weights, "weights": weights}
        return sums

    def metrics(self, sums: Values) -> Values:
        rows, clicks = sums["rows"], sums["clicks"]
        return {
            "auc": _ratio(sums["wins"], clicks * (rows - clicks)),
            "logloss": sums["loss"] / rows,
            "ne": _ratio(sums["loss"] / rows, entropy(clicks / rows)),
            "calibration": _ratio(sums["predicted"], clicks),
        } | ({"gauc": _ratio(sums["weighted_aucs"], sums["weights"])} if self.with_gauc else {})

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


def _ratio(above: Any, below: Any) -> Any:
    return np.where(below > 0, above / below, np.nan)


def _in_slices(array: np.ndarray, rows: int = SLICE_ROWS) -> list[np.ndarray]:
    return np.array_split(array, range(rows, len(array), rows))


def _doubled_wins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, twice the number of its pairs with the other class that are in the right order. A tie is half."""
    positives, negatives, wins = np.sort(scores[labels]), np.sort(scores[~labels]), np.empty(len(scores), np.uint32)
    for own, clicked, found in zip(*(_in_slices(each, 2**20) for each in (scores, labels, wins)), strict=True):
        order = np.argsort(own)  # searching in ascending order stays in the cache
        for label, others in ((True, negatives), (False, positives)):
            rows = order[clicked[order] == label]
            below = others.searchsorted(own[rows], "left") + others.searchsorted(own[rows], "right")
            found[rows] = below if label else 2 * len(others) - below
    return wins
