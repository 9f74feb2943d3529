"""The ROC and calibration curves of a binary label, for a run's report."""

from collections.abc import Sequence

import numpy as np

from rayrec.tasks.base import Curve, Curves
from rayrec.tasks.click.metrics import Weights, probabilities, weighted, weights_of

_SAMPLE_ROWS = 2**18
_ROC_POINTS = 60


def click_curves(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Curves:
    """ROC and calibration, drawn from an even sample of the rows."""
    sample = np.arange(0, len(logits), len(logits) // _SAMPLE_ROWS + 1)
    if weights is not None:
        sample = sample[weights[sample] > 0]
    sample = sample[np.argsort(-logits[sample], kind="stable")]
    scores = probabilities(logits[sample])
    clicks = labels[sample]
    weights = weights_of(sample, weights)
    if clicks.all() or not clicks.any() or not np.isfinite(scores).all():
        return {}
    return {
        "ROC": _roc(scores, clicks, weights),
        "Calibration, by tenths of the rows": _calibration(scores, clicks, weights),
    }


def _roc(descending_scores: np.ndarray, clicks: np.ndarray, weights: Weights) -> Curve:
    thresholds = descending_scores[np.linspace(0, len(clicks) - 1, _ROC_POINTS).astype(int)]
    rows_above = np.searchsorted(-descending_scores, -thresholds, "right")  # rows with equal scores count together

    def share_above_thresholds(members: np.ndarray) -> list[float]:
        running = np.cumsum(weighted(members, weights))
        return [0, *running[rows_above - 1] / running[-1]]

    return _curve(
        "false positive rate", share_above_thresholds(~clicks), "true positive rate", share_above_thresholds(clicks)
    )


def _calibration(descending_scores: np.ndarray, clicks: np.ndarray, weights: Weights) -> Curve:
    tenths = _tenths(len(clicks), weights)

    def means_by_tenth(values: np.ndarray) -> list[float]:
        return [np.average(values[rows], weights=weights_of(rows, weights)) for rows in tenths]

    return _curve("mean score", means_by_tenth(descending_scores), "click rate", means_by_tenth(clicks))


def _curve(x_label: str, x: Sequence[float], y_label: str, y: Sequence[float]) -> Curve:
    rounded_x, rounded_y = ([float(f"{value:.4g}") for value in values] for values in (x, y))
    return Curve(x_label=x_label, y_label=y_label, x=rounded_x, y=rounded_y)


def _tenths(num_rows: int, weights: Weights) -> list[np.ndarray]:
    """The row numbers in up to ten runs of about equal weight."""
    if weights is None:
        return np.array_split(np.arange(num_rows), min(10, num_rows))
    running = np.cumsum(weights, dtype=np.float64)
    cuts = np.searchsorted(running, running[-1] * np.arange(1, 10) / 10, "right")
    return [rows for rows in np.split(np.arange(num_rows), cuts) if len(rows)]
