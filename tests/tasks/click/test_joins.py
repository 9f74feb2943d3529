"""Side tables, against the same rows joined by pandas."""

import copy
import json
import pickle
import shutil

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec import plugins
from rayrec.config.loading import load_config
from rayrec.data.findings import Findings
from rayrec.data.joins import reading, unmatched
from rayrec.data.joins.index import JoinIndex, Keys
from rayrec.errors import UserError
from rayrec.training.caching import input_keys
from tests.commands import cli, cli_json
from tests.helpers import assert_same_arrays, train
from tests.tasks.click.joined_shop import (
    FEATURES,
    SETTINGS,
    arrays,
    flat_settings,
    flattened,
    joined_settings,
    prepared,
    saved,
    tables,
)


def assert_as_pandas_joins(folder, shop, features=FEATURES, more=None):
    joined = prepared(joined_settings(folder, *shop, features) | (more or {}), folder)
    flat = prepared(flat_settings(folder, *shop, features) | (more or {}), folder)
    for key in flat.sources:
        assert_same_arrays(arrays(joined, key), arrays(flat, key))
    return joined


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_of_feature_is_encoded_as_if_pandas_had_joined_it(tmp_path, seed):
    rows, users, items = shop = tables(seed)
    plan = assert_as_pandas_joins(tmp_path, shop, more={"data.valid": "random:20%"})
    assert list(plan.sources["train"].encoder.columns) == ["label", "hour", "user", "item"]
    shares = Findings.of(plan.task.fitted_state).unmatched
    counts = {key: len(arrays(plan, key)["label"]) for key in ("train", "valid")}
    for name, side in ("user", users), ("item", items):
        counted = sum(shares[name][key] * count for key, count in counts.items())
        assert round(counted) == (~rows[name].isin(side[name])).sum() > 0


def test_dynamic_tables_vectors_weights_and_transforms_come_from_side_tables(tmp_path, monkeypatch):
    def shout(table):
        pairs = zip(table["brand"].to_pylist(), table["hour"].to_pylist(), strict=True)
        return {"loud": [brand.upper() + hour for brand, hour in pairs]}

    monkeypatch.setitem(plugins.registry.transforms, "shout", plugins.Transform(shout, ["brand", "hour"], ["loud"]))
    rows, users, items = tables()
    rows = rows[rows.user.isin(users.user)]
    items["vector"] = np.random.default_rng(0).random((len(items), 3)).tolist()
    features = {
        "dense": {"columns": "vector[1..2]"},
        "sparse": {"columns": ["brand", "loud"], "ids": "dynamic"},
        "fields": {"country": {"rows": 11}, "tags": {"holds": "bag"}, "pair": {"cross": ["country", "brand"]}},
        "weight": "age",
        "transforms": "shout",
    }
    assert_as_pandas_joins(tmp_path, (rows, users, items), features)


def test_members_of_structs_are_features(tmp_path):
    rows, users, items = tables()
    nested = items.assign(maker=[{"name": brand, "size": 1} for brand in items.brand]).drop(columns="brand")
    features = {"fields": {"brand": {"columns": "maker.name"}, "again": {"columns": "item.maker.name"}}}
    joined = prepared(joined_settings(tmp_path, rows, users, nested, features), tmp_path)
    features = {"fields": {"brand": {}, "again": {"columns": "brand"}}}
    assert_same_arrays(
        arrays(joined), arrays(prepared(flat_settings(tmp_path, rows, users, items, features), tmp_path))
    )


def test_the_index_agrees_with_a_dict_on_keys_of_any_type():
    random = np.random.default_rng(0)
    for size in (1, 2, 3, 64, 5000):
        known = np.unique(np.append(random.integers(-3 * size, 3 * size, size), [-(2**63), 2**63 - 1][: size - 1]))
        known = random.permutation(known).astype(np.int64)
        asked = np.append(known, random.integers(-3 * size, 3 * size, size))
        places = {key: place for place, key in enumerate(known.tolist(), 1)}
        index = JoinIndex(Keys.of(pa.array(known).cast(pa.string()), "key", "canonical", []))
        assert index.find(Keys.of(pa.array(asked), "key", "canonical", [])).tolist() == [
            places.get(key, 0) for key in asked.tolist()
        ]
    large = pa.array([2**64 - 2], pa.uint64())
    index = JoinIndex(Keys.of(large, "key", "canonical", []))
    assert index.find(Keys.of(large.cast(pa.string()), "key", "canonical", [])).tolist() == [1]


def small(folder, rows, side, features=None, **join):
    """The settings for a CSV file of rows and one side table `shop`, by default with `size` as a dense feature."""
    (folder / "rows.csv").write_text(rows)
    (folder / "side.csv").write_text(side)
    features = features or {"dense": {"columns": "size", "scale": "none"}, "fields": {"key": {}}}
    joins = {"shop": {"path": str(folder / "side.csv"), "key": "key"} | join}
    return SETTINGS | {"features": features, "data.train": str(folder / "rows.csv"), "data.joins": joins}


def sizes(settings, folder):
    return arrays(prepared(settings, folder))["dense"].tolist()


def test_keys_match_by_the_spelling_of_ids_and_an_empty_one_matches_nothing(tmp_path):
    rows = "label,key\n1,7.0\n0, a\n1,\n0,NULL\n1,007\n0,2024-01-02 00:00:00\n"
    side = "id,size\n7,1\na,2\n,3\nNULL,4\n2024/1/2,5\n"
    assert sizes(small(tmp_path, rows, side, side_key="id"), tmp_path) == [[1], [2], [0], [0], [0], [5]]


def test_a_side_table_has_its_own_reading_settings(tmp_path):
    settings = small(
        tmp_path, "label;key\n1;2\n0;1\n", "1::F::10\n2::M::20\n", separator="::", columns=["key", "sex", "size"]
    )
    assert sizes(settings | {"data.separator": ";"}, tmp_path) == [[20], [10]]


def test_a_side_table_may_be_a_filtered_delta_table_with_partitions(tmp_path):
    settings = small(tmp_path, "label,key\n1,2\n0,1\n", "", where="current = true")
    versions = pa.table({"key": [1, 1, 2], "size": [1, 2, 3], "current": [False, True, True]})
    deltalake.write_deltalake(tmp_path / "delta", versions, partition_by=["size"])
    settings["data.joins"]["shop"]["path"] = str(tmp_path / "delta")
    assert sizes(settings, tmp_path) == [[3], [2]]


def test_a_filter_leaves_the_lines_of_a_repeated_key_right(tmp_path):
    settings = small(tmp_path, "label,key\n1,2\n", "key,size\n1,0\n1,1\n2,0\n1,2\n", where="size > 0")
    with pytest.raises(UserError, match=r"line 3 and \S+, line 5 have the same key"):
        prepared(settings, tmp_path)


def test_files_of_a_side_table_may_differ_in_their_types(tmp_path):
    settings = small(tmp_path, "label,key\n1,2\n0,1\n", "key,size\n1,1.5\n")
    pq.write_table(pa.table({"key": [2], "size": [2]}), tmp_path / "more.parquet")
    settings["data.joins"]["shop"]["path"] = [str(tmp_path / "side.csv"), str(tmp_path / "more.parquet")]
    assert sizes(settings, tmp_path) == [[2], [1.5]]


@pytest.mark.parametrize(
    ("side", "features", "message"),
    [
        ("key,size\n1,1\n\n2,2\n1.0,3\n", None, r"side.csv, line 2 and \S+side.csv, line 5 have the same key, '1'"),
        ("key,size\n1,1\n2,big\n", None, r"side.csv, line 3, column size: 'big' is not a finite number"),
        ("key,size\n1,1\n2\n", None, r"side.csv, line 3, column size: .*data.joins.shop.pad_short_rows"),
        ("key,size\n1,1\n1.2345E+15,2\n", None, r"side.csv, line 3, column key: .* rounded"),
        ("key,size\n1,1\n9,7\n", {"fields": {"size": {"ids": "integer", "rows": 5}}}, r"side.csv, line 3, column size"),
        ("key,size\n1,1\n9,-2\n", {"fields": {"key": {}}, "weight": "size"}, r"side.csv, line 3, column size: -2"),
        ("id,size\n1,1\n", None, r"has no column key\..* data.joins.shop.side_key"),
        ("key,size\n", None, r"side.csv holds no rows"),
    ],
)
def test_a_fault_in_a_side_table_is_named_by_its_own_place(tmp_path, side, features, message):
    with pytest.raises(UserError, match=message):
        prepared(small(tmp_path, "label,key\n1,1\n0,1\n", side, features), tmp_path)


def test_a_name_that_two_tables_have_must_say_which_is_meant(tmp_path):
    rows, side = "label,key,size\n1,1,5\n", "key,size,label\n1,9,0\n"
    with pytest.raises(UserError, match=r"rows.csv and the side table shop have a column size.*rows.size.*shop.size"):
        prepared(small(tmp_path, rows, side), tmp_path)
    features = {"dense": {"columns": ["rows.size", "shop.size"], "scale": "none"}, "fields": {"key": {}}}
    encoded = arrays(prepared(small(tmp_path, rows, side, features), tmp_path))
    assert (encoded["dense"].tolist(), encoded["label"].tolist()) == ([[5, 9]], [1])

    settings = small(tmp_path, "label,key,other\n1,1,2\n", "key,size\n1,10\n2,20\n")
    settings["data.joins"]["second"] = settings["data.joins"]["shop"] | {"key": "other", "side_key": "key"}
    with pytest.raises(UserError, match=r"write shop.size or second.size"):
        prepared(settings, tmp_path)
    settings["features"]["dense"]["columns"] = ["shop.size", "second.size"]
    assert sizes(settings, tmp_path) == [[10, 20]]


def test_each_source_of_a_mix_may_rename_the_key_or_set_it(tmp_path):
    settings = small(tmp_path, "label,key\n1,1\n", "key,size\n1,10\n2,20\n3,30\n")
    (tmp_path / "app.csv").write_text("label,sku\n1,2\n")
    settings["data.sources"] = {
        "web": {"train": settings.pop("data.train")},
        "app": {"train": str(tmp_path / "app.csv"), "rename": {"key": "sku"}},
        "ads": {"train": str(tmp_path / "app.csv"), "constants": {"key": 3}},
    }
    plan = prepared(settings, tmp_path)
    assert [arrays(plan, key)["dense"].item() for key in ("train/web", "train/app", "train/ads")] == [10, 20, 30]


def test_a_table_past_the_limit_is_refused_before_it_is_read_whole(tmp_path, monkeypatch):
    settings = small(tmp_path, "label,key\n1,1\n", "key,size\n")
    large = pa.table({"key": np.arange(200_000), "size": np.append(np.ones(199_999), np.inf)})
    pq.write_table(large, tmp_path / "side.csv")
    monkeypatch.setattr(reading, "MAX_BYTES", 2**21)
    with pytest.raises(UserError, match=r"data.joins.shop is too large.*Ray Data"):
        prepared(settings, tmp_path)


def test_a_changed_side_table_changes_the_cache_key_and_what_is_prepared(tmp_path):
    keys = []
    for size in (10, 11, 11):
        plan = prepared(small(tmp_path, "label,key\n1,1\n", f"key,size\n1,{size}\n"), tmp_path)
        keys.append(input_keys(plan.sources["train"]))
        assert arrays(plan)["dense"].item() == size
    assert keys[0] != keys[1] == keys[2]


def test_unmatched_rows_of_a_large_input_are_counted_on_a_sample(tmp_path, monkeypatch):
    rows, _, items = shop = tables(num_rows=6000)
    monkeypatch.setattr(unmatched, "_WHOLE_BYTES", 2**19)
    found = Findings.of(prepared(joined_settings(tmp_path, *shop), tmp_path).task.fitted_state)
    assert found.unmatched["item"]["train"] == pytest.approx((~rows["item"].isin(items["item"])).mean(), abs=0.03)
    assert "of the sampled rows of train have no match in the side table item" in found.notes()[0]


def test_an_encoder_travels_as_shared_buffers_with_its_work_done(tmp_path):
    side = "key,size\n" + "".join(f"{number},{number}\n" for number in range(20_000))
    encoder = prepared(small(tmp_path, "label,key\n1,1\n", side), tmp_path).sources["train"].encoder
    buffers = []
    pickled = pickle.dumps(encoder, protocol=5, buffer_callback=buffers.append)
    assert len(pickled) < 20_000
    received = pickle.loads(pickled, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    assert np.shares_memory(received.side_features["shop"].dense, encoder.side_features["shop"].dense)
    assert np.shares_memory(received.joins.tables["shop"].index._slots, encoder.joins.tables["shop"].index._slots)
    assert received.encode(pa.table({"label": [1], "key": [77]}))[0]["dense"].item() == 77


def test_text_models_refuse_joins():
    with pytest.raises(UserError, match=r"data.joins.item: side tables are for click models"):
        load_config({"task": "seq2seq", "data.joins.item": {"path": "items.csv", "key": "item"}})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with the runs `joined` and `flat`, in which the side tables' files are gone."""
    folder = tmp_path_factory.mktemp("joins")
    shop = tables()
    more = {"data.valid": "random:20%", "train.epochs": 2, "cache.dir": str(folder / "cache")}
    results = {
        name: train(settings(folder, *shop) | more, run__dir=str(folder / name))
        for name, settings in (("joined", joined_settings), ("flat", flat_settings))
    }
    (folder / "users.parquet").unlink()
    (folder / "items.parquet").unlink()
    return folder, results


def scores(model, frame):
    return model.predict(frame)["score"].to_numpy()


def test_a_run_has_the_digest_and_metrics_of_one_on_joined_rows(runs):
    _, results = runs
    assert results["joined"]["digest"] == results["flat"]["digest"]
    assert results["joined"]["metrics"] == results["flat"]["metrics"]


def test_a_model_scores_from_the_keys_alone(runs):
    folder, _ = runs
    rows, users, items = tables()
    model, flat = rayrec.load(folder / "joined"), rayrec.load(folder / "flat")
    expected = scores(flat, flattened(rows, users, items))
    for same in (pickle.loads(pickle.dumps(model)), model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        np.testing.assert_array_equal(scores(same, rows), expected)
    np.testing.assert_array_equal(scores(model, rows.assign(price=1000)), expected)  # as in training, the side table's
    assert len(scores(model, rows[:0])) == 0
    assert_same_arrays(model.onnx_inputs(rows), flat.onnx_inputs(flattened(rows, users, items)))
    assert "unused" not in model.encoder.joins.tables["item"].rows.column_names


def test_the_commands_need_only_the_keys_and_can_show_side_columns(runs, tmp_path):
    folder, _ = runs
    options = ["--by", "country", "--group", "brand"]
    joined = cli_json("eval", folder / "joined", folder / "rows.parquet", *options)
    flat = cli_json("eval", folder / "flat", folder / "flat.parquet", *options)
    assert (joined["metrics"], joined["by"]) == (flat["metrics"], flat["by"])
    assert "item" in cli_json("eval", folder / "joined", folder / "rows.parquet", "--importance")["importance"]
    assert "auc" in cli("compare", folder / "flat", folder / "joined", folder / "flat.parquet", "--group", "user")
    for name, rows in ("joined", "rows"), ("flat", "flat"):
        cli("predict", folder / name, folder / f"{rows}.parquet", "-o", tmp_path / f"{name}.csv", "--keep", "brand,age")
    assert (tmp_path / "joined.csv").read_text() == (tmp_path / "flat.csv").read_text()


def test_a_fresh_side_table_can_be_given_to_a_trained_model(runs, tmp_path):
    folder, _ = runs
    rows, users, _ = tables()
    fresh = tables(seed=1)[2]
    expected = scores(rayrec.load(folder / "flat"), flattened(rows, users, fresh))
    # A new column with a name of the rows' changes nothing.
    model = rayrec.load(folder / "joined", overrides={"data.joins.item.path": fresh.assign(hour=3)})
    np.testing.assert_array_equal(scores(pickle.loads(pickle.dumps(model)), rows), expected)
    assert rayrec.evaluate(model, rows)["unmatched"]["item"] == (~rows["item"].isin(fresh["item"])).mean()

    old_path = f"data.joins.item.path={saved(fresh, folder / 'items.parquet')}"
    cli("predict", folder / "joined", folder / "rows.parquet", "-o", tmp_path / "out.parquet", "--set", old_path)
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out.parquet").score, expected, rtol=1e-6)
    saved(fresh.drop(columns="brand"), folder / "items.parquet")
    assert "no column brand" in cli("eval", folder / "joined", folder / "rows.parquet", "--set", old_path, code=2)
    saved(fresh.assign(tag_weights=[[1.0] * 9] * len(fresh)), folder / "items.parquet")
    refusal = cli("eval", folder / "joined", folder / "rows.parquet", "--set", old_path, code=2)
    assert "items.parquet, row 1, column tag_weights" in refusal
    (folder / "items.parquet").unlink()


def test_every_command_reports_the_share_of_unmatched_rows(runs, tmp_path):
    folder, results = runs
    rows, users, items = tables()
    shares = {name: (~rows[name].isin(side[name])).mean() for name, side in (("item", items), ("user", users))}
    assert results["joined"]["unmatched"]["item"].keys() == {"train", "valid"}
    assert "unmatched" not in results["flat"]
    assert cli_json("eval", folder / "joined", folder / "rows.parquet")["unmatched"] == shares
    assert rayrec.predict(folder / "joined", rows, f"{tmp_path}/parts/")["unmatched"] == shares
    sentence = f"{shares['item']:.1%} of the rows have no match in the side table item"
    assert sentence in cli("eval", folder / "joined", folder / "rows.parquet")
    assert sentence in cli("predict", folder / "joined", folder / "rows.parquet", "-o", tmp_path / "out.csv")


def test_a_resume_goes_on_with_the_same_side_table_and_refuses_another(tmp_path):
    settings = small(tmp_path, "label,key\n1,1\n0,2\n", "key,size\n1,10\n") | {"run.dir": str(tmp_path / "run")}
    train(settings, cache__use=False)
    assert train(settings, train__epochs=2, cache__use=False)["resumed_from"] == 1
    (tmp_path / "side.csv").write_text("key,size\n1,11\n")
    with pytest.raises(UserError, match=r"side.csv has changed"):
        train(settings, train__epochs=3)


def test_side_tables_may_be_frames(runs, tmp_path):
    rows, users, items = shop = tables()
    settings = joined_settings(tmp_path, *shop) | {"data.valid": "random:20%", "train.epochs": 2, "cache.use": False}
    settings["data.joins"]["user"]["path"], settings["data.joins"]["item"]["path"] = users, items
    assert train(settings, run__dir=str(tmp_path / "run"))["digest"] == runs[1]["flat"]["digest"]
    assert len(scores(rayrec.load(tmp_path / "run"), rows)) == len(rows)


def test_a_warm_start_stores_its_own_side_tables(runs, tmp_path):
    folder, _ = runs
    rows, users, _ = tables()
    shop = rows, users, tables(seed=1)[2]
    for name, settings in ("joined", joined_settings), ("flat", flat_settings):
        train(settings(tmp_path, *shop), run__dir=str(tmp_path / name), train__init_from=str(folder / name))
    shutil.rmtree(tmp_path / "joined" / "prepared")
    expected = scores(rayrec.load(tmp_path / "flat"), flattened(*shop))
    np.testing.assert_array_equal(scores(rayrec.load(tmp_path / "joined"), rows), expected)


def test_check_reports_the_unmatched_rows(tmp_path):
    settings = small(tmp_path, "label,key\n1,1\n0,2\n1,3\n0,4\n", "key,size\n1,10\n")
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    report = cli("check", tmp_path / "config.yaml")
    assert "unmatched in train" in report
    assert "Warning: 75.0% of the sampled rows of train have no match in the side table shop" in report
