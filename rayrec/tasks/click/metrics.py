"""Exact metrics of a binary label, in a few bytes a row. `metrics_of_sums` defines them for `eval` and `compare`.

A row of weight 3 counts as three such rows would. Where `weights` is None every row counts once, and no array of
ones is made.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from rayrec.tasks.base import Metrics
from rayrec.tasks.evaluation import missing_group
from rayrec.tasks.jackknife import Groups, RowIndex, Values, add_up, finite_or_none

CLICK_METRICS = ("auc", "logloss", "ne", "calibration", "pr_auc")
Weights = np.ndarray | None
_SLICE_ROWS = 2**18
_SORTED_ROWS = 2**20
_ROUNDING = 1e-12  # of a total of weights: no more is left where one group had it all


def probabilities(logits: np.ndarray) -> np.ndarray:
    """The sigmoid, computed in float64 so that small scores keep their order."""
    return (1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700)))).astype(np.float32)


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's binary cross-entropy, in a form that cannot overflow."""
    errors = (1 - 2.0 * labels) * logits
    return np.maximum(errors, 0) + np.log1p(np.exp(-np.abs(errors)))


def weights_of(rows: RowIndex, weights: Weights) -> Weights:
    """The weights of the `rows`, which are given as a slice, a mask or an index."""
    return None if weights is None else weights[rows]


def weighted(values: np.ndarray, weights: Weights) -> np.ndarray:
    """Each value times its row's weight."""
    return values if weights is None else np.multiply(values, weights, dtype=np.float64)


def ratio(numerator: Any, denominator: Any) -> Any:
    """The quotient of numbers or arrays, with NaN where there is nothing to divide by."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(denominator > 0, np.divide(numerator, denominator), np.nan)


class SortedClass:
    """The rows of one class, clicked or not, in ascending order of their scores."""

    def __init__(self, scores: np.ndarray, members: np.ndarray, weights: Weights) -> None:
        self.scores = scores[members]
        self.weights: Weights = None
        self.total: float = len(self.scores)
        if weights is None:
            self.scores.sort()
        else:
            order = np.argsort(self.scores)
            self.scores = self.scores[order]
            self.weights = weights[members][order]
            self._weight_before = np.zeros(len(order) + 1)
            np.cumsum(self.weights, dtype=np.float64, out=self._weight_before[1:])
            self.total = float(self._weight_before[-1])

    def doubled_below(self, scores: np.ndarray) -> np.ndarray:
        """Twice the weight of the rows below each of `scores`, with ties as a half. Doubling keeps counts whole."""
        return self.below(scores) + self.below(scores, "right")

    def below(self, scores: np.ndarray, side: Literal["left", "right"] = "left") -> np.ndarray:
        """The weight of the rows below each of `scores`. With the side `right`, that includes their ties."""
        places = self.scores.searchsorted(scores, side)
        return places if self.weights is None else self._weight_before[places]


def metrics_of_sums(sums: Values) -> Values:
    """The click metrics as functions of weighted sums, which may be numbers or arrays. NaN stands for undefined.

    `clicks` and `others` are the weights of the two classes, `wins` that of their pairs which are in the right order,
    `loss` the sum of the log losses and `predicted` that of the scores.
    """
    clicks, others = sums["clicks"], sums["others"]
    rows = clicks + others
    logloss = ratio(sums["loss"], rows)
    rate = ratio(clicks, rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        loss_of_guessing_the_rate = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)
    return {
        "auc": ratio(sums["wins"], clicks * others),
        "logloss": logloss,
        "ne": ratio(logloss, loss_of_guessing_the_rate),
        "calibration": ratio(ratio(sums["predicted"], rows), rate),
    }


def click_metrics(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Metrics:
    """The metrics of all rows.

    `ne` is the log loss over that of always guessing the click rate, and `calibration` is predicted over real clicks.
    `pr_auc` is the average precision: over the clicks, the share of clicks among the rows that score at least as high.
    """
    if not len(logits) or not np.isfinite(logits).all():
        return dict.fromkeys(CLICK_METRICS)
    scores = np.empty_like(logits)
    sums: Values = defaultdict(float)
    for part in _slices(len(logits)):
        scores[part] = probabilities(logits[part])
        for name, values in _row_terms(logits[part], scores[part], labels[part]).items():
            sums[name] += weighted(values, weights_of(part, weights)).sum(dtype=np.float64)
    sums |= _pair_sums(scores, labels, weights)
    metrics = metrics_of_sums(sums) | {"pr_auc": ratio(sums["precisions"], sums["clicks"])}
    return {name: finite_or_none(value) for name, value in metrics.items()}


def precisions(clicks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The precision at some thresholds, given the weight of the `clicks` and of all `rows` that reach each."""
    return np.divide(clicks, rows, out=np.zeros(rows.shape), where=rows > 0)


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The probability that a positive outscores a negative, with ties as a half."""
    sums = _pair_sums(scores, labels, None)
    pairs = sums["clicks"] * sums["others"]
    return sums["wins"] / pairs if pairs else None


def gauc(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: Weights = None) -> float | None:
    """The mean of the groups' AUCs, weighted by their rows. Groups of one class, and rows of no group, are left out."""
    if not np.isfinite(scores).all():
        return None
    keys, numbers = np.unique(groups, return_inverse=True)
    aucs, sizes = group_aucs(scores, labels.astype(bool, copy=False), numbers, weights)
    sizes[keys == missing_group()] = 0
    return float(aucs @ sizes / sizes.sum()) if sizes.any() else None


def group_aucs(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, weights: Weights = None
) -> tuple[np.ndarray, np.ndarray]:
    """For groups numbered from 0, the AUC and the total weight of each; both are 0 where it has one class."""
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
    keys = groups.astype(np.int64) << 32
    keys += bits ^ (bits >> 31 & 0x7FFFFFFF)  # now they sort by group, and then by score
    positives, negatives = SortedClass(keys, labels, weights), SortedClass(keys, ~labels, weights)
    del bits, keys
    count = int(groups.max(initial=-1)) + 1
    clicks, others = (np.bincount(groups[rows], weights_of(rows, weights), count) for rows in (labels, ~labels))
    below = weighted(negatives.doubled_below(positives.scores) / 2, positives.weights)
    in_earlier_groups = np.cumsum(others) - others
    wins = np.bincount((positives.scores + 2**31) >> 32, below, count) - clicks * in_earlier_groups
    pairs = clicks * others
    return np.divide(wins, pairs, out=np.zeros(count), where=pairs > 0), np.where(pairs > 0, clicks + others, 0)


class ClickTally:
    """The sums behind `click_metrics` and `gauc` for each group of rows, as a Tally for the jackknife."""

    def __init__(
        self, logits: np.ndarray, labels: np.ndarray, weights: Weights, groups: Groups, with_gauc: bool
    ) -> None:
        self.logits = logits
        self.labels = labels
        self.weights = weights
        self.with_gauc = with_gauc
        self.has_larger_groups = groups.count < len(labels)
        self.scores = np.concatenate([probabilities(logits[part]) for part in _slices(len(logits))])
        self.doubled_wins = _doubled_wins_by_row(self.scores, labels, weights)
        # A pair belongs to the groups of both its rows, so these do not add up as the other sums do.
        all_wins = self.doubled_wins.sum(dtype=np.int64 if weights is None else np.float64) / 4
        self.totals = add_up(self, groups) | {"wins": all_wins}

    def sums(self, rows: RowIndex, groups: np.ndarray) -> Values:
        labels, scores, weights = self.labels[rows], self.scores[rows], weights_of(rows, self.weights)
        terms = {"clicks": labels, "others": ~labels} | _row_terms(self.logits[rows], scores, labels)
        sums: Values = {name: np.bincount(groups, weighted(values, weights)) for name, values in terms.items()}
        sums["wins"] = np.bincount(groups, self.doubled_wins[rows]) / 2
        if self.has_larger_groups or self.with_gauc:
            aucs, sizes = group_aucs(scores, labels, groups, weights)
            sums["wins"] -= aucs * sums["clicks"] * sums["others"]  # pairs inside a group
            sums |= {"sized_aucs": aucs * sizes, "sizes": sizes}
        return sums

    def metrics(self, sums: Values) -> Values:
        if self.weights is not None:
            sums = dict(sums)
            for name in sums.keys() & {"clicks", "others", "sizes"}:  # which the metrics divide by
                sums[name] = np.where(sums[name] > _ROUNDING * self.totals[name], sums[name], 0)
        metrics = metrics_of_sums(sums)
        if self.with_gauc:
            metrics["gauc"] = ratio(sums["sized_aucs"], sums["sizes"])
        return metrics

    def merit(self, name: str, value: Any) -> Any:
        if name == "calibration":
            return -abs(value - 1)
        return value if name in ("auc", "gauc") else -value


def _row_terms(logits: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """What each row adds, before its weight, to the `loss` and `predicted` of `metrics_of_sums`."""
    return {"loss": log_losses(logits, labels), "predicted": scores}


def _pair_sums(scores: np.ndarray, labels: np.ndarray, weights: Weights) -> dict[str, float]:
    """The `clicks`, `others` and `wins` of `metrics_of_sums`, and the sum of the `precisions` at the clicks."""
    positives, negatives = SortedClass(scores, labels, weights), SortedClass(scores, ~labels, weights)
    doubled_wins, precision_sum = 0, 0.0
    for part in _slices(len(positives.scores)):
        thresholds, own_weights = positives.scores[part], weights_of(part, positives.weights)
        others_below = negatives.below(thresholds)
        doubled_wins += weighted(others_below + negatives.below(thresholds, "right"), own_weights).sum().item()
        clicks = positives.total - positives.below(thresholds)
        precision_sum += weighted(precisions(clicks, clicks + (negatives.total - others_below)), own_weights).sum()
    clicks_and_others = {"clicks": float(positives.total), "others": float(negatives.total)}
    return clicks_and_others | {"wins": doubled_wins / 2, "precisions": precision_sum}


def _doubled_wins_by_row(scores: np.ndarray, labels: np.ndarray, weights: Weights) -> np.ndarray:
    """For each row, twice the weight of its pairs with the other class that are in the right order. A tie is half."""
    positives, negatives = SortedClass(scores, labels, weights), SortedClass(scores, ~labels, weights)
    wins = np.empty(len(scores), np.uint32 if weights is None else np.float64)
    for part in _slices(len(scores), _SORTED_ROWS):
        order = np.argsort(scores[part])  # searching in ascending order stays in the cache
        is_clicked = labels[part][order]
        clicked, others = order[is_clicked], order[~is_clicked]
        wins[part][clicked] = negatives.doubled_below(scores[part][clicked])
        wins[part][others] = 2 * positives.total - positives.doubled_below(scores[part][others])
    return weighted(wins, weights)


def _slices(length: int, size: int = _SLICE_ROWS) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))
