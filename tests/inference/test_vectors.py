"""`embed`, and lists of allowed and excluded items under exact search."""

import gzip
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import rayrec
from rayrec.cli import main
from rayrec.cli.submitting import _for_the_cluster
from rayrec.inference import embed
from rayrec.tasks.catalogue import offered, search
from tests.commands import cli
from tests.helpers import table, train, write
from tests.inference.catalogues import (
    SESSION,
    assert_are_the_best,
    item_id,
    logits_of,
    matrix,
    sessions,
    train_sessions,
)

ITEMS = 200
IDS = [item_id(number) for number in range(ITEMS)]
ROWS = [{"items": clicks} for clicks in sessions(ITEMS, 8, 1)]
COLD = {"items": [3]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train_sessions(tmp_path_factory.mktemp("vectors") / "run", ITEMS)["run_dir"]


@pytest.fixture(scope="module")
def model(folder):
    return rayrec.load(folder)


@pytest.fixture
def queries(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "queries.parquet")
    return tmp_path / "queries.parquet"


@pytest.mark.parametrize("name", ["causal_attention", "srgnn", "sasrec", "hstu"])
def test_dot_products_give_the_ranking_and_the_scores_of_predict(name, tmp_path):
    model = rayrec.load(train_sessions(tmp_path / "run", ITEMS, model__name=name, train__max_steps=2)["run_dir"])
    ids, logits = logits_of(model, ROWS)
    assert sorted(ids) == IDS
    for row, found in zip(logits, model.predict(ROWS, 30).to_pylist(), strict=True):
        assert_are_the_best(found["items"], ids, row, 30)
        np.testing.assert_allclose(found["scores"], np.sort(softmax(row))[::-1][:30], rtol=1e-3)


def test_items_are_written_as_fixed_size_lists_to_a_file_or_to_parts(folder, model, tmp_path, monkeypatch):
    monkeypatch.setitem(search._BLOCK_ITEMS, "cpu", 32)
    monkeypatch.setattr(embed, "_BLOCKS_PER_PART", 3)
    assert "200 vectors" in cli("embed", folder, "--items", "-o", tmp_path / "items.parquet")
    assert rayrec.embed(model, items=True, out=f"{tmp_path}/parts/")["rows"] == ITEMS
    assert len(list((tmp_path / "parts").glob("*.parquet"))) == 3
    for name in ("items.parquet", "parts"):
        written = pq.read_table(tmp_path / name)
        assert written.column_names == ["item", "vector"]
        assert written["item"].to_pylist() == model.embed(items=True)["item"].to_pylist()
        np.testing.assert_array_equal(matrix(written), matrix(model.embed(items=True)))
    assert pl.read_parquet(tmp_path / "items.parquet").schema["vector"] == pl.Array(pl.Float32, 16)


@pytest.mark.parametrize("form", ["parquet", "jsonl", "log"])
def test_queries_are_written_with_their_ids(form, folder, model, tmp_path):
    rows = [row | {"session": f"s{number}", "shop": "a"} for number, row in enumerate([*ROWS, COLD])]
    file = tmp_path / f"rows.{'csv' if form == 'log' else form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif form == "jsonl":
        write(file, map(json.dumps, rows))
    else:
        clicks = [f"{row['session']},{item},{at}" for row in rows for at, item in enumerate(row["items"])]
        write(file, ["session,item,time", *clicks])
    keep = [] if form == "log" else ["shop"]
    cli("embed", folder, file, "-o", tmp_path / "out.parquet", *(f"--keep={name}" for name in keep))
    written, expected = pq.read_table(tmp_path / "out.parquet").sort_by("session"), model.embed(rows, keep=keep)
    assert written.column_names == expected.column_names == ["session", *keep, "vector", "known"]
    assert written["session"].to_pylist() == [row["session"] for row in rows]
    assert written["known"].to_pylist() == [True] * len(ROWS) + [False]
    np.testing.assert_allclose(matrix(written), matrix(expected), atol=1e-5)
    assert not matrix(written)[-1].any()


def test_rows_that_are_all_unknown_or_absent_keep_the_width(model):
    assert model.embed([COLD]).to_pylist() == [{"vector": [0] * 16, "known": False}]
    assert model.embed(pa.Table.from_pylist(ROWS)[:0]).schema == model.embed(ROWS).schema


def test_mistakes_of_embed_are_refused(folder, small_model, queries, tmp_path):
    out = tmp_path / "out.parquet"
    assert "Say what to embed" in cli("embed", folder, "-o", out, code=2)
    assert "only by their ids" in cli("embed", folder, queries, "--items", "-o", out, code=2)
    assert "there is none" in cli("embed", folder, "--items", "--keep", "a", "-o", out, code=2)
    assert "should end in .parquet" in cli("embed", folder, "--items", "-o", tmp_path / "out.csv", code=2)
    assert "is one of the inputs" in cli("embed", folder, queries, "-o", queries, code=2)
    assert "holds a model" in cli("embed", folder, "--items", "-o", f"{folder}/model/out.parquet", code=2)
    assert "is for session and retrieval models" in cli("embed", small_model, "--items", "-o", out, code=2)
    assert not out.exists()
    with pytest.raises(rayrec.UserError, match="is for session and retrieval models"):
        rayrec.load(small_model).predict(table(3), exclude_items=[1])


@pytest.mark.parametrize("seed", range(12))
def test_lists_apply_before_the_cut_and_leave_the_scores_alone(seed, model, monkeypatch):
    monkeypatch.setattr(offered, "_MOST_SKIPPED", 40)
    random = np.random.default_rng(seed)
    allowed = [None, *(random.choice(IDS, count) for count in (0, 8, 150))][seed % 4]
    excluded = [None, *(random.choice(IDS, count) for count in (30, 400))][seed % 3]
    left = set(IDS if allowed is None else allowed.tolist()) - set([] if excluded is None else excluded.tolist())
    rows = [*ROWS, COLD]
    found = model.predict(rows, 10, True, allow_items=allowed, exclude_items=excluded).to_pylist()
    for row, ours, whole in zip(rows, found, model.predict(rows, ITEMS).to_pylist(), strict=True):
        pairs = zip(whole["items"], whole["scores"], strict=True)
        expected = [(item, score) for item, score in pairs if item in left and item not in row["items"]][:10]
        assert ours["items"] == [item for item, _ in expected]
        np.testing.assert_allclose(ours["scores"], [score for _, score in expected], rtol=1e-4)


def test_a_model_that_never_repeats_keeps_its_scores_under_a_list(tmp_path):
    model = rayrec.load(train_sessions(tmp_path / "run", ITEMS, features__exclude_seen=True)["run_dir"])
    (whole,) = model.predict(ROWS[:1], ITEMS).to_pylist()
    (some,) = model.predict(ROWS[:1], 5, allow_items=whole["items"][3:6] + ROWS[0]["items"]).to_pylist()
    assert some["items"] == whole["items"][3:6]
    np.testing.assert_allclose(some["scores"], whole["scores"][3:6], rtol=1e-4)


@pytest.mark.parametrize(
    "ids",
    [
        {1007, 1014},
        ["1007", " 1014"],
        [1007.0, "1014.0"],
        (item for item in (1007, 1014, 1007)),
        np.array(["1007", "1014"]),
        pd.Series([1007, 1014], dtype="category"),
        pl.Series([1007.0, 1014.0]),
        pa.chunked_array([[1007], [1014]]),
    ],
)
def test_ids_match_however_they_are_stored(ids, model):
    assert sorted(model.predict(ROWS[:1], allow_items=ids)["items"][0].as_py()) == [1007, 1014]


def test_unknown_ids_are_counted(model, tmp_path):
    with pytest.warns(UserWarning, match="allow_items: the model does not know 2 of the ids"):
        assert model.predict(ROWS[:1], allow_items=[1007, 5, "x", 5])["items"].to_pylist() == [[1007]]
    listed = model.item_list([1007, 5, None])
    assert (len(listed), listed.num_unknown) == (1, 2)
    assert model.predict(ROWS[:1], allow_items=listed)["items"].to_pylist() == [[1007]]
    other = rayrec.load(train_sessions(tmp_path / "run", 100, train__max_steps=1)["run_dir"])
    with pytest.raises(rayrec.UserError, match="of another model"):
        other.predict(ROWS, allow_items=listed)


@pytest.mark.parametrize("ids", ["1007", 1007, [[1007], [1014]], {"a": 1007}, pd.DataFrame({"item": [1007]})])
def test_what_is_no_list_of_ids_is_refused(ids, model):
    with pytest.raises(rayrec.UserError, match="exclude_items"):
        model.predict(ROWS, exclude_items=ids)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids.txt", b"\xef\xbb\xbf1007\r\n\r\n1014.0\r\ngone\r\n"),
        ("ids.txt.gz", gzip.compress(b"item\n1007\n1014\ngone", mtime=0)),
        ("ids.csv", b"1007\n1014\ngone\n"),
        ("ids.csv", b'name,Item_ID\n"a,b",1007\nc,1014\nd,gone\n'),
        ("ids.parquet", None),
    ],
)
def test_the_command_reads_lists_and_reports_unknown_ids(name, content, folder, queries, tmp_path, capsys):
    file, out = tmp_path / name, tmp_path / "out.parquet"
    if content is None:
        pq.write_table(pa.table({"sku": ["1007", "1014", "gone"]}), file)
    else:
        file.write_bytes(content)
    without = write(tmp_path / "without.txt", ["1014"])
    with pytest.raises(SystemExit, match="0"):
        main(["predict", folder, *map(str, [queries, "-o", out, "--allow-items", file, "--exclude-items", without])])
    note = f"{file}: the model knows 2 of the ids. The other 1, such as 'gone', have no effect.\n"
    assert capsys.readouterr().err == note
    assert pq.read_table(out)["items"].to_pylist() == [[1007]] * len(ROWS)


def test_ids_that_look_like_files_stay_ids(tmp_path):
    urls = [str(write(tmp_path / f"page{number}.txt", ["x"])) for number in range(4)]
    rows = pa.table({"items": [urls, urls[::-1]] * 20})
    folder = train(SESSION, data__train=rows, run__dir=tmp_path / "run", train__max_steps=1)["run_dir"]
    rayrec.predict(folder, rows[:1], tmp_path / "out.parquet", allow_items=write(tmp_path / "ids.txt", urls[:1]))
    assert pq.read_table(tmp_path / "out.parquet")["items"].to_pylist() == [urls[:1]]


def test_bad_list_files_are_refused(folder, queries, tmp_path):
    def refusal(file, out=tmp_path / "out.parquet"):
        return cli("predict", folder, queries, "-o", out, "--exclude-items", file, code=2)

    assert "does not exist" in refusal(tmp_path / "absent.txt")
    assert "has 2 columns" in refusal(write(tmp_path / "wide.csv", ["sku,name", "1007,a"]))
    assert "ragged.csv, line 2" in refusal(write(tmp_path / "ragged.csv", ["1007", "1014,1021"]))
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    assert "neither Parquet nor UTF-8" in refusal(tmp_path / "binary")
    own = write(tmp_path / "own.csv", ["1007"])
    assert "is input of this command" in refusal(own, out=own)


def test_submit_names_lists_in_full(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = _for_the_cluster({"allow_items": "stock.txt", "exclude_items": None, "data": None})
    assert (values["allow_items"], values["exclude_items"]) == (str(tmp_path / "stock.txt"), None)
