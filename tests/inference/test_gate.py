"""The verdict of `compare`: what it stops, and how often it errs."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

import rayrec
from rayrec.inference.gate import choose_checks, decide
from rayrec.tasks.catalogue.metrics import RankingComparison, RankingMetrics
from rayrec.tasks.click.objective import BinaryObjective
from rayrec.tasks.jackknife import Groups, t_quantile
from tests.commands import cli, cli_json
from tests.helpers import train
from tests.inference.test_compare import compare_clicks, simulated
from tests.tasks.click.test_weighted_metrics import SITES

CLICK_METRICS = ["auc", "logloss", "ne", "calibration", "gauc"]
TRIALS = 1000


def click_decision(a, b, labels, keys=None, weights=None, requested=()):
    rows = ({"logit": logits.astype(np.float32), "label": labels} for logits in (a, b))
    differences = compare_clicks(*rows, Groups(len(labels), keys), keys, weights)
    return decide(choose_checks(requested, "auc", BinaryObjective.compared_metrics), differences)


def assert_rate_of_false_alarms(decisions):
    """Neither clearly above the stated rate, nor so far below it that the gate would be blunt."""
    alarms, stated = sum(each.verdict == "worse" for each in decisions), decisions[0].as_json()["false_alarm_rate"]
    assert stated == 0.025
    assert 5 <= alarms <= stats.binom.ppf(0.95, TRIALS, stated)


@pytest.mark.parametrize(
    ("num_groups", "size", "shared", "kept_share", "requested"),
    [
        (1000, 1, 0, 1, ()),
        (150, 5, 0.8, 1, ()),
        (25, 20, 0.8, 1, ()),
        (150, 20, 0.8, 0.2, ()),
        (150, 5, 0.8, 1, CLICK_METRICS),
    ],
)
def test_false_alarms_between_equally_good_click_models(num_groups, size, shared, kept_share, requested):
    random, decisions = np.random.default_rng(0), []
    for _ in range(TRIALS):
        a, b, groups = simulated(random, num_groups, size, shared, errors=(0.6, 0.6))
        kept = a["label"] | (random.random(len(groups)) < kept_share)
        labels, keys = a["label"][kept], groups[kept] if shared else None
        weights = np.where(labels, 1, 1 / kept_share) if kept_share < 1 else None
        decisions.append(click_decision(a["logit"][kept], b["logit"][kept], labels, keys, weights, requested))
    assert_rate_of_false_alarms(decisions)


def session_decision(a, b, groups):
    comparison = RankingComparison(*2 * [RankingMetrics(["hr", "mrr", "ndcg"], [20])])
    differences = comparison.differences({"rank": a}, {"rank": b}, groups)
    return decide(choose_checks((), "hr@20", comparison.metrics), differences)


def test_false_alarms_between_equally_good_session_models():
    random, decisions = np.random.default_rng(0), []
    for _ in range(TRIALS):
        keys = np.repeat(np.arange(200), random.geometric(0.25, 200))
        ease = random.normal(size=200)[keys]
        a, b = (np.ceil(np.exp(ease + random.normal(size=200)[keys] + random.normal(3, 1, len(keys)))) for _ in "ab")
        decisions.append(session_decision(a, b, Groups(len(keys), keys)))
    assert_rate_of_false_alarms(decisions)


def test_a_session_model_that_finds_the_same_items_later_is_stopped():
    ranks = np.random.default_rng(0).integers(1, 40, 500)
    decision = session_decision(ranks, np.maximum(ranks, 10), Groups(500))
    assert (decision.verdict, decision.metric) == ("worse", "mrr@20")


def test_what_stops_a_click_model():
    random = np.random.default_rng(0)
    users = random.integers(2000, size=100_000)
    of_user, of_item = random.normal(size=2000)[users], random.normal(size=len(users))
    truth = of_user + of_item - 3
    labels = random.logistic(size=len(users)) < truth

    def worse_in(a, b, **options):
        verdicts = click_decision(a, b, labels, users, **options).verdicts
        return [check.metric for check, verdict in verdicts.items() if verdict == "worse"]

    assert worse_in(truth + 0.05, truth - 0.63) == ["logloss", "calibration"]
    assert worse_in(of_user - 2.6, truth - 0.63) == ["calibration"]  # its better ranking hides it from logloss
    assert worse_in(truth, 2 * truth + 1.7) == ["logloss"]  # too sure of itself, but right on average
    assert worse_in(0.5 * of_item - 2.4, of_user - 2.6) == ["gauc"]
    assert worse_in(truth - 0.03, truth - 0.04) == []
    assert worse_in(truth - 0.03, truth - 0.04, requested=["calibration"]) == ["calibration"]


@pytest.mark.parametrize("freedom", [2, 4.5, 30, 10**6])
@pytest.mark.parametrize("checks", [1, 4, 20])
def test_the_factors_of_the_intervals(freedom, checks):
    assert t_quantile(freedom, 1 - 0.05 / checks) == pytest.approx(stats.t.ppf(1 - 0.025 / checks, freedom), rel=1e-3)


def test_the_gate_stops_a_model_whose_second_label_lost_its_calibration(tmp_path):
    def log(name, seed, share_of_purchases_logged=1.0):
        random = np.random.default_rng(seed)
        site = random.integers(2, size=8000)
        click, buy = (random.random(8000) < (0.2 + 0.4 * site) * share for share in (1, share_of_purchases_logged))
        pq.write_table(pa.table({"site": site, "click": click, "buy": buy, "never": site < 0}), tmp_path / name)
        return str(tmp_path / name)

    settings = SITES | {"features.label": ["click", "buy", "never"], "optimizer.lr": 0.01}
    settings |= {"model.name": "mmoe", "model.expert_mlp": 8, "model.tower_mlp": 8, "embeddings": {"dim": 4}}
    a = train(settings, data__train=log("whole", 0), run__dir=tmp_path / "a")["run_dir"]
    b = train(settings, data__train=log("lossy", 0, 0.6), run__dir=tmp_path / "b")["run_dir"]
    today = log("today", 1)

    shown = cli("compare", a, b, today, "--gate", code=1)
    assert "B is worse than A by logloss/buy, calibration/buy" in shown
    assert "not tested: auc/never and calibration/never" in shown
    assert "in up to 2.5% of comparisons" in shown
    found = rayrec.compare(a, b, today)
    assert (found["verdict"], found["metric"]) == ("worse", "logloss/buy")
    assert found["metrics"]["calibration/buy"]["b"] == pytest.approx(0.6, abs=0.1)

    found = cli_json("compare", a, b, today, "--gate", "--metric=auc,auc/buy", "--metric=auc")
    assert (list(found["gate"]["checks"]), found["gate"]["confidence"]) == (["auc", "auc/buy"], pytest.approx(0.975))
    assert found == rayrec.compare(a, b, today, metric=["auc", "auc/buy"])
    assert rayrec.compare(a, b, today, metric="auc, ne/buy")["metric"] == "ne/buy"
    assert "auc/never is undefined" in cli("compare", a, b, today, "--metric=auc,auc/never", code=2)
