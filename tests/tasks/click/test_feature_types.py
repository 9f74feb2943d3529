"""Features by column name, and the models that need them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import rayrec
from rayrec.config.loading import load_config, merge
from rayrec.data.ids.key_index import KeyIndex
from rayrec.data.preparation import run_here
from rayrec.data.rows import as_plain_arrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.training.launch import run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.helpers import assert_same_arrays, loss_of, scores, train
from tests.shop import DIN, SHOP, shop_table, write_shop


@pytest.fixture
def shop(tmp_path):
    files = {"train": write_shop(tmp_path / "train.csv", shop_table(3000))}
    files["valid"] = write_shop(tmp_path / "valid.csv", shop_table(600, 1))
    return merge(merge({}, SHOP), {"data": files, "run.dir": str(tmp_path / "run")})


def encode(field, purpose="predict", more={}, **columns):  # noqa: B006
    features = ClickFeatures.model_validate({"fields": {"x": field}} | more)
    return ClickEncoder(features, purpose).encode(pa.table(columns))


def fitted_state(tmp_path, field, values, **settings):
    pq.write_table(pa.table({"label": [0] * len(values), "x": values}), tmp_path / "rows.parquet")
    config = load_config({"features.fields.x": field, "data.train": str(tmp_path / "rows.parquet")} | settings)
    task = prepare(Plan.of(config), run_here, Location.of(tmp_path / "prepared")).task
    return lambda cells: task.inputs.encoder("predict").encode(pa.table({"x": cells}))[0]["ids"][:, 0].tolist()


def test_text_and_lists_encode_alike(shop, tmp_path):
    pq.write_table(shop_table(600, 1), tmp_path / "valid.parquet")
    plan = prepare(
        Plan.of(load_config(shop, {"data.test": str(tmp_path / "valid.parquet"), "data.block_mb": 32})), run_here
    )
    text, listed = (next(plan.sources[name].readers[0].chunks(0)).table() for name in ("valid", "test"))
    encoder = plan.task.inputs.encoder("evaluate")
    assert_same_arrays(as_plain_arrays(encoder.encode(text)[0]), as_plain_arrays(encoder.encode(listed)[0]))


def test_a_vocabulary_is_by_frequency_and_ignores_how_ids_are_stored(tmp_path):
    values = [7, 7, 7, 3, 3, 9, 5, 5, 5, 5]
    assert fitted_state(tmp_path, {"ids": "vocabulary", "min_count": 2}, values)(["5", "7.0", " 3", "9", "new"]) == [
        1,
        2,
        3,
        0,
        0,
    ]
    assert fitted_state(tmp_path, {"ids": "vocabulary", "rows": 2}, values)([5, 7]) == [1, 0]


def test_held_out_rows_teach_nothing(tmp_path):
    rows = fitted_state(tmp_path, {"ids": "vocabulary"}, range(2000), **{"data.valid": "random:25%"})(range(2000))
    assert rows.count(0) == pytest.approx(500, abs=60)


def test_buckets(tmp_path):
    given = encode({"ids": "buckets", "bounds": [0, 10]}, x=[None, -1, 0, 9.9, 10])[0]["ids"][:, 0]
    assert given.tolist() == [0, 1, 2, 2, 3]
    values = np.random.default_rng(0).lognormal(size=4000)
    found = fitted_state(tmp_path, {"ids": "buckets", "quantiles": 8}, values, **{"data.block_mb": 0.1})(values)
    assert np.bincount(found).tolist() == [0, *[500] * 8]


def test_a_bound_is_the_same_in_float32():
    field = {"ids": "buckets", "bounds": [0.1, 0.7]}
    assert_same_arrays(encode(field, x=["0.1", "0.7"])[0], encode(field, x=pa.array([0.1, 0.7], pa.float32()))[0])


def test_brackets_are_part_of_a_name_unless_a_range_says_otherwise():
    def columns(**features):
        return list(ClickEncoder(ClickFeatures.model_validate({"fields": {"z": {}, "a": {}}} | features)).columns)

    assert columns(dense={"columns": "v[0]"}) == ["label", "v[0]", "z", "a"]
    assert (
        columns(dense={"columns": "v[0..1]"})
        == columns(dense={"columns": "v[0]"}, vectors="v")
        == ["label", "v", "z", "a"]
    )


def test_every_bad_weight_is_found():
    problems = encode({}, "train", {"weight": "w"}, x=[1] * 4, label=[1] * 4, w=["x", "", "-5", "1"])[1]
    assert {each.row for each in problems} == {0, 1, 2}


def test_ready_made_ids():
    rows, problems = encode({"ids": "integer", "rows": 5}, x=["4", "", "-1", "5", "1.5", "a"])
    assert rows["ids"][:3, 0].tolist() == [4, 0, 0] and [each.row for each in problems] == [3, 4, 5]


def test_a_cross_goes_by_the_combination():
    ids = encode({"cross": ["a", "b"], "rows": 10**9}, a=["1", "1", "2", "12", "1"], b=[2, 2, 1, None, 3])[0]["ids"]
    assert ids[0] == ids[1] and len(np.unique(ids)) == 4


def test_a_list_keeps_its_last_ids_and_their_weights():
    field = {"ids": "integer", "rows": 9, "holds": "history", "separator": ",", "weights": "w", "max_length": 2}
    rows, problems = encode(field, x=["1,2,3", "", "[4]", "['5', '6']", "7,"], w=["1,2,4", "", "3", "1,1", "2,9"])
    assert (rows["ids/x"].lengths.tolist(), rows["ids/x"].values.tolist()) == ([2, 0, 1, 2, 1], [2, 3, 4, 5, 6, 7])
    assert (rows["weights/x"].values.tolist(), problems) == ([1, 2, 3, 0.5, 0.5, 2], [])
    assert [each[:2] for each in encode(field, x=["1", "1,2"], w=["1", "1"])[1]] == [(1, "w")]
    with pytest.raises(UserError, match="Set the separator"):
        encode({"holds": "bag"}, x=["sci fi|drama"])


def test_vectors_and_lists_of_one():
    dense = {"dense": {"columns": "v[0..1]", "scale": "none"}}
    rows, problems = encode({}, more=dense, v=[[1, 2, 3], None, [4]], x=[[1], [], [1, 2]])
    assert rows["dense"][:2].tolist() == [[1, 2], [0, 0]]
    assert rows["ids"][:2].tolist() == encode({}, x=["1", ""])[0]["ids"].tolist()
    assert sorted(each[:2] for each in problems) == [(2, "v"), (2, "x")]


@pytest.mark.parametrize(
    ("label", "cells"),
    [("y", [0, 1]), ("y", [-1, 1]), ("y", ["False", "TRUE"]), ("y", [False, True]), ("y>=3.5", ["3", "3.5"])],
)
def test_labels(label, cells):
    rows, problems = encode({}, "train", {"label": label}, x=[1, 2], y=cells)
    assert (rows["label"].tolist(), problems) == ([0, 1], [])


def test_minus_one_beside_zero_is_no_label():
    assert [each.row for each in encode({}, "train", x=[1, 2, 3], label=[0, -1, 1])[1]] == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features.fields.seen.table": "itme"}, "Did you mean item"),
        ({"features.fields.user.row": 5}, "Did you mean features.fields.user.rows"),
        ({"features.fields.stars": {}}, "both a label and a feature"),
        ({"features.fields.price.bounds": [1]}, "either bounds or quantiles"),
        ({"model": {"name": "dnn"}}, "predicts one label"),
        ({"data.valid": "after:2026-03-09"}, "needs features.time"),
        (DIN | {"features.fields.seen.table": None}, "name that field"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(UserError, match=message):
        load_config(SHOP, change)


@pytest.mark.parametrize("change", [{}, DIN, DIN | {"features.fields.user": {"ids": "dynamic", "rows": None}}])
def test_two_ranks_match_plain_torch(ranks, shop, change):
    plan = prepare(Plan.of(load_config(shop, change | {"optimizer.eps": 1e-6})), run_here)
    checks = compare_with_reference(plan, 4, run_without_folder(TrainBriefly(4), plan, ranks.executor(2)))
    assert [check for check in checks if not check.error < 2e-3] == []


def test_mmoe_has_metrics_and_scores_for_each_label(shop):
    metrics, rows = train(shop)["metrics"], shop_table(600, 1)
    found = rayrec.load(shop["run"]["dir"]).predict(rows.drop_columns(["click", "stars", "importance"]))
    assert metrics["auc/stars>=4"] > 0.9 and 0 < metrics["gauc"] < 1
    expected = roc_auc_score(rows["stars"], found["score/stars>=4"], sample_weight=rows["importance"])
    assert expected == pytest.approx(metrics["auc/stars>=4"], abs=1e-4)


def test_din_finds_the_item_in_the_history_and_ignores_padding(shop):
    assert train(merge(shop, DIN), train__epochs=3)["metrics"]["auc"] > 0.8
    rows, folder = shop_table(600, 1), shop["run"]["dir"]
    alone = [scores(folder, rows.slice(at, 1))[0] for at in range(5)]
    np.testing.assert_allclose(alone, scores(folder, rows)[:5], atol=1e-5)


def test_a_weight_counts_a_row_again():
    config = load_config(SHOP)
    task = config.build_task()
    network, rows = TrainStep.fresh(config, ProcessGroup()).network, shop_table(20)
    repeated = rows.take(np.repeat(np.arange(20), rows["importance"]))
    weighted, plain = task.inputs.encoder().encode(rows)[0], task.inputs.encoder().encode(repeated)[0]
    del plain["weight"]
    assert loss_of(task, network, weighted)[0].item() == pytest.approx(
        loss_of(task, network, plain)[0].item(), rel=1e-5
    )


@pytest.mark.parametrize("size", [1, 2])
def test_the_next_day_keeps_old_rows_and_adds_new_ones(ranks, shop, tmp_path, size):
    train(shop)
    today = write_shop(tmp_path / "today.csv", shop_table(500, 2, range(10, 40)))
    still = {
        "optimizer.lr": 1e-30,
        "embeddings.optimizer.lr": 1e-30,
        "data.train": today,
        "run.dir": str(tmp_path / "next"),
    }
    ranks.train(size, merge(shop, still), train={"init_from": shop["run"]["dir"], "init_optimizers": True})
    np.testing.assert_allclose(*(scores(tmp_path / name, shop_table(99, 3)) for name in ("next", "run")), atol=1e-6)
    assert [len(rayrec.load(tmp_path / name).task.fitted_state["item"]) for name in ("run", "next")] == [20, 40]


@pytest.mark.parametrize("tables", ["hashed", "dynamic"])
def test_two_days_equal_one_run_over_both(settings, logs, tmp_path, tables):
    days = [str(logs / "train" / "part-0.tsv"), str(logs / "valid.tsv")]
    common = settings | {
        "train.batch_size": 100,
        "data.shuffle": False,
        "data.valid": None,
        "features.sparse.ids": tables,
    }
    train(common, data__train=days, run__dir=tmp_path / "both")
    train(common, data__train=days[0], run__dir=tmp_path / "first")
    train(common, data__train=days[1], train={"init_from": tmp_path / "first", "init_optimizers": True})
    np.testing.assert_array_equal(scores(settings["run.dir"]), scores(tmp_path / "both"))


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_the_index_of_a_vocabulary_equals_a_dict(size):
    keys = np.random.default_rng(size).integers(-(2**63), 2**63, 2000)
    places, found = {key: place for place, key in enumerate(keys[:size], 1)}, np.empty(2000, np.int32)
    KeyIndex(keys[:size]).find(keys[::-1].copy(), found)
    assert found.tolist() == [places.get(key, 0) for key in keys[::-1]]
