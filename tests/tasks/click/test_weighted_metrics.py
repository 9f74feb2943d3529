"""Metrics on logs whose rows without a click were down-sampled, and carry a weight to make up for it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import rayrec
from rayrec.config.loading import read_settings, to_yaml
from rayrec.errors import UserError
from rayrec.sweeps.sweep import Sweep
from tests.commands import cli, cli_json
from tests.helpers import scores, train, write
from tests.tasks.click.test_metrics import reference_gauc, reference_metrics

SITES = {
    "features.fields": {"site": {"rows": 999}},
    "model.name": "logistic",
    "embeddings": {"dim": 1, "optimizer.lr": 1.5},
    "train": {"batch_size": 256, "epochs": 3},
    "run.tensorboard": False,
}
WEIGHTED = SITES | {"features.weight": "w"}


def sampled_log(seed, count=30_000):
    """A fifth of the rows without a click are kept. A third of the rows have no user."""
    random = np.random.default_rng(seed)
    site = random.integers(8, size=count)
    label = random.random(count) < 0.02 + 0.03 * site
    users = [str(user) if user % 3 else None for user in random.integers(60, size=count)]
    log = pa.table({"label": label.astype(int), "site": site, "w": np.where(label, 1, 5), "user": users})
    return log.filter(label | (random.random(count) < 0.2))


FRESH = sampled_log(1)


def parquet(path, table):
    pq.write_table(table, path)
    return str(path)


def expected(model, rows=FRESH, weighted=True, grouped=False):
    labels, predicted = rows["label"].to_numpy(), scores(model, rows)
    weights = rows["w"].to_numpy() if weighted else np.ones(len(rows))
    metrics = reference_metrics(labels, predicted, weights)
    if grouped:
        metrics["gauc"] = reference_gauc(labels, predicted, rows["user"].fill_null("").to_numpy(), weights)
    return pytest.approx(metrics, rel=1e-5)


def of_model(comparison, name):
    return {metric: found[name] for metric, found in comparison["metrics"].items()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The model `right` was trained with the weights, and `naive` without."""
    home = tmp_path_factory.mktemp("sampled")
    data = parquet(home / "train", sampled_log(0))
    parquet(home / "fresh", FRESH)
    parquet(home / "bare", FRESH.drop_columns("w"))
    train(WEIGHTED, data__train=data, run__dir=home / "right")
    train(SITES, data__train=data, run__dir=home / "naive")
    return home


def test_validation_and_test_are_weighted_where_their_files_have_weights(home, tmp_path):
    data = {"train": str(home / "train"), "valid": str(home / "fresh"), "test": str(home / "bare")}
    result = train(WEIGHTED, data=data, features__group="user", run__dir=tmp_path)
    assert result["metrics"] == expected(tmp_path, grouped=True)
    assert result["test_metrics"] == expected(tmp_path, weighted=False, grouped=True)


def test_a_held_out_part_is_weighted(home, tmp_path):
    data = {"train": str(home / "train"), "valid": "random:30%", "keep_negatives": 0.5}
    assert train(WEIGHTED, data=data, run__dir=tmp_path)["metrics"]["calibration"] == pytest.approx(1, abs=0.15)


def test_a_run_can_count_each_row_once(home, tmp_path):
    unweighted, both = WEIGHTED | {"eval.weighted": False}, [str(home / "fresh"), str(home / "bare")]
    data = {"train": str(home / "train"), "valid": "random:30%", "test": both}
    result = train(unweighted, data=data, run__dir=tmp_path / "run")
    assert result["metrics"]["calibration"] < 0.5
    assert result["test_metrics"] == expected(tmp_path / "run", weighted=False)
    assert cli("check", write(tmp_path / "job.yaml", [to_yaml(unweighted | {"data": data})]))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"features.weight": {"choice": ["w", "v"]}}, "its own features.weight"),
        ({"eval.weighted": {"choice": [True, False]}}, "judged alike"),
    ],
)
def test_a_sweep_judges_all_trials_by_the_same_weights(home, tmp_path, space, message):
    data = {"train": str(home / "train"), "valid": str(home / "fresh")}
    with pytest.raises(UserError, match=message):
        Sweep(read_settings(WEIGHTED | {"data": data, "run.dir": str(tmp_path), "tune": {"space": space}}))


def test_mixed_sources(home, tmp_path):
    def mixed(name, web_valid, **app):
        web = {"train": str(home / "train"), "valid": str(home / web_valid)}
        app = {"train": parquet(tmp_path / "app", sampled_log(2)), "valid": str(home / "bare")} | app
        return train(WEIGHTED, data__sources={"web": web, "app": app}, run__dir=tmp_path / name)["metrics"]

    def of_source(metrics, source):
        return {name: metrics[f"{source}/{name}"] for name in ("auc", "logloss", "ne", "calibration", "pr_auc")}

    found = mixed("constant", "fresh", constants={"w": 2})
    assert of_source(found, "web") == expected(tmp_path / "constant")
    assert of_source(found, "app") == expected(tmp_path / "constant", weighted=False)
    pooled = pa.concat_tables([FRESH, FRESH.set_column(2, "w", [[2] * len(FRESH)])])
    assert {name: value for name, value in found.items() if "/" not in name} == expected(tmp_path / "constant", pooled)
    found = mixed("whole", "bare", constants={"w": 2})
    assert of_source(found, "web") == expected(tmp_path / "whole", weighted=False)
    with pytest.raises(UserError, match=r"fresh has weights in column w, but .*bare has none.*eval.weighted=false"):
        mixed("unclear", "fresh")


def test_eval_by_value_and_importance(home):
    model = home / "right"
    found = cli_json("eval", model, home / "fresh", "--group=user", "--by=user", "--importance")
    assert (found["metrics"], found["weight"]) == (expected(model, grouped=True), "w")
    own_rows = FRESH.filter(FRESH["user"].to_numpy() == "7")
    assert found["by"]["user"]["7"]["metrics"] == expected(model, own_rows, grouped=True)
    assert found["by"]["user"][""]["metrics"]["gauc"] is None
    labels, predicted, weights = FRESH["label"].to_numpy(), scores(model, FRESH), FRESH["w"].to_numpy()
    shuffled = reference_metrics(labels, predicted[np.random.default_rng(0).permutation(len(FRESH))], weights)
    loss = shuffled["logloss"] - found["metrics"]["logloss"]
    assert found["importance"]["site"]["logloss"] == pytest.approx(loss, rel=1e-4)
    assert "weighted by w" in cli("eval", model, home / "fresh")
    assert cli_json("eval", home / "naive", home / "fresh", "--weight=w")["metrics"] == expected(home / "naive")
    assert "no column weight" in cli("eval", model, home / "fresh", "--weight=weight", code=2)


def test_files_without_weights_count_each_row_once(home, tmp_path):
    pairs = list(zip(FRESH["label"].to_pylist(), FRESH["site"].to_pylist(), strict=True))
    no_header = write(tmp_path / "short.csv", [f"{label},{site}" for label, site in pairs])
    jsonl = write(tmp_path / "a.jsonl", [f'{{"label": {label}, "site": {site}}}' for label, site in pairs])
    csv.write_csv(FRESH.drop_columns("w"), tmp_path / "header.csv")
    for arguments in [
        [home / "bare", "--importance"],
        [home / "fresh", "--set=eval.weighted=false"],
        [tmp_path / "header.csv", write(tmp_path / "empty.csv", [])],
        [jsonl],
        [jsonl, "--set=data.optional_columns=w"],
        [no_header, "--set=data.columns=[label,site]"],
        [no_header, "--set=data.pad_short_rows=true"],
        [write(tmp_path / "blank.csv", [f"{label},{site}," for label, site in pairs])],
    ]:
        found = cli_json("eval", home / "right", *arguments)
        assert found["metrics"] == expected(home / "right", weighted=False), arguments
        assert "weight" not in found
    assert cli_json("eval", home / "right", "synthetic:500")["rows"] == {"read": 500, "rejected": 0}


def test_without_a_header_the_weights_keep_their_place(home, tmp_path):
    data, model = tmp_path / "rows.csv", tmp_path / "run"
    csv.write_csv(FRESH, data, csv.WriteOptions(include_header=False))
    train(WEIGHTED, data__train=str(home / "train"), features__group="user", run__dir=model)
    assert cli_json("eval", model, data, "--group=user")["metrics"] == expected(model, grouped=True)
    found = cli_json("eval", model, data, "--set=eval.weighted=false")
    assert found["metrics"] == expected(model, weighted=False, grouped=True)


def test_unclear_weights_are_refused(home, tmp_path):
    both = "eval", home / "right", home / "fresh", home / "bare"
    assert "bare has none" in cli(*both, code=2)
    assert cli_json(*both, "--set=eval.weighted=false")["metrics"] == expected(home / "right", weighted=False)
    for rows, message in [
        (["label,site,w,w", "1,2,3,4"], "2 columns named w"),
        (["label,site,w", *["1,2,"] * 40_000, "1,2,3"], "line 2, column w"),
        (["label,place", "1,2"], "no column site"),
    ]:
        assert message in cli("eval", home / "right", write(tmp_path / "rows.csv", rows), code=2)


def test_compare_judges_both_models_by_the_weights_of_either(home):
    right, naive = home / "right", home / "naive"
    found = cli_json("compare", right, naive, home / "fresh", "--group=user", "--gate", code=1)
    assert of_model(found, "a") == expected(right, grouped=True)
    assert of_model(found, "b") == expected(naive, grouped=True)
    found = rayrec.compare(naive, right, home / "fresh")
    assert (found["verdict"], found["weight"], of_model(found, "a")) == ("better", "w", expected(naive))
    found = rayrec.compare(naive, right, home / "bare")
    assert (found["verdict"], found["weight"], of_model(found, "b")) == ("worse", None, expected(right, weighted=False))


def test_compare_with_two_weight_columns(home, tmp_path):
    def with_v(name, values):
        return parquet(tmp_path / name, FRESH.append_column("v", [values]))

    same, other = with_v("same", FRESH["w"].to_numpy()), with_v("other", np.ones(len(FRESH)))
    models = home / "right", train(SITES, features__weight="v", data__train=other, run__dir=tmp_path / "v")["run_dir"]
    assert "by column w and B by column v" in cli("compare", *models, other, code=2)
    for found in [
        rayrec.compare(*models, same),
        rayrec.compare(*models, home / "fresh"),
        rayrec.compare(*models, other, weight="w"),
    ]:
        assert of_model(found, "b") == expected(models[1])


@pytest.mark.parametrize("spelling", ["canonical", "verbatim"])
def test_eval_and_compare_agree_on_missing_groups(home, tmp_path, spelling):
    data = parquet(tmp_path / "hive", FRESH.set_column(3, "user", FRESH["user"].fill_null("\\N")))
    settings = WEIGHTED | {"features.group": "user", "features.spelling": spelling}
    model = train(settings, data__train=str(home / "train"), run__dir=tmp_path / "run")["run_dir"]
    assert cli_json("eval", model, data)["metrics"] == expected(model, grouped=True)
    assert of_model(rayrec.compare(model, model, data), "a") == expected(model, grouped=True)
