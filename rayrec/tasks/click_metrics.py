"""Exact click metrics, in a few bytes a row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rayrec.tasks.base import Curves, Metrics

_SLICE_ROWS = 2**18


def probabilities(logits: np.ndarray) -> np.ndarray:
    return (1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700)))).astype(np.float32)


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    errors = (1 - 2.0 * labels) * logits
    return np.maximum(errors, 0) + np.log1p(np.exp(-np.abs(errors)))


def entropy(rate: Any) -> Any:
    """The log loss of always guessing the click rate."""
    return -rate * np.log(rate) - (1 - rate) * np.log1p(-rate)


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The chance that a positive outscores a negative, with ties as a half."""
    positives, negatives = scores[labels], scores[~labels]
    if not len(positives) or not len(negatives):
        return None
    positives.sort()
    negatives.sort()
    doubled_wins = sum(
        int(
            negatives.searchsorted(positives[part], "left").sum()
            + negatives.searchsorted(positives[part], "right").sum()
        )
        for part in _slices(len(positives))
    )
    return doubled_wins / (2 * len(positives) * len(negatives))


def gauc(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float | None:
    """The mean of the groups' AUCs, weighted by their rows. Groups of one class are left out."""
    if not np.isfinite(scores).all():
        return None
    aucs, rows = group_aucs(scores, labels.astype(bool, copy=False), np.unique(groups, return_inverse=True)[1])
    return float(aucs @ rows / rows.sum()) if rows.any() else None


def group_aucs(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups numbered from 0, the AUC and the rows of each; both are 0 where it has one class."""
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)  # the sum turns -0 into 0
    keys = groups.astype(np.int64) << 32
    keys += bits ^ (bits >> 31 & 0x7FFFFFFF)  # now they sort by group, and then by score
    positives, negatives = keys[labels], keys[~labels]
    positives.sort()
    negatives.sort()
    rows = np.bincount(groups)
    clicks = np.bincount(groups[labels], minlength=len(rows))
    others = rows - clicks
    below = (negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")) / 2
    wins = np.bincount((positives + 2**31) >> 32, below, len(rows)) - clicks * (np.cumsum(others) - others)
    return wins / np.maximum(clicks * others, 1), rows * (clicks * others > 0)


def click_metrics(logits: np.ndarray, labels: np.ndarray) -> Metrics:
    """`ne` is the log loss over that of always guessing the click rate; `calibration` is predicted over real clicks."""
    if not len(logits) or not np.isfinite(logits).all():
        return dict.fromkeys(("auc", "logloss", "ne", "calibration"))
    scores, loss = np.empty_like(logits), 0.0
    for part in _slices(len(logits)):
        scores[part] = probabilities(logits[part])
        loss += float(log_losses(logits[part], labels[part]).sum())
    logloss, rate = loss / len(labels), float(labels.mean())
    return {
        "auc": auc(scores, labels),
        "logloss": logloss,
        "ne": logloss / float(entropy(rate)) if 0 < rate < 1 else None,
        "calibration": float(scores.mean(dtype=np.float64)) / rate if rate else None,
    }


def click_curves(logits: np.ndarray, labels: np.ndarray) -> Curves:
    """ROC and calibration, drawn from an even sample of the rows."""
    stride = len(logits) // _SLICE_ROWS + 1
    order = np.argsort(-logits[::stride], kind="stable")
    scores, clicks = probabilities(logits[::stride][order]), labels[::stride][order]
    if clicks.all() or not clicks.any() or not np.isfinite(scores).all():
        return {}
    thresholds = scores[np.linspace(0, len(scores) - 1, 60).astype(int)]
    above = np.searchsorted(-scores, -thresholds, "right")  # rows with equal scores count together
    found = np.cumsum(clicks)[above - 1]
    bins = np.array_split(np.arange(len(scores)), min(10, len(scores)))

    def curve(x_label: str, x: list, y_label: str, y: list) -> dict:
        return {"x_label": x_label, "y_label": y_label} | {
            axis: [float(f"{value:.4g}") for value in values] for axis, values in (("x", x), ("y", y))
        }

    false_rate, true_rate = [0, *(above - found) / (~clicks).sum()], [0, *found / clicks.sum()]
    predicted, real = [scores[rows].mean() for rows in bins], [clicks[rows].mean() for rows in bins]
    return {
        "ROC": curve("false positive rate", false_rate, "true positive rate", true_rate),
        "Calibration, by tenths of the rows": curve("mean score", predicted, "click rate", real),
    }


def _slices(length: int) -> Iterator[slice]:
    return (slice(start, start + _SLICE_ROWS) for start in range(0, length, _SLICE_ROWS))
