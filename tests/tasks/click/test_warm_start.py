"""Warm starts whose features differ from those of the earlier model."""

import copy

import numpy as np
import pytest

import rayrec
from rayrec.errors import UserError
from rayrec.tasks.click.task import ClickTask
from tests.helpers import scores, train
from tests.shop import shop_table, write_shop
from tests.tasks.click import joined_shop

STILL = {"optimizer.lr": 1e-30, "embeddings.optimizer.lr": 1e-30, "embeddings.init_range": 0}
FIELDS = {
    "item": {"ids": "vocabulary"},
    "slot": {"ids": "integer", "rows": 4},
    "seen": {"holds": "history", "separator": "^", "table": "item"},
}
# Fields lie in the order of their names, so these come before, between and after the others.
MORE_FIELDS = {
    "cost": {"columns": "price", "ids": "buckets", "quantiles": 4},
    "labels": {"columns": "tags", "holds": "bag", "separator": "|", "rows": 31},
    "recent": {"columns": "seen", "holds": "history", "separator": "^", "table": "item", "max_length": 1},
    "user": {"ids": "vocabulary"},
}
MODELS = [
    *({"name": name} for name in ClickTask.model_types if name != "dlrm"),
    {"name": "dlrm", "bottom_mlp": [8]},
    {"name": "dlrm", "bottom_mlp": [8], "top_mlp": [], "self_interaction": True},
    {"name": "dlrm", "bottom_mlp": [], "interaction": "cat"},
    {"name": "dcn_v2", "rank": 3, "structure": "stacked"},
    {"name": "dcn_v2", "mlp": []},
]
ROWS = shop_table(99, 3)


@pytest.fixture
def day(tmp_path):
    data = write_shop(tmp_path / "day.csv", shop_table(300))

    def config(name, fields=FIELDS, dense=("price",), model=MODELS[0], **features):
        return {
            "features": {"label": "click", "dense.columns": list(dense), "fields": copy.deepcopy(fields), **features},
            "model": model,
            "embeddings": {"dim": 8, "optimizer.lr": 0.1},
            "data.train": data,
            "train.batch_size": 50,
            "run": {"dir": str(tmp_path / name), "tensorboard": False},
        }

    return config


def start_from(first, config, **overrides):
    return train(config, train={"init_from": first, "init_optimizers": True}, **overrides)["run_dir"]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: "-".join(map(str, model.values())))
def test_features_that_are_added_and_dropped_again_leave_the_scores(day, model):
    first = train(day("first", model=model))["run_dir"]
    more = MORE_FIELDS
    if model["name"] in ("logistic", "wide_deep", "deepfm"):  # these add a history's trained rows to the logit
        more = {name: field for name, field in more.items() if name != "recent"}
    wider = start_from(first, day("wider", FIELDS | more, ["importance", "price", "slot"], model), **STILL)
    narrower = start_from(wider, day("narrower", model=model), **STILL)
    assert np.ptp(scores(first, ROWS)) > 0.01
    np.testing.assert_allclose(scores(wider, ROWS), scores(first, ROWS), atol=1e-5)
    np.testing.assert_allclose(scores(narrower, ROWS), scores(first, ROWS), atol=1e-5)


def test_the_optimizers_state_moves_with_the_weights(day):
    first = train(day("first", dense=["price", "importance"]))["run_dir"]
    renamed = start_from(first, day("reordered", dense=["importance", "price"]))
    same = start_from(first, day("same", dense=["price", "importance"]))
    assert not np.allclose(scores(same, ROWS), scores(first, ROWS), atol=1e-3)
    np.testing.assert_allclose(scores(renamed, ROWS), scores(same, ROWS), atol=1e-4)


def test_a_new_feature_is_learned_and_named(day, capfd):
    blind = {"slot": FIELDS["slot"]}
    first = train(day("first", blind, label="stars>=4", dense=["importance"]))["run_dir"]
    config = day("second", {"cost": MORE_FIELDS["cost"]}, label="stars>=4", dense=["importance"])
    second = start_from(first, config, train__epochs=10)
    assert np.corrcoef(scores(second, ROWS), ROWS["stars"].to_numpy())[0, 1] > 0.6
    said = capfd.readouterr().err
    assert "new since train.init_from: cost." in said
    assert "that are dropped: slot." in said


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("before", "after"), [("hashed", "dynamic"), ("dynamic", "dynamic")])
def test_fixed_tables_keep_their_rows_beside_dynamic_ones(ranks, day, size, before, after):
    user = {"user": {"ids": before}}
    first = train(day("first", FIELDS | user))["run_dir"]
    config = day("second", FIELDS | user | {"a_day": {"columns": "day", "ids": after}})
    ranks.train(size, config, train={"init_from": first, "init_optimizers": True}, **STILL)
    third = start_from(config["run"]["dir"], day("third", FIELDS | user), **STILL)
    np.testing.assert_allclose(scores(config["run"]["dir"], ROWS), scores(first, ROWS), atol=1e-5)
    np.testing.assert_allclose(scores(third, ROWS), scores(first, ROWS), atol=1e-5)


def test_limits_on_rows_may_grow(day):
    first = train(day("first", FIELDS | {"item": {"ids": "vocabulary", "rows": 6}}))["run_dir"]
    larger = {"item": {"ids": "vocabulary", "rows": 15, "min_count": 2}, "slot": {"ids": "integer", "rows": 9}}
    second = start_from(first, day("second", FIELDS | larger), **STILL)
    old, new = (rayrec.load(run).task.fitted_state["item"] for run in (first, second))
    assert (len(old), len(new), new[:5].tolist()) == (5, 14, old.tolist())
    known = [item for item in range(20) if rayrec.load(first).onnx_inputs(_row(item))["ids"][0, 0]]
    assert len(known) == 5
    for item in known:
        np.testing.assert_allclose(scores(second, _row(item)), scores(first, _row(item)), atol=1e-6)


def _row(item):
    return [{"item": item, "slot": 3, "seen": [item], "price": 2}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"user": {"rows": 102}}, "rows=101 for user, but this run has 102"),
        ({"user": {"ids": "vocabulary"}}, "ids=hashed for user"),
        ({"slot": {"ids": "integer", "rows": 3, "columns": "importance"}}, "rows=4 for slot"),
        ({"item": {"ids": "vocabulary", "rows": 5}}, "rows=21 for item"),
        ({"seen": {"holds": "history", "separator": "^"}}, "table=item for seen"),
    ],
)
def test_a_feature_whose_rows_would_mean_something_else_is_refused(day, fields, message):
    earlier = FIELDS | {"user": {"rows": 101}}
    first = train(day("first", earlier))["run_dir"]
    with pytest.raises(UserError, match=message):
        start_from(first, day("second", earlier | fields))


def test_a_model_with_no_feature_in_common_is_refused(day):
    first = train(day("first"))["run_dir"]
    with pytest.raises(UserError, match="none of this run's features"):
        start_from(first, day("second", {"user": {}}, dense=["importance"]))


@pytest.mark.parametrize("sizes", [{}, {"expert_mlp": []}, {"expert_mlp": [], "tower_mlp": []}], ids=str)
def test_labels_keep_their_towers_when_they_move(day, capfd, sizes):
    model = {"name": "mmoe", "experts": 2} | sizes
    labels = {"label": ["click", "stars"], "objective": ["binary", "regression"]}
    first = train(day("first", model=model, **labels))["run_dir"]
    clicks, stars = rayrec.load(first).predict(ROWS).columns
    swapped = {key: values[::-1] for key, values in labels.items()}
    more = {"label": ["stars>=4", "click", "stars"], "objective": ["binary", "binary", "regression"]}
    for name, fields, changed, expected in [
        ("swapped", FIELDS, swapped, [stars, clicks]),
        ("more", FIELDS | MORE_FIELDS, more, [None, clicks, stars]),
        ("fewer", FIELDS, {"label": "stars", "objective": "regression"}, [stars]),
        ("renamed", FIELDS, labels | {"label": ["stars>=4", "stars"]}, [clicks, stars]),
    ]:
        second = start_from(first, day(name, fields, model=model, **changed), **STILL)
        for actual, wanted in zip(rayrec.load(second).predict(ROWS).columns, expected, strict=True):
            if wanted is not None:
                np.testing.assert_allclose(actual, wanted, atol=1e-5)
    said = capfd.readouterr().err
    assert "The label stars>=4 is new" in said
    assert "The label stars>=4 starts from the weights of the binary click." in said


def test_dlrm_says_when_another_field_becomes_its_first(day, capfd):
    model = {"name": "dlrm", "bottom_mlp": [8]}
    first = train(day("first", dense=[], model=model))["run_dir"]
    start_from(first, day("second", FIELDS | {"cost": MORE_FIELDS["cost"]}, dense=[], model=model))
    assert "reads the vector of cost in place of item" in capfd.readouterr().err


def test_a_regression_keeps_its_scores_as_side_tables_come_and_go(tmp_path):
    rows, users, items = joined_shop.tables(num_rows=300)
    rows["watch"] = 1000 + 10.0 * rows["hour"]
    settings = joined_shop.joined_settings(tmp_path, rows, users, items)

    def config(name, fields, tables):
        features = {"label": "watch", "objective": "regression", "fields": dict.fromkeys(fields, FIELDS["item"])}
        joins = {table: settings["data.joins"][table] for table in tables}
        return settings | {"features": features, "data.joins": joins, "run.dir": str(tmp_path / name)}

    first = train(config("first", ["user", "brand"], ["item"]))["run_dir"]
    wider = start_from(first, config("wider", ["user", "brand", "country"], ["item", "user"]), **STILL)
    narrower = start_from(wider, config("narrower", ["user", "brand"], ["item"]), **STILL)
    assert np.ptp(scores(first, rows)) > 0.1
    for run in (wider, narrower):
        np.testing.assert_allclose(scores(run, rows), scores(first, rows), rtol=0, atol=1e-3)
