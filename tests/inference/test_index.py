"""The approximate index, on a catalogue that counts as large only here."""

import copy
import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.inference.index import building, effort, stored
from rayrec.inference.index.quantized import Effort, QuantizedIndex
from rayrec.storage import Location
from rayrec.tasks.catalogue import offered
from rayrec.tasks.catalogue.search import Catalogue
from tests.commands import cli, cli_json
from tests.inference.catalogues import assert_are_the_best, logits_of, sessions, train_sessions

ITEMS = 12_000
ROWS = [{"items": clicks} for clicks in sessions(ITEMS, 60, 1)]


@pytest.fixture(scope="module", autouse=True)
def small_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "INDEXED_FROM", 10_000)
        patch.setattr(building, "_NUM_QUERIES", 256)
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory, small_is_large):
    return Path(train_sessions(tmp_path_factory.mktemp("index") / "run", ITEMS)["run_dir"])


@pytest.fixture(scope="module")
def model(original):
    return rayrec.load(original)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def recall(found, exact):
    pairs = zip(found["items"].to_pylist(), exact["items"].to_pylist(), strict=True)
    return np.mean([len({*ours} & {*best}) / len(best) for ours, best in pairs])


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments: pytest.fail(f"{name} was called"))


def test_training_builds_an_index_whose_recall_holds_on_new_queries(model, monkeypatch):
    exact = model.predict(ROWS, 100, exact=True)
    forbid(monkeypatch, Catalogue, "blocks")
    found = model.predict(ROWS, 100)
    assert model.index["used"] and model.index["recall"] >= 0.96
    assert recall(found, exact) >= 0.95
    assert recall(found, exact) == pytest.approx(model.index["recall"], abs=0.02)
    assert model.predict(ROWS[7:8], 100)["items"] == found["items"][7:8]


def test_what_is_found_is_in_exact_order_with_nearly_exact_scores(model):
    ids, logits = logits_of(model, ROWS)
    errors = []
    for row, found in zip(logits, model.predict(ROWS, 50).to_pylist(), strict=True):
        assert_are_the_best(found["items"], ids, row, 50, set(found["items"]))
        errors.append(found["scores"][0] / np.exp(row[ids == found["items"][0]][0]) * np.exp(row).sum() - 1)
    assert np.median(np.abs(errors)) < 2 * model.index["score_error"] < 0.2


def test_eval_and_exact_search_do_not_use_the_index(model, tmp_path, monkeypatch):
    forbid(monkeypatch, QuantizedIndex, "shortlist")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert rayrec.evaluate(model, tmp_path / "rows.parquet")["rows"]["read"] == 4 * len(ROWS)
    cli("predict", model.snapshot.folder, tmp_path / "rows.parquet", "-o", tmp_path / "out.parquet", "--exact")
    ids, logits = logits_of(model, ROWS)
    for row, found in zip(logits[:5], pq.read_table(tmp_path / "out.parquet")["items"].to_pylist(), strict=False):
        assert_are_the_best(found, ids, row, 20)


@pytest.mark.parametrize("case", ["short", "fewer than k", "far from the query", "top excluded", "long excluded"])
def test_lists_apply_before_the_cut(case, model, monkeypatch):
    monkeypatch.setattr(offered, "_MOST_SKIPPED", 200)
    ids, logits = logits_of(model, ROWS[:8])
    recalls, ratios = [], []
    for row, ranked in zip(ROWS, ids[np.argsort(-logits)], strict=False):
        lists = {
            "short": {"allow_items": ranked[::100]},
            "fewer than k": {"allow_items": [*ranked[-4:], *row["items"]]},
            "far from the query": {"allow_items": ranked[ITEMS // 3 :], "exclude_items": ranked[ITEMS // 3 :][:9]},
            "top excluded": {"exclude_items": ranked[:150]},
            "long excluded": {"exclude_items": ranked[:1500]},
        }[case]
        left = set(lists.get("allow_items", ids)) - {*lists.get("exclude_items", ()), *row["items"]}
        found, exact = (model.predict([row], 20, True, exact=exact, **lists) for exact in (False, True))
        (items,) = found["items"].to_pylist()
        assert len(set(items)) == len(items) == min(20, len(left)) and set(items) <= left
        recalls.append(recall(found, exact))
        ratios.append(found["scores"][0][0].as_py() / exact["scores"][0][0].as_py())
    assert np.mean(recalls) >= (1 if case in ("short", "fewer than k") else 0.95)
    assert np.median(ratios) == pytest.approx(1, abs=0.15)


def test_a_long_allowed_list_and_a_deep_search_go_through_the_index(model, monkeypatch):
    allowed = model.item_list(model.embed(items=True)["item"].to_numpy()[np.arange(ITEMS) % 3 > 0])
    exact = model.predict(ROWS, 100, allow_items=allowed, exact=True)
    deep = model.predict(ROWS, 200, exact=True)
    everywhere = copy.copy(model)  # whose cells, in a deeper search, would be more than there are
    everywhere._search = type(model._search)(QuantizedIndex(model._search.index.faiss_index, Effort(100, 400)))
    forbid(monkeypatch, Catalogue, "blocks")
    assert recall(everywhere.predict(ROWS, 100, allow_items=allowed), exact) >= 0.95
    assert recall(everywhere.predict(ROWS, 200), deep) >= 0.95


def test_a_shortlist_that_is_too_short_is_made_up_for(model):
    lazy = copy.copy(model)
    lazy._search = type(model._search)(QuantizedIndex(model._search.index.faiss_index, Effort(1, 10)))
    assert lazy.predict(ROWS[:3], 50) == model.predict(ROWS[:3], 50, exact=True)
    assert len(model.predict(ROWS[:1], ITEMS + 1)["items"][0]) == ITEMS


def test_copies_keep_the_index_when_the_folder_is_gone(folder, model):
    loaded = rayrec.load(folder)
    shutil.rmtree(folder)
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert other.index == model.index
        assert other.predict(ROWS[:5]) == model.predict(ROWS[:5])


@pytest.mark.parametrize("lacking", ["index", "library"])
def test_without_an_index_search_is_exact_and_says_so_once(lacking, folder, model, monkeypatch):
    if lacking == "index":
        (folder / "model" / "index.json").unlink()
    else:
        monkeypatch.setattr(stored, "has_library", lambda: False)
    loaded = rayrec.load(folder)
    with warnings.catch_warnings(record=True, action="always") as notes:
        for _ in range(2):
            assert loaded.predict(ROWS[:5]) == model.predict(ROWS[:5], exact=True)
    assert len(notes) == 1 and ("rayrec index" if lacking == "index" else ".[index]") in str(notes[0].message)
    assert loaded.index is None


@pytest.mark.parametrize("damaged", ["index-*.faiss", "index.json"])
def test_a_damaged_index_is_refused_and_can_be_built_again(damaged, folder, model):
    (file,) = (folder / "model").glob(damaged)
    file.write_bytes(file.read_bytes().replace(b'"cells": ', b'"cells": 1') + b" ")
    with pytest.raises(rayrec.UserError, match="damaged. To build the index again, run: rayrec index"):
        rayrec.load(folder)
    assert cli_json("index", folder) == model.index == rayrec.load(folder).index


def test_a_crash_while_building_loses_nothing(folder, model, monkeypatch):
    def crash(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Location, "write_json", crash)
        rayrec.index(folder, pa.table({"items": sessions(ITEMS, 200, 2)}))
    assert len(list((folder / "model").glob("*.faiss"))) == 2
    assert rayrec.load(folder).predict(ROWS[:5]) == model.predict(ROWS[:5])
    rayrec.index(folder)
    assert len(list((folder / "model").glob("*.faiss"))) == 1


def test_an_index_counts_only_for_its_own_weights(original, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(building, "has_library", lambda: False)
    other = Path(train_sessions(tmp_path / "run", ITEMS, train__max_steps=1)["run_dir"])
    assert "pip install '.[index]'" in capsys.readouterr().err
    for file in (original / "model").glob("index*"):
        shutil.copy(file, other / "model")
    assert rayrec.load(other).index is None
    train_sessions(other, ITEMS, train__max_steps=2)
    assert not list((other / "model").glob("index*"))


def test_search_stays_exact_if_no_effort_is_enough(folder, model, monkeypatch):
    monkeypatch.setattr(effort, "_LONGEST", 100)
    monkeypatch.setattr(effort, "_MARGIN", 0.06)
    assert "stays exact" in cli("index", folder)
    assert not json.loads((folder / "model" / "index.json").read_text())["report"]["used"]
    assert not list((folder / "model").glob("*.faiss"))
    with pytest.warns(UserWarning, match="stays exact"):
        assert rayrec.load(folder).predict(ROWS[:5]) == model.predict(ROWS[:5], exact=True)


def test_an_index_needs_a_large_catalogue_and_enough_queries(folder, small_model, monkeypatch):
    with pytest.raises(rayrec.UserError, match="at least 100 different queries .* there are 1"):
        rayrec.index(folder, pa.Table.from_pylist(ROWS[:1] * 200))
    assert "is for session and retrieval models" in cli("index", small_model, code=2)
    monkeypatch.setattr(stored, "INDEXED_FROM", ITEMS + 1)
    assert "need no index" in cli("index", folder, code=2)


def test_the_queries_of_a_log_are_found_in_the_run_or_else_in_the_log(tmp_path):
    clicks = np.arange(ITEMS)
    pq.write_table(pa.table({"session": clicks // 5, "item": clicks}), tmp_path / "log.parquet")
    settings = {"task": "session", "model.dim": 7, "model.heads": 1, "model.negatives": 8, "train.max_steps": 1}
    settings |= {"features": {"layout": "events", "events.min_item_clicks": 1}, "run.dir": tmp_path / "run"}
    rayrec.train(settings | {"data.train": tmp_path / "log.parquet", "run.tensorboard": False}, local=True)
    assert rayrec.load(tmp_path / "run").index["used"]
    shutil.rmtree(tmp_path / "run" / "prepared")
    assert rayrec.index(tmp_path / "run")["used"]
