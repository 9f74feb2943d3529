import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rayrec.tasks.click_metrics import click_metrics, probabilities


@pytest.mark.parametrize(("rows", "rate", "decimals"), [(50, 0.5, 0), (5000, 0.01, 6), (600_000, 0.6, 2)])
def test_metrics_equal_scikit_learns(rows, rate, decimals):
    rng = np.random.default_rng(rows)
    labels = rng.random(rows) < rate
    logits = (rng.normal(size=rows) + labels - 1).round(decimals).astype(np.float32)
    scores = probabilities(logits).astype(np.float64)
    loss = log_loss(labels, scores)
    expected = {
        "auc": roc_auc_score(labels, scores),
        "logloss": loss,
        "ne": loss / log_loss(labels, np.full(rows, labels.mean())),
        "calibration": scores.sum() / labels.sum(),
    }
    assert click_metrics(logits, labels) == pytest.approx(expected, rel=1e-6)


def test_one_class_and_extreme_logits():
    metrics = click_metrics(np.array([-200, 200], np.float32), np.array([False, False]))
    assert metrics == {"auc": None, "logloss": 100, "ne": None, "calibration": None}
