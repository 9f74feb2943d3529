import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score, roc_curve

from rayrec.tasks.click.curves import click_curves
from rayrec.tasks.click.metrics import click_metrics, gauc, probabilities
from rayrec.tasks.features.fields import keys_of


def reference_metrics(labels, scores, weights=None):
    scores = scores.astype(np.float64)
    loss, rate = log_loss(labels, scores, sample_weight=weights), np.average(labels, weights=weights)
    return {
        "auc": roc_auc_score(labels, scores, sample_weight=weights),
        "logloss": loss,
        "ne": loss / log_loss(labels, np.full(len(labels), rate), sample_weight=weights),
        "calibration": np.average(scores, weights=weights) / rate,
        "pr_auc": average_precision_score(labels, scores, sample_weight=weights),
    }


def reference_gauc(labels, scores, groups, weights):
    """An empty group is none."""
    members = [(groups == group) & (weights > 0) for group in set(groups) - {""}]
    mixed = [own for own in members if len(set(labels[own])) == 2]
    aucs = [roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in mixed]
    return np.average(aucs, weights=[weights[own].sum(dtype=np.float64) for own in mixed])


def drawn(rows, rate, decimals):
    """Logits, labels and weights. Rounding makes ties."""
    rng = np.random.default_rng(rows)
    labels = rng.random(rows) < rate
    logits = (rng.normal(size=rows) + labels - 1).round(decimals).astype(np.float32)
    return logits, labels, rng.choice(np.float32([0, 0.003, 0.5, 1, 40]), rows)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("rows", "rate", "decimals"), [(50, 0.5, 0), (5000, 0.01, 6), (600_000, 0.6, 2)])
def test_metrics_equal_scikit_learns(rows, rate, decimals, weighted):
    logits, labels, weights = drawn(rows, rate, decimals)
    weights = weights if weighted else None
    expected = reference_metrics(labels, probabilities(logits), weights)
    assert click_metrics(logits, labels, weights) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_gauc_equals_scikit_learns_and_leaves_out_rows_of_no_group(weighted):
    logits, labels, weights = drawn(900, 0.3, 1)
    users = np.array(["" if row % 3 == 0 else str(row % 100) for row in range(900)])
    scores, keys = probabilities(logits), keys_of(pa.array(users), "user", 0)
    expected = reference_gauc(labels, scores, users, weights if weighted else np.ones(900))
    assert gauc(scores, labels, keys, weights if weighted else None) == pytest.approx(expected)
    assert gauc(scores[::3], labels[::3], keys[::3]) is None


def test_weighted_curves():
    logits, labels, weights = drawn(4000, 0.3, 6)
    repeats = np.where(weights > 0, np.where(labels, 1, 4), 0)
    roc, calibration = click_curves(logits, labels, repeats.astype(np.float32)).values()
    false_rates, true_rates, _ = roc_curve(labels, logits, sample_weight=repeats, drop_intermediate=False)
    for x, y in zip(roc["x"], roc["y"], strict=True):
        assert np.hypot(false_rates - x, true_rates - y).min() < 1e-4
    _, of_repeated_rows = click_curves(logits.repeat(repeats), labels.repeat(repeats)).values()
    for axis in "xy":
        assert calibration[axis] == pytest.approx(of_repeated_rows[axis], abs=0.01)


def test_a_class_without_weight_is_no_class():
    logits, labels = np.float32([0, 0]), np.array([True, False])
    expected = {"auc": None, "logloss": pytest.approx(np.log(2)), "ne": None, "calibration": None, "pr_auc": None}
    assert click_metrics(logits, labels, np.float32([0, 2])) == expected
    assert set(click_metrics(logits, labels, np.float32([0, 0])).values()) == {None}
    assert click_curves(logits, labels, np.float32([0, 0])) == {}


def test_one_class_and_extreme_logits():
    metrics = click_metrics(np.array([-200, 200], np.float32), np.array([False, False]))
    assert metrics == {"auc": None, "logloss": 100, "ne": None, "calibration": None, "pr_auc": None}
