import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn.metrics import (
    average_precision_score,
    log_loss,
    mean_absolute_error,
    roc_auc_score,
    root_mean_squared_error,
)

import rayrec
from rayrec.data.rows import take_rows
from rayrec.tasks import jackknife
from rayrec.tasks.catalogue.metrics import RankingMetrics, RankingTally
from rayrec.tasks.click import precision_recall
from rayrec.tasks.click.comparison import compare_outcomes
from rayrec.tasks.click.metrics import click_metrics, gauc, probabilities
from rayrec.tasks.click.objective import BinaryObjective, Outcomes
from rayrec.tasks.click.regression import RegressionObjective
from rayrec.tasks.comparison import BlockComparison
from rayrec.tasks.jackknife import Groups, paired_differences
from tests.commands import cli, cli_json
from tests.helpers import NAMES, SMALL, lines, scores, table, train, write
from tests.shop import DIN, SHOP, shop_table, write_shop
from tests.tasks.session.test_models import MODELS, SESSIONS


def simulated(random, num_groups, size, shared, errors=(0.7, 0.6)):
    """Two models' logits. Rows of a group share part of their click rate, and part of each model's error."""
    groups = np.repeat(np.arange(num_groups), np.ceil(size * random.lognormal(0, shared, num_groups)).astype(int))

    def noise():
        return random.normal(size=len(groups)) + shared * random.normal(size=num_groups)[groups]

    truth = noise() - 1
    labels = random.logistic(size=len(groups)) < truth
    a, b = ({"logit": (truth + error * noise()).astype(np.float32), "label": labels} for error in errors)
    return a, b, groups


def compare_clicks(a, b, groups, keys=None, weights=None):
    of_a, of_b = (Outcomes(rows["logit"], rows["label"], weights, keys) for rows in (a, b))
    return compare_outcomes(BinaryObjective(), of_a, of_b, groups)


def covers(difference, truth):
    found = difference.as_json()
    return found["low"] <= truth <= found["high"]


def metrics_of(rows, groups, kept=slice(None)):
    logits, labels = rows["logit"][kept], rows["label"][kept]
    weights = rows["weight"][kept] if "weight" in rows else None
    within_groups = gauc(probabilities(logits), labels, groups[kept], weights)
    return click_metrics(logits, labels, weights) | {"gauc": within_groups}


@pytest.mark.parametrize(("num_groups", "size", "shared"), [(1000, 1, 0), (150, 5, 0.8), (25, 20, 0.8)])
def test_intervals_cover_the_true_difference(num_groups, size, shared):
    random, trials = np.random.default_rng(0), 1000
    a, b, groups = simulated(random, 1_000_000 // size, size, shared)
    of_a, of_b = metrics_of(a, groups), metrics_of(b, groups)
    covered = dict.fromkeys(["auc", "logloss", "ne", "calibration", "pr_auc", *["gauc"] * bool(shared)], 0)
    for _ in range(trials):
        a, b, groups = simulated(random, num_groups, size, shared)
        found = compare_clicks(a, b, Groups(len(groups), groups if shared else None), groups if shared else None)
        for name in covered:
            covered[name] += covers(found[name], of_b[name] - of_a[name])
    assert all(0.93 <= count / trials <= 0.97 for count in covered.values()), covered


@pytest.mark.parametrize(("num_groups", "size", "shared"), [(3000, 1, 0), (150, 20, 0.8)])
def test_intervals_on_down_sampled_rows_cover_the_difference_on_whole_logs(num_groups, size, shared):
    """The sample's gauc is not that of the whole log, as a group may lose all its rows of one class."""

    def down_sampled(count):
        a, b, groups = simulated(random, count, size, shared)
        kept = a["label"] | (random.random(len(groups)) < 0.2)
        weights = np.where(a["label"], 1, 5).astype(np.float32)
        return *(take_rows(rows | {"weight": weights}, np.flatnonzero(kept)) for rows in (a, b)), groups[kept]

    def true_differences(a, b, groups):
        of_a, of_b = metrics_of(a, groups), metrics_of(b, groups)
        return {name: of_b[name] - of_a[name] for name in of_a if of_a[name] is not None}

    random, trials = np.random.default_rng(0), 1000
    truth = true_differences(*simulated(random, 1_000_000 // size, size, shared))
    if shared:
        truth["gauc"] = true_differences(*down_sampled(1_000_000 // size))["gauc"]
    covered = dict.fromkeys(truth, 0)
    for _ in range(trials):
        a, b, groups = down_sampled(num_groups)
        found = compare_clicks(
            a, b, Groups(len(groups), groups if shared else None), groups if shared else None, a["weight"]
        )
        for name in covered:
            covered[name] += covers(found[name], truth[name])
    assert all(0.93 <= count / trials <= 0.97 for count in covered.values()), covered


def test_intervals_cover_for_sessions():
    def sessions(count):
        groups = np.repeat(np.arange(count), random.geometric(0.25, count))
        ease = random.normal(size=count)[groups]
        logs = [ease + random.normal(size=count)[groups] + random.normal(mean, 1, len(groups)) for mean in (3, 2.8)]
        return [np.ceil(np.exp(each)) for each in logs], groups

    random, covered = np.random.default_rng(0), 0
    (a, b), _ = sessions(300_000)
    truth = (b <= 20).mean() - (a <= 20).mean()
    for _ in range(1000):
        (a, b), keys = sessions(200)
        groups = Groups(len(keys), keys)
        found = paired_differences(*(RankingTally(x, RankingMetrics(["hr"], [20]), groups) for x in (a, b)), groups)[
            "hr@20"
        ]
        covered += covers(found, truth)
    assert 930 <= covered <= 970


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("grouped", [True, False])
def test_the_jackknife_equals_leaving_each_group_out(monkeypatch, grouped, weighted):
    monkeypatch.setattr(jackknife, "SLICE_ROWS", 50)
    monkeypatch.setattr(jackknife, "MAX_BLOCKS", 1000)
    random = np.random.default_rng(1)
    a, b, groups = simulated(random, 30, 6, 0.8)
    a["logit"] = a["logit"].round()  # ties
    if weighted:
        a["weight"] = b["weight"] = random.choice(np.float32([0, 0.01, 0.3, 1, 7]), len(groups))
    keys = random.permutation(groups) * -(2**40) if grouped else np.arange(len(groups))
    found = compare_clicks(
        a, b, Groups(len(keys), keys if grouped else None), keys if grouped else None, a.get("weight")
    )
    without = [(metrics_of(a, keys, keys != key), metrics_of(b, keys, keys != key)) for key in np.unique(keys)]
    for name, difference in found.items():
        each = difference.as_json()
        assert (each["a"], each["b"]) == pytest.approx((metrics_of(a, keys)[name], metrics_of(b, keys)[name]))
        shifts = np.array([second[name] - first[name] for first, second in without]) - each["difference"]
        freedom = min(len(shifts) - 1, 2 / ((shifts**4).sum() / (shifts**2).sum() ** 2 - 1 / len(shifts)))
        margin = stats.t.ppf(0.975, freedom) * np.sqrt((len(shifts) - 1) * shifts.var())
        assert each["high"] - each["difference"] == pytest.approx(margin, rel=1e-4)


@pytest.mark.parametrize("weighted", [True, False])
def test_the_intervals_of_a_regression_and_of_pr_auc_equal_those_from_scikit_learns_metrics(monkeypatch, weighted):
    monkeypatch.setattr(precision_recall, "_CELLS_AT_ONCE", 200)
    random = np.random.default_rng(1)
    a, b, keys = simulated(random, 20, 10, 0.8)
    groups, amounts = Groups(len(keys), keys), random.lognormal(size=len(keys))
    weights = random.choice(np.float32([0, 0.3, 7]), len(keys)) if weighted else None
    everyone = {"amount": amounts, "weight": np.ones(len(keys)) if weights is None else weights}

    def metrics(rows):
        return {
            "pr_auc": average_precision_score(rows["label"], rows["logit"], sample_weight=rows["weight"]),
            "rmse": root_mean_squared_error(rows["amount"], rows["logit"], sample_weight=rows["weight"]),
            "mae": mean_absolute_error(rows["amount"], rows["logit"], sample_weight=rows["weight"]),
        }

    found = compare_clicks(a, b, groups, weights=weights)
    of_a, of_b = (Outcomes(rows["logit"], amounts, weights) for rows in (a, b))
    found |= compare_outcomes(RegressionObjective(), of_a, of_b, groups)
    reference = BlockComparison(metrics, metrics, {"pr_auc": True, "rmse": False, "mae": False})
    for name, expected in reference.differences(a | everyone, b | everyone, groups).items():
        assert (found[name].a, found[name].b) == pytest.approx((expected.a, expected.b))
        assert found[name].gain == pytest.approx(expected.gain, rel=1e-4)


def test_the_jackknife_for_any_metrics_equals_the_one_on_sums_where_groups_are_few():
    a, b, keys = simulated(np.random.default_rng(1), 30, 6, 0.8)
    keys = np.random.default_rng(2).permutation(keys)
    groups = Groups(len(keys), keys)

    def metrics(rows):
        return click_metrics(rows["logit"], rows["label"])

    by_blocks = BlockComparison(metrics, metrics, {"auc": True, "logloss": False}).differences(a, b, groups)
    by_sums = compare_clicks(a, b, groups)
    assert list(by_blocks) == ["auc", "logloss"]
    for name, difference in by_blocks.items():
        assert difference.as_json() == pytest.approx(by_sums[name].as_json())
        assert difference.gain == pytest.approx(by_sums[name].gain)


def test_intervals_by_blocks_cover_on_sorted_rows():
    """Blocks that took rows in turn would each get the same mix, and make the interval far too narrow."""

    def metrics(rows):
        return {"mean": rows["value"].sum() / len(rows["value"])}

    random, comparison, covered = np.random.default_rng(0), BlockComparison(metrics, metrics, {"mean": True}), 0
    for _ in range(500):
        a, b = {"value": np.zeros(500)}, {"value": np.sort(random.normal(1, 1, 500))}
        covered += covers(comparison.differences(a, b, Groups(500))["mean"], 1)
    assert 0.92 <= covered / 500 <= 0.98


def test_memory_is_a_few_numbers_a_row():
    a, b, groups = simulated(np.random.default_rng(0), 200_000, 10, 0)
    tracemalloc.start()
    compare_clicks(a, b, Groups(len(groups), groups), groups)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 * len(groups)


@pytest.fixture(scope="module")
def models(logs, tmp_path_factory):
    """The weak one has other features, and reads I3 as an id."""
    folder, shared = tmp_path_factory.mktemp("models"), SMALL | {"data.train": logs / "train", "data.columns": NAMES}
    other = {"features.dense.columns": "I1", "features.sparse": {"columns": ["I3", "C2"], "rows": 50}}
    train(shared | other, run__dir=folder / "weak", train__max_steps=3)
    train(shared, run__dir=folder / "strong")
    return folder / "weak", folder / "strong"


def test_verdicts_and_the_gate(models, tmp_path):
    (weak, strong), data = models, write(tmp_path / "rows.tsv", lines(4000, seed=1))
    found = cli_json("compare", weak, strong, data, "--gate")
    assert (found["verdict"], found["metric"], found["metrics"]["logloss"]["verdict"]) == ("better", "auc", "better")
    assert found["config"]["train.max_steps"] == {"a": 3, "b": None}
    assert found == rayrec.compare(weak, strong, data)
    assert "B is worse than A by auc, on 4,000 rows." in cli(
        "compare", strong, weak, data, "--gate", "--metric=auc", code=1
    )
    assert "B is worse than A by auc" in cli("compare", strong, weak, data, "--gate", code=1)
    assert "B is worse" in cli("compare", strong, weak, data)
    assert "B is not distinguishable from A" in cli("compare", weak, weak, data, "--gate")


def test_a_row_that_either_model_rejects_counts_for_neither(models, tmp_path):
    cells = [line.split("\t") for line in lines(2000, seed=1)]
    for row, column in [(0, 2), (700, 0), (701, 3), (1999, 2)]:  # only the label is bad for both
        cells[row][column] = "x"
    data = write(tmp_path / "rows.tsv", ["\t".join(row) for row in [*cells[:900], [], *cells[900:1500], ["1"]]])
    more = write(tmp_path / "more.tsv", ["\t".join(row) for row in cells[1500:]])
    found = cli_json("compare", *models, data, more, "--set", "data.max_bad_rows=9", "--group", "c2")
    good = table(2000, seed=1).take(np.delete(np.arange(2000), [0, 700, 701, 1999]))
    assert (found["rows"], found["groups"]) == ({"compared": 1996, "rejected": 5}, len(good["C2"].unique()))
    for name, model in zip("ab", models, strict=True):
        assert found["metrics"]["auc"][name] == pytest.approx(
            roc_auc_score(good["label"], scores(model, good)), abs=1e-5
        )


def test_metrics_by_group_and_by_value_agree_with_scikit_learn(models, tmp_path):
    rows = table(1500, seed=2)
    users, places = np.random.default_rng(0).integers(90, size=1500), np.array(["north", "\x1b[2J", ""] * 500)
    pq.write_table(rows.append_column("user", pa.array(users)).append_column("place", pa.array(places)), tmp_path / "a")
    arguments = "eval", models[1], tmp_path / "a", "--group", "user", "--by", "place,label"
    found, labels, predicted = cli_json(*arguments), rows["label"].to_numpy(), scores(models[1], rows)
    mixed = [users == user for user in range(90) if 0 < labels[users == user].mean() < 1]
    expected = np.average([roc_auc_score(labels[own], predicted[own]) for own in mixed], weights=np.sum(mixed, axis=1))
    assert found["metrics"]["gauc"] == pytest.approx(expected)
    assert set(found["by"]["place"]) == set(places)
    for place, each in found["by"]["place"].items():
        own = places == place
        assert (each["rows"], each["metrics"]["logloss"]) == pytest.approx((500, log_loss(labels[own], predicted[own])))
    assert found["by"]["label"]["1"]["metrics"]["auc"] is None
    assert "\x1b" not in cli(*arguments)


def test_importance_finds_the_one_feature_that_matters_in_a_sorted_file(settings, tmp_path):
    rows = table(3000)
    rows = rows.set_column(0, "label", pa.array(np.nan_to_num(rows["I2"].to_numpy()) > 7)).sort_by("label")
    pq.write_table(rows[:2000], tmp_path / "a.parquet")
    write(tmp_path / "b.tsv", ["\t".join(str(cell or 0) for cell in row.values()) for row in rows[2000:].to_pylist()])
    data = [tmp_path / "a.parquet", tmp_path / "b.tsv"]
    run = train(settings, data__train=data, data__valid=None, train__epochs=3, data__block_mb=1)["run_dir"]
    arguments = "eval", run, *data, "--importance", "--importance-rows=1000", "--set=data.block_mb=0.1"
    (name, top), *others = cli_json(*arguments)["importance"].items()
    assert (name, len(others), top["auc"] > 0.4) == ("I2", 7, True)
    assert max(abs(each["auc"]) for _, each in others) < 0.03


def test_session_models_with_different_vocabularies(models, tmp_path):
    few = {"data.train": "synthetic:100", "train.max_steps": 1, "features.k": 5}
    weak = train(SESSIONS, model=MODELS["srgnn"], run__dir=tmp_path / "a", **few)["run_dir"]
    strong = train(SESSIONS, model=MODELS["causal"], run__dir=tmp_path / "b")
    found = cli_json("compare", weak, strong["run_dir"], "synthetic:300:1")
    assert (found["verdict"], found["metric"], found["groups"]) == ("better", "hr@5", 300)
    assert found["metrics"]["mrr@20"]["b"] == pytest.approx(strong["metrics"]["mrr@20"])

    sessions = {"items": [[1, 2, 3], [4], [5, 6]] * 6, "user": list(range(6)) * 3, "site": ["x", "y", "z"] * 6}
    pq.write_table(pa.table(sessions), tmp_path / "sessions.parquet")
    by_site = cli_json("eval", weak, tmp_path / "sessions.parquet", "--by", "site")["by"]["site"]
    assert {site: each["rows"] for site, each in by_site.items()} == {"x": 12, "z": 6}
    clicks = [f"{session},{item},2020-01-0{item}" for session in range(7) for item in (1, 2, 3)]
    log = write(tmp_path / "log.csv", ["session_id,item_id,date", *clicks])
    assert cli_json("compare", weak, weak, log, "--group", "session_id")["groups"] == 7
    for arguments, message in [
        ([weak, weak, tmp_path / "sessions.parquet", "--group", "user"], "at least 5 values of user, but there are 4"),
        ([weak, weak, log, "--group", "date"], "belongs to a click"),
        ([weak, models[0], log], "no metric in common"),
    ]:
        assert message in cli("compare", *arguments, code=2)


def test_mistakes(models, logs, tmp_path):
    unclicked = write(tmp_path / "rows.tsv", [line for line in lines(100) if line[0] == "0"])
    many = write(tmp_path / "many.tsv", [f"{line}{number}" for number, line in enumerate(lines(10_001))])
    for arguments, message in [
        (["compare", *models, logs / "valid.tsv", "--group", "user"], "no column user"),
        (["compare", *models, logs / "valid.tsv", "--metric", "gauc"], "needs --group"),
        (["compare", *models, logs / "valid.tsv", "--metric", "loglos"], "Did you mean logloss?"),
        (["compare", *models, unclicked, "--gate"], "auc is undefined"),
        (["eval", models[1], many, "--by", "C5"], "more than 10,000 values"),
    ]:
        assert message in cli(*arguments, code=2)


def test_several_labels_bags_and_the_models_own_group(tmp_path):
    data, shared = write_shop(tmp_path / "shop.csv", shop_table(1500)), SHOP | {"data.train": tmp_path / "shop.csv"}
    both = train(shared, run__dir=tmp_path / "both", data__valid=data, data__overlap="allow", train__epochs=2)
    stars = train(shared | DIN, features__label="stars>=4", run__dir=tmp_path / "stars", train__max_steps=1)["run_dir"]
    found = cli_json("compare", stars, both["run_dir"], data)
    assert (found["verdict"], found["groups"]) == ("better", 30)
    assert found["metrics"]["gauc"]["b"] == pytest.approx(both["metrics"]["gauc/stars>=4"])
    assert "one of auc/stars>=4, " in cli("compare", both["run_dir"], stars, data, code=2)
    losses = cli_json("eval", both["run_dir"], data, "--importance")["importance"]
    assert set(losses) == {"place", "item", "user", "slot", "price", "tags", "seen"}
    assert max(losses, key=lambda name: losses[name]["auc/stars>=4"]) == "price"


def test_rows_of_nobody_do_not_hold_the_gate_open(models, tmp_path):
    (weak, strong), rows = models, table(4000, seed=1)
    for name, nobody in {"empty": "", "zero": "0"}.items():
        users = [nobody if row % 2 else str(1 + row % 400) for row in range(4000)]
        pq.write_table(rows.append_column("user", [users]), tmp_path / name)
    assert cli_json("compare", strong, weak, tmp_path / "empty", "--group=user", "--gate", code=1)["groups"] == 2200
    assert "One value of user has 50%" in cli("compare", strong, weak, tmp_path / "zero", "--group=user", code=2)
