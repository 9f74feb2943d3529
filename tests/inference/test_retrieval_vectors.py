"""`embed` on files, lists and the index, for retrieval models."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.inference.index import building, stored
from rayrec.tasks.catalogue.search import Catalogue
from tests.commands import cli
from tests.helpers import train
from tests.inference.catalogues import all_sessions, assert_are_the_best, logits_of, matrix
from tests.tasks.retrieval import library
from tests.tasks.retrieval.library import BOOKS, NEW_BOOKS, save

HISTORIES = np.array(all_sessions(12_000))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose items' features are columns of its log."""
    home = tmp_path_factory.mktemp("library")
    log = save(library.loans().merge(library.books()), home / "log.csv")
    settings = library.plain(home) | {"data": {"train": log}, "features.item_features": library.ITEM_FEATURES}
    return train(settings, train__epochs=1, run__dir=home / "run")["run_dir"]


def test_users_and_items_are_written_with_their_ids_and_give_the_scores(folder, tmp_path):
    users = pa.table({"user": [3, 9, 99_999]})
    pq.write_table(users, tmp_path / "users.parquet")
    cli("embed", folder, tmp_path / "users.parquet", "-o", tmp_path / "queries.parquet")
    cli("embed", folder, "--items", "-o", tmp_path / "items.parquet")
    queries, items = (pq.read_table(tmp_path / f"{name}.parquet") for name in ("queries", "items"))
    assert queries.select(["user", "known"]).to_pydict() == {"user": [3, 9, 99_999], "known": [True, True, False]}
    found = rayrec.load(folder).predict(users[:2], 15).to_pylist()
    for logits, row in zip(matrix(queries[:2]) @ matrix(items).T, found, strict=True):
        assert_are_the_best(row["items"], np.array(items["item"].to_pylist()), logits, 15)
        np.testing.assert_allclose(row["scores"], np.sort(logits)[::-1][:15], atol=1e-4)


def test_a_file_of_items_embeds_old_ones_as_they_are_and_new_ones_by_their_features(folder, tmp_path):
    cli(
        "embed",
        folder,
        save(library.books(), tmp_path / "books.csv"),
        "--items",
        "--keep=genre",
        "-o",
        tmp_path / "out",
    )
    written = pq.read_table(tmp_path / "out")
    assert written.drop_columns("vector").to_pydict() == library.books()[["item", "genre"]].to_dict("list")
    known = rayrec.load(folder).embed(items=True)
    vectors = dict(zip(written["item"].to_pylist(), matrix(written), strict=True))
    np.testing.assert_allclose([vectors[item] for item in known["item"].to_pylist()], matrix(known), atol=1e-6)
    assert len(np.unique(matrix(written)[BOOKS:], axis=0)) == NEW_BOOKS


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(stored, "INDEXED_FROM", 10_000)
    monkeypatch.setattr(building, "_NUM_QUERIES", 256)


def train_large(folder, **overrides):
    log = pa.table({"user": np.arange(HISTORIES.size) // 5, "item": HISTORIES.ravel()})
    settings = library.plain(folder) | {"data": {"train": log}, "model": {"dim": 16, "negatives": 64}}
    return train(settings, train__max_steps=5, run__dir=folder / "run", **overrides)["run_dir"]


def test_the_index_serves_a_retrieval_model(small_is_large, tmp_path):
    model = rayrec.load(train_large(tmp_path))
    assert model.index["used"] and model.index["score_error"] is None
    users = {"user": list(range(20))}
    ids, logits = logits_of(model, users)
    hits = 0
    for seen, row, found in zip(HISTORIES, logits, model.predict(users, 100, True).to_pylist(), strict=False):
        row[np.isin(ids, seen)] = -np.inf
        np.testing.assert_allclose(found["scores"], np.sort(row[np.isin(ids, found["items"])])[::-1], atol=1e-4)
        hits += np.isin(ids[np.argsort(-row)[:100]], found["items"]).sum()
    assert hits >= 0.95 * 100 * 20


def test_the_filter_of_training_does_not_apply_to_the_queries_of_an_index(small_is_large, tmp_path):
    run = train_large(tmp_path, data__where="item > 0")
    assert rayrec.index(run, pa.table({"user": range(300)}))["used"]


def test_a_fresh_table_of_items_needs_an_index_of_its_own(small_is_large, tmp_path, monkeypatch):
    def shelves(name, ids):
        pq.write_table(pa.table({"item": ids, "shelf": ids % 40}), tmp_path / name)
        return str(tmp_path / name)

    ids = np.unique(HISTORIES)
    joins = {"books": {"path": shelves("old.parquet", ids), "key": "item"}}
    run = train_large(tmp_path, data__joins=joins, features={"item_features.fields.shelf": {"rows": 101}})
    fresh = {"data.joins.books.path": shelves("new.parquet", np.append(ids, [1, 2]))}
    users, out = pa.table({"user": [1, 2]}), tmp_path / "out.parquet"
    with pytest.warns(UserWarning, match="all 12,002 items exactly.*with the same --set"):
        rayrec.predict(run, users, out, overrides=fresh)
    assert rayrec.index(run, overrides=fresh)["items"] == 12_002
    monkeypatch.setattr(Catalogue, "blocks", lambda self: pytest.fail("the search was exact"))
    assert rayrec.predict(run, users, out, overrides=fresh)["rows"] == 2
