"""Regressions and tests on text, from the files to the exported model."""

import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score, root_mean_squared_error

import rayrec
from rayrec.checkpoints.run_folder import find_model
from rayrec.config.loading import load_config
from rayrec.data.order_statistics import ChunkSample, features_are_clustered, label_spread
from rayrec.errors import UserError
from rayrec.tasks.features import label_fitting
from tests.commands import cli, cli_json
from tests.helpers import train, write

SETTINGS = {
    "features": {"label": "watch", "objective": "regression", "dense.columns": "length"},
    "features.fields": {"video": {"rows": 997}, "noise": {"rows": 97}},
    "model": {"name": "dnn", "mlp": [16]},
    "embeddings": {"dim": 4, "optimizer.lr": 0.1},
    "optimizer.lr": 0.01,
    "train.batch_size": 100,
    "run.tensorboard": False,
}
MMOE = SETTINGS | {
    "model": {"name": "mmoe", "expert_mlp": 16, "tower_mlp": 8, "experts": 2},
    "features": {"label": ["event==cart", "watch"], "objective": ["binary", "regression"], "dense.columns": "length"},
}


def views(file, scale=1.0, offset=0.0, seed=0, count=4000, **columns):
    """Rows whose `watch` has a standard deviation of about `scale`, a third of which cannot be predicted."""
    random = np.random.default_rng(seed)
    video = random.integers(20, size=count)
    columns = {
        "video": video,
        "noise": random.integers(5, size=count),
        "length": random.random(count),
        "watch": offset + scale * (1.33 * np.sin(video) + random.normal(0, 0.33, count)),
        "event": np.where(random.random(count) < 0.1 + 0.7 * (video % 2), "cart", "view"),
        "weight": random.choice([0, 0.5, 3], count),
    } | columns
    pq.write_table(pa.table(columns), file, row_group_size=200)
    return pq.read_table(file)


def stored_scale(run):
    return find_model(str(run)).fitted_state()[".label/watch"]


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e9, 0), (0.5, 1.7e9)])
def test_a_regression_of_any_scale_is_learnt_beside_a_binary_label(tmp_path, scale, offset):
    views(tmp_path / "train.parquet", scale, offset)
    rows = views(tmp_path / "valid.parquet", scale, offset, seed=1)
    data = {"train": tmp_path / "train.parquet", "valid": tmp_path / "valid.parquet"}
    result = train(MMOE, data=data, train__epochs=2, run__dir=tmp_path / "run")
    carts, watched = (column.to_numpy() for column in rayrec.load(result["run_dir"]).predict(rows).columns)
    metrics = result["metrics"]
    assert metrics["rmse/watch"] == pytest.approx(root_mean_squared_error(rows["watch"], watched), rel=1e-4, abs=0)
    assert metrics["mae/watch"] == pytest.approx(mean_absolute_error(rows["watch"], watched), rel=1e-4, abs=0)
    assert metrics["rmse/watch"] < 0.38 * scale
    assert metrics["auc"] == pytest.approx(roc_auc_score(rows["event"].to_numpy() == "cart", carts), abs=1e-4)
    assert metrics["auc"] > 0.83
    assert "watch: Errors" in (tmp_path / "run" / "report.html").read_text()


def test_a_regression_is_evaluated_compared_and_exported_in_its_own_units(tmp_path):
    file, other = tmp_path / "rows.parquet", tmp_path / "other.parquet"
    rows = views(file, 1e-3, 1e6)
    views(other, 2e-3, 1e6, seed=1)  # so the two models have different scales
    weak = train(SETTINGS, data__train=other, train__max_steps=1, run__dir=tmp_path / "weak")["run_dir"]
    strong = train(SETTINGS, data__train=file, train__epochs=2, run__dir=tmp_path / "strong")["run_dir"]
    model = rayrec.load(strong)
    scores = model.predict(rows)["score"].to_numpy()
    labels, weights, noise = (rows[name].to_numpy() for name in ("watch", "weight", "noise"))

    result = cli_json("eval", strong, file, "--importance", "--by", "noise", "--weight", "weight")
    assert result["metrics"]["rmse"] == pytest.approx(root_mean_squared_error(labels, scores, sample_weight=weights))
    in_slice = mean_absolute_error(labels[noise == 3], scores[noise == 3], sample_weight=weights[noise == 3])
    assert result["by"]["noise"]["3"]["metrics"]["mae"] == pytest.approx(in_slice, rel=1e-5)
    assert next(iter(result["importance"])) == "video"
    rmse = root_mean_squared_error(labels, scores)
    assert f"rmse {rmse:.4g}" in cli("eval", strong, file)

    compared = cli_json("compare", strong, weak, file, "--gate", code=1)
    assert (compared["verdict"], list(compared["gate"]["checks"])) == ("worse", ["rmse", "mae"])
    of_weak = root_mean_squared_error(labels, rayrec.load(weak).predict(rows)["score"])
    assert (compared["metrics"]["rmse"]["a"], compared["metrics"]["rmse"]["b"]) == pytest.approx((rmse, of_weak))

    cli("export", strong, "-o", tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, model.onnx_inputs(rows))
    np.testing.assert_allclose(exported, scores, rtol=0, atol=1e-8)
    assert json.loads((tmp_path / "model.features.json").read_text())["objectives"] == ["regression"]


def test_the_scale_is_that_of_the_training_rows_and_a_warm_start_keeps_it(tmp_path):
    day = np.arange(4000) // 1000
    watch = np.random.default_rng(0).lognormal(size=4000) + 1000 * (day == 3)
    rows = views(tmp_path / "rows.parquet", watch=watch, day=day)
    settings = SETTINGS | {"train.max_steps": 2, "features.weight": "weight", "features.time": "day"}
    train(settings, data={"train": tmp_path / "rows.parquet", "valid": "after:2.5"}, run__dir=tmp_path / "first")
    trained_on, weights = watch[day < 3], rows["weight"].to_numpy()[day < 3]
    expected = np.average(trained_on, weights=weights), np.cov(trained_on, aweights=weights, ddof=0) ** 0.5
    assert stored_scale(tmp_path / "first") == pytest.approx(expected)
    train(
        settings, data__train=tmp_path / "rows.parquet", train__init_from=tmp_path / "first", run__dir=tmp_path / "next"
    )
    assert stored_scale(tmp_path / "next") == pytest.approx(expected)


def test_a_value_that_never_occurs_is_refused(tmp_path):
    views(tmp_path / "rows.parquet")
    settings = SETTINGS | {"features.objective": "binary", "data.train": str(tmp_path / "rows.parquet")}
    for label, message in [
        ("event==Cart", "is false in every training row.*'view', 'cart'"),
        ("event!=buy", "is true in every training row"),
        ("weight>=20", "is false in every training row"),
    ]:
        with pytest.raises(UserError, match=message):
            train(settings, features__label=label, run__dir=tmp_path / "run")


def test_a_run_that_began_with_a_constant_test_resumes(tmp_path, monkeypatch):
    views(tmp_path / "rows.parquet", count=400)
    settings = SETTINGS | {"features.objective": "binary", "data.train": str(tmp_path / "rows.parquet")}
    run = {"features__label": "weight>=20", "run__dir": tmp_path / "run"}
    with monkeypatch.context() as as_in_format_2:
        as_in_format_2.setattr("rayrec.tasks.click.inputs.labels_to_fit", lambda labels: [])
        train(settings, **run, train__max_steps=1)
    assert train(settings, **run, train__max_steps=2)["resumed_from"] == 1


def test_a_rare_value_is_found_outside_the_sample_and_a_later_day_may_lack_it(tmp_path, monkeypatch):
    monkeypatch.setattr(label_fitting, "SAMPLED_SPLITS", 2)
    is_rare = np.arange(4000) == 2000
    views(tmp_path / "rare.parquet", event=np.where(is_rare, "cart", "view"), watch=is_rare * 5.0)
    views(tmp_path / "none.parquet", event=["view"] * 4000)
    settings = MMOE | {"train.max_steps": 1, "data.block_mb": 0.04}
    train(settings, data__train=tmp_path / "rare.parquet", run__dir=tmp_path / "first")
    assert stored_scale(tmp_path / "first")[1] > 0
    later = {"data__train": tmp_path / "none.parquet", "train__init_from": tmp_path / "first"}
    assert train(settings, **later, run__dir=tmp_path / "next")["steps"] == 1


def test_check_and_verify_take_a_regression_and_refuse_what_makes_no_sense(tmp_path):
    rows = views(tmp_path / "rows.parquet", 100, 5000)
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps(MMOE | {"data.train": str(tmp_path / "rows.parquet")}))
    assert f"mean {np.mean(rows['watch']):.6g}" in cli("check", config)
    cli("verify", config)
    one_regression = ("features.label=watch", "features.objective=regression")
    assert "data.keep_negatives" in cli("check", config, *one_regression, "data.keep_negatives=0.5", code=2)
    views(tmp_path / "rows.parquet", scale=0, offset=7)
    assert "watch is 7 in every training row" in cli("train", config, "--local", f"run.dir={tmp_path}/run", code=2)


def test_predict_keeps_labels_that_are_words(tmp_path):
    file = write(tmp_path / "rows.csv", ["liked,event,video", *["Yes,cart,1", "no,view,2"] * 10])
    features = {"label": ["liked", "event==cart"], "fields": {"video": {"rows": 10}}}
    train({"features": features, "model.name": "mmoe"}, data__train=file, run__dir=tmp_path / "run")
    cli("predict", tmp_path / "run", file, "--keep", "liked,event", "-o", tmp_path / "out.parquet")
    kept = pq.read_table(tmp_path / "out.parquet")[:2].to_pydict()
    assert (kept["liked"], kept["event"]) == ([1, 0], ["cart", "view"])
    write(file, ["liked,event,video", "0.7,cart,1", "1e30,cart,1", "?,cart,1", "1.0,cart,1"])
    cli("predict", tmp_path / "run", file, "--keep", "*", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["liked"].to_pylist() == [None, None, None, 1]


def test_regressions_do_not_drown_a_binary_label(tmp_path):
    video = views(tmp_path / "rows.parquet")["video"].to_numpy()
    views(tmp_path / "rows.parquet", price=np.cos(video))
    data = {"train": tmp_path / "rows.parquet", "valid": "random:25%"}
    settings = MMOE | {"embeddings": {}, "data": data, "train.epochs": 2}
    alone = train(settings, features__label="event==cart", features__objective="binary", run__dir=tmp_path / "alone")
    labels = {"label": ["event==cart", "watch", "price"], "objective": ["binary", "regression", "regression"]}
    beside = train(settings, features=labels, run__dir=tmp_path / "beside")
    assert beside["metrics"]["logloss"] < alone["metrics"]["logloss"] + 0.02


@pytest.mark.parametrize(
    ("second", "objective", "given", "weights"),
    [
        ("watch", "regression", [], [1, 0.25]),
        ("watch", "regression", [2, 0.5], [2, 0.5]),
        ("watch>0", "binary", [0, 3], [0, 3]),
    ],
)
def test_each_labels_loss_has_its_weight(tmp_path, second, objective, given, weights):
    rows = views(tmp_path / "rows.parquet", count=100)
    features = {"label": ["event==cart", second], "objective": ["binary", objective], "label_weights": given}
    still = {"optimizer__lr": 1e-30, "embeddings__optimizer__lr": 1e-30, "data__train": tmp_path / "rows.parquet"}
    result = train(MMOE, features=features, run__dir=tmp_path / "run", **still)
    carts, other = (column.to_numpy() for column in rayrec.load(result["run_dir"]).predict(rows).columns)
    watch = rows["watch"].to_numpy()
    of_second = log_loss(watch > 0, other) if objective == "binary" else np.mean((other - watch) ** 2) / watch.var() / 2
    expected = np.dot(weights, [log_loss(rows["event"].to_numpy() == "cart", carts), of_second])
    assert result["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("weights", "message"), [([1], "1 values for 2 labels"), ([0, 0], "all 0"), ([1, -1], "0")])
def test_label_weights_that_make_no_sense_are_refused(weights, message):
    with pytest.raises(UserError, match=f"label_weights.*{message}"):
        load_config(MMOE, {"features.label_weights": weights})


def test_the_order_of_a_regression_is_judged_as_that_of_any_number():
    watch = np.random.default_rng(0).lognormal(5, size=4000)
    for values, is_sorted in ((watch, False), (np.sort(watch), True)):
        samples = [ChunkSample.of({"label": part}) for part in np.split(values, 8)]
        assert (label_spread(samples), features_are_clustered(samples)) == (0, is_sorted)


def test_encode_writes_a_regression_with_its_fraction(tmp_path):
    file = write(tmp_path / "rows.csv", ["watch,length,video,noise", "2.5,1,a,b"])
    (tmp_path / "config.yaml").write_text(json.dumps(SETTINGS))
    cli("encode", tmp_path / "config.yaml", file, "-o", tmp_path / "slots.txt", "--format=multislot")
    assert (tmp_path / "slots.txt").read_text().startswith("1 2.5 ")
