"""The curves of a label for a run's report: ROC and calibration, or a regression's calibration and errors."""

from collections.abc import Sequence

import numpy as np

from rayrec.tasks.base import Curve, Curves
from rayrec.tasks.click.metrics import Weights, probabilities, weighted, weights_of

_SAMPLE_ROWS = 2**18
_ROC_POINTS = 60


def click_curves(logits: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Curves:
    """ROC and calibration, drawn from an even sample of the rows."""
    sample = _descending_sample(logits, weights)
    scores = probabilities(logits[sample])
    clicks = labels[sample]
    weights = weights_of(sample, weights)
    if clicks.all() or not clicks.any() or not np.isfinite(scores).all():
        return {}
    return {
        "ROC": _roc(scores, clicks, weights),
        "Calibration, by tenths of the rows": _calibration(scores, clicks, weights, "click rate"),
    }


def regression_curves(scores: np.ndarray, labels: np.ndarray, weights: Weights = None) -> Curves:
    """Calibration and the distribution of the errors, drawn from an even sample of the rows."""
    sample = _descending_sample(scores, weights)
    scores, labels, weights = scores[sample], labels[sample], weights_of(sample, weights)
    if not len(sample) or not np.isfinite(scores).all():
        return {}
    errors = scores - labels
    order = np.argsort(errors)
    running = np.cumsum(weighted(np.ones(len(order)), weights_of(order, weights)))
    percents = np.arange(1, 100)
    percentiles = errors[order][running.searchsorted(running[-1] * percents / 100)]
    by_percentile = _curve("percentile of the rows", percents.tolist(), "score - label", percentiles.tolist())
    by_percentile["ideal"] = "zero"
    return {
        "Calibration, by tenths of the rows": _calibration(scores, labels, weights, "mean label"),
        "Errors": by_percentile,
    }


def _descending_sample(scores: np.ndarray, weights: Weights) -> np.ndarray:
    """The numbers of an even sample of the rows that have weight, from the highest score down."""
    sample = np.arange(0, len(scores), len(scores) // _SAMPLE_ROWS + 1)
    if weights is not None:
        sample = sample[weights[sample] > 0]
    return sample[np.argsort(-scores[sample], kind="stable")]


def _roc(descending_scores: np.ndarray, clicks: np.ndarray, weights: Weights) -> Curve:
    thresholds = descending_scores[np.linspace(0, len(clicks) - 1, _ROC_POINTS).astype(int)]
    rows_above = np.searchsorted(-descending_scores, -thresholds, "right")  # rows with equal scores count together

    def share_above_thresholds(members: np.ndarray) -> list[float]:
        running = np.cumsum(weighted(members, weights))
        return [0, *running[rows_above - 1] / running[-1]]

    return _curve(
        "false positive rate", share_above_thresholds(~clicks), "true positive rate", share_above_thresholds(clicks)
    )


def _calibration(descending_scores: np.ndarray, labels: np.ndarray, weights: Weights, y_label: str) -> Curve:
    tenths = _tenths(len(labels), weights)

    def means_by_tenth(values: np.ndarray) -> list[float]:
        return [np.average(values[rows], weights=weights_of(rows, weights)) for rows in tenths]

    return _curve("mean score", means_by_tenth(descending_scores), y_label, means_by_tenth(labels))


def _curve(x_label: str, x: Sequence[float], y_label: str, y: Sequence[float]) -> Curve:
    return Curve(x_label=x_label, y_label=y_label, x=_rounded(x), y=_rounded(y))


def _rounded(values: Sequence[float]) -> list[float]:
    """The values with four significant digits, besides the leading ones that they all share."""
    span = max(values) - min(values)
    shared_digits = int(np.log10(max(1, np.abs(values).max() / span))) if span else 12
    return [float(f"{value:.{4 + shared_digits}g}") for value in values]


def _tenths(num_rows: int, weights: Weights) -> list[np.ndarray]:
    """The row numbers in up to ten runs of about equal weight."""
    if weights is None:
        return np.array_split(np.arange(num_rows), min(10, num_rows))
    running = np.cumsum(weights, dtype=np.float64)
    cuts = np.searchsorted(running, running[-1] * np.arange(1, 10) / 10, "right")
    return [rows for rows in np.split(np.arange(num_rows), cuts) if len(rows)]
