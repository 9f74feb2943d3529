"""Exact click metrics, in a few bytes a row.

A row of weight 3 counts as three such rows would. Where `weights` is None every row counts once, and no array of
ones is made.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.tasks.base import Curves, Metrics
from rayrec.tasks.click.features.fields import keys_of

CLICK_METRICS = ("auc", "logloss", "ne", "calibration")
Weights = np.ndarray | None
_SLICE_ROWS = 2**18


def probabilities(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700)))).astype(np.float32)


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    errors = (1 - 2.0 * labels) * logits
    return np.maximum(errors, 0) + np.log1p(np.exp(-np.abs(errors)))


def weights_of(rows: Any, weights: Weights) -> Weights:
    """The weights of the `rows`, which are given as a slice, a mask or an index."""
    return None if weights is None else weights[rows]


def weighted(values: np.ndarray, weights: Weights) -> np.ndarray:
    """Each value times its row's weight."""
    return values if weights is None else np.multiply(values, weights, dtype=np.float64)


def ratio(above: Any, below: Any) -> Any:
    """The quotient of numbers or arrays, with NaN where there is nothing to divide by."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(below > 0, np.divide(above, below), np.nan)


@cache
def missing_group() -> int:
    """The key of a row whose group is missing. Such a row belongs to no group."""
    return int(keys_of(pa.array([""]), "group", 0)[0])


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
            self.scores, self.weights = self.scores[order], weights[members][order]
            self._weight_before = np.zeros(len(order) + 1)
            np.cumsum(self.weights, dtype=np.float64, out=self._weight_before[1:])
            self.total = float(self._weight_before[-1])

    def doubled_below(self, scores: np.ndarray) -> np.ndarray:
        """Twice the weight of the rows below each of `scores`, with ties as a half. Doubling keeps counts whole."""
        below, up_to = self.scores.searchsorted(scores, "left"), self.scores.searchsorted(scores, "right")
        if self.weights is None:
            below += up_to
            return below
        return self._weight_before[below] + self._weight_before[up_to]


def metrics_of_sums(sums: Mapping[str, Any]) -> dict[str, Any]:
    """The click metrics as functions of weighted sums, which may be numbers or arrays. NaN stands for undefined.

    `clicks` and `others` are the weights of the two classes, `wins` that of their pairs which are in the right order,
    `loss` the sum of the log losses and `predicted` that of the scores.
    """
    clicks, others = sums["clicks"], sums["others"]
    rows = clicks + others
    logloss, rate = ratio(sums["loss"], rows), ratio(clicks, rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        loss_of_guessing_the_rate = -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)
    return {
        "auc": ratio(sums["wins"], clicks * others),
        "logloss": logloss,
        "ne": ratio(logloss, loss_of_guessing_the_rate),
        "calibration": ratio(ratio(sums["predicted"], rows), rate),
    }


def click_metrics(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Metrics:
    """`ne` is the log loss over that of always guessing the click rate; `calibration` is predicted over real clicks."""
    if not len(logits) or not np.isfinite(logits).all():
        return dict.fromkeys(CLICK_METRICS)
    scores, loss = np.empty_like(logits), 0.0
    for part in _slices(len(logits)):
        scores[part] = probabilities(logits[part])
        loss += float(weighted(log_losses(logits[part], labels[part]), weights_of(part, weights)).sum())
    sums = {"loss": loss, "predicted": weighted(scores, weights).sum(dtype=np.float64)}
    found = metrics_of_sums(sums | _pair_sums(scores, labels, weights))
    return {name: float(value) if np.isfinite(value) else None for name, value in found.items()}


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, with ties as a half."""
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


def click_curves(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Curves:
    """ROC and calibration, drawn from an even sample of the rows."""
    sample = np.arange(0, len(logits), len(logits) // _SLICE_ROWS + 1)
    if weights is not None:
        sample = sample[weights[sample] > 0]
    sample = sample[np.argsort(-logits[sample], kind="stable")]
    scores, clicks, weights = probabilities(logits[sample]), labels[sample], weights_of(sample, weights)
    if clicks.all() or not clicks.any() or not np.isfinite(scores).all():
        return {}
    thresholds = scores[np.linspace(0, len(scores) - 1, 60).astype(int)]
    above = np.searchsorted(-scores, -thresholds, "right")  # rows with equal scores count together
    tenths = _tenths(len(scores), weights)

    def share_above_thresholds(members: np.ndarray) -> list[float]:
        running = np.cumsum(weighted(members, weights))
        return [0, *running[above - 1] / running[-1]]

    def means_by_tenth(values: np.ndarray) -> list[float]:
        return [np.average(values[rows], weights=weights_of(rows, weights)) for rows in tenths]

    def curve(x_label: str, x: list, y_label: str, y: list) -> dict:
        return {"x_label": x_label, "y_label": y_label} | {
            axis: [float(f"{value:.4g}") for value in values] for axis, values in (("x", x), ("y", y))
        }

    false_rate, true_rate = share_above_thresholds(~clicks), share_above_thresholds(clicks)
    predicted, real = means_by_tenth(scores), means_by_tenth(clicks)
    return {
        "ROC": curve("false positive rate", false_rate, "true positive rate", true_rate),
        "Calibration, by tenths of the rows": curve("mean score", predicted, "click rate", real),
    }


def _pair_sums(scores: np.ndarray, labels: np.ndarray, weights: Weights) -> dict[str, float]:
    """The `clicks`, `others` and `wins` of `metrics_of_sums`."""
    positives, negatives = SortedClass(scores, labels, weights), SortedClass(scores, ~labels, weights)
    doubled_wins = sum(
        weighted(negatives.doubled_below(positives.scores[part]), weights_of(part, positives.weights)).sum().item()
        for part in _slices(len(positives.scores))
    )
    return {"clicks": float(positives.total), "others": float(negatives.total), "wins": doubled_wins / 2}


def _tenths(num_rows: int, weights: Weights) -> list[np.ndarray]:
    """The row numbers in up to ten runs of about equal weight."""
    if weights is None:
        return np.array_split(np.arange(num_rows), min(10, num_rows))
    running = np.cumsum(weights, dtype=np.float64)
    cuts = np.searchsorted(running, running[-1] * np.arange(1, 10) / 10, "right")
    return [rows for rows in np.split(np.arange(num_rows), cuts) if len(rows)]


def _slices(length: int) -> Iterator[slice]:
    return (slice(start, start + _SLICE_ROWS) for start in range(0, length, _SLICE_ROWS))
