"""The order and the compression of the training files do not decide the run."""

import stat
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec import plugins
from rayrec.config.loading import load_config
from rayrec.data import external_shuffle, order_survey
from rayrec.data.batches import Batcher, Position
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Reader, TableChunk
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.errors import UserError
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from tests.helpers import NAMES, SMALL, lines, read_jsonl, train, write

ROWS = 8000


def numbered(labels, ids=None, padding=""):
    """I1 holds a row's number, which says nothing of its place."""
    numbers = np.random.default_rng(0).permutation(len(labels))
    ids = ["a"] * len(labels) if ids is None else ids
    return [f"{y:d}\t{n}\t0\t0\tb\tc\t{i}\td\te{padding}" for y, n, i in zip(labels, numbers, ids, strict=True)]


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = zip(*(row.split("\t") for row in rows), strict=True)
    pq.write_table(pa.table(dict(zip(NAMES, map(list, columns), strict=True))), path, **options)


def store(folder, layout, rows):
    parts = [rows[start::8] for start in range(8)]
    if layout == "row group":
        write_parquet(folder / "all.parquet", rows)
    elif layout == "row groups":
        write_parquet(folder / "all.parquet", [row for part in parts for row in part], row_group_size=len(parts[0]))
    elif layout == "gzip parts":
        for number, part in enumerate(parts):
            write(folder / f"{number}.gz", part)
    elif layout == "partitions":
        for start in range(0, len(rows), 1000):
            write_parquet(folder / f"part={start:05}" / "0.parquet", rows[start : start + 1000])
    else:
        write(folder / f"all.{layout}", rows)
    return folder


def prepared(path, tmp_path, run=run_here, **overrides):
    settings = {"data.train": str(path), "run.dir": str(tmp_path / "run"), "features.dense.scale": "none"}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return prepare(Plan.of(load_config(SMALL, settings)), run)


def batches(plan, name="train", size=500, rank=0, num_ranks=1, start=Position()):  # noqa: B008
    batcher = Batcher("", partial(LocalLoader(plan.sources, rank, num_ranks).shards, name), start, rank, num_ranks)
    found = []
    while batcher.position.epoch == start.epoch:
        found.append(batcher.take(size))
    return found


def numbers(found):
    return [int(number) for batch in found for number in batch.rows["dense"][:, 0]]


def copies(tmp_path):
    return list(tmp_path.glob("run/prepared/order-*/copy-*"))


@pytest.mark.parametrize("layout", ["row group", "row groups", "gz", "gzip parts", "partitions", "tsv"])
def test_batches_of_input_sorted_by_label_are_binomial(tmp_path, layout):
    rows = numbered(np.arange(ROWS) >= 0.75 * ROWS)
    found = batches(prepared(store(tmp_path / "in", layout, rows), tmp_path))
    assert sorted(numbers(found)) == list(range(ROWS))
    rates = np.array([batch.rows["label"].mean() for batch in found])
    assert np.abs(rates - 0.25).max() < 4 * np.sqrt(0.25 * 0.75 / 500)


@pytest.mark.parametrize("start", [0, 9000, 19_960])
def test_rare_clicks_that_lie_together_are_spread_over_the_epoch(tmp_path, start):
    labels = (np.arange(20_000) >= start) & (np.arange(20_000) < start + 40)
    found = batches(prepared(write(tmp_path / "in.tsv", numbered(labels)), tmp_path), size=5000)
    assert min(batch.rows["label"].sum() for batch in found) >= 3


def test_input_sorted_by_an_id_meets_most_ids_in_each_batch(tmp_path):
    rows = numbered(np.arange(ROWS) % 2 == 0, ids=np.arange(ROWS) // 40)
    found = batches(prepared(write(tmp_path / "in.gz", rows), tmp_path))
    assert min(len(np.unique(batch.rows["ids"][:, 2])) for batch in found) > 160  # of 200


def test_parallel_text_sorted_by_length_is_mixed(tmp_path):
    for side in ("de", "en"):
        write(tmp_path / f"text.{side}.gz", [" ".join(["wort"] * (1 + at // 500)) for at in range(4000)])
    settings = {"task": "seq2seq", "features": {"source": "de", "target": "en"}, "data.block_mb": 0.02}
    settings |= {"data.train": str(tmp_path / "text"), "run.dir": str(tmp_path / "run"), "train.batch_size": 8}
    found = batches(prepare(Plan.of(load_config(settings)), run_here), size=1000)
    means = [batch.rows["length"].mean() for batch in found]
    assert len(found) == 4
    assert np.ptp(means) < 0.1 * np.mean(means)


@pytest.mark.parametrize("layout", ["row group", "gz", "gzip parts", "tsv"])
def test_input_in_random_order_is_not_copied(tmp_path, layout):
    prepared(store(tmp_path / "in", layout, lines(4000)), tmp_path)
    assert not copies(tmp_path)


def test_a_large_log_in_order_of_time_is_streamed_and_each_group_spans_it(tmp_path, monkeypatch):
    monkeypatch.setattr(order_survey, "CHEAP_COPY_BYTES", 0)
    labels = np.random.default_rng(0).random(20_000) < np.linspace(0.2, 0.3, 20_000)
    plan = prepared(write(tmp_path / "in.tsv", numbered(labels, ids=np.arange(20_000) // 1000)), tmp_path)
    assert not copies(tmp_path)
    groups = plan.sources["train"].groups(0)
    for group in groups:
        places = np.sort([split.number for split in group.splits])
        assert np.diff(places).max() <= 4 * len(groups)
    prepared(write(tmp_path / "in.tsv", numbered(np.sort(labels))), tmp_path)
    assert copies(tmp_path)


def test_piles_that_are_too_large_are_dealt_again(tmp_path, monkeypatch):
    monkeypatch.setattr(external_shuffle, "MOST_PILES", 3)
    loaded, load = [], external_shuffle._load
    monkeypatch.setattr(
        external_shuffle, "_load", lambda pile, at: (loaded.append(sum(e.nbytes for e in pile)), load(pile, at))[1]
    )
    plan = prepared(write(tmp_path / "in.gz", numbered(np.arange(ROWS) >= ROWS / 2)), tmp_path)
    found = batches(plan)
    assert sorted(numbers(found)) == list(range(ROWS))
    assert all(0.4 < batch.rows["label"].mean() < 0.6 for batch in found)
    assert max(loaded) < 2 * plan.config.data.block_bytes


def test_a_copy_gives_the_same_batches_on_any_workers_from_any_position_and_when_made_again(tmp_path):
    path = write(tmp_path / "in.gz", numbered(np.arange(ROWS) >= ROWS / 2))
    whole = batches(prepared(path, tmp_path))
    (copy,) = copies(tmp_path)
    assert numbers(batches(prepared(path, tmp_path, seed=1))) != numbers(whole)
    assert copies(tmp_path) == [copy]
    next(copy.iterdir()).unlink()
    plan = prepared(path, tmp_path)
    by_rank = [batches(plan, rank=rank, num_ranks=3, start=whole[4].after) for rank in range(3)]
    assert [sorted(numbers(step)) for step in zip(*by_rank, strict=True)] == [sorted(numbers([b])) for b in whole[5:]]


def test_a_held_out_part_stays_apart_from_a_copy_and_samples_are_drawn_afresh(tmp_path):
    path = write(tmp_path / "in.gz", numbered(np.arange(ROWS) >= ROWS / 2))
    plan = prepared(path, tmp_path, data__valid="random:20%")
    trained = numbers(batches(plan))
    assert copies(tmp_path)
    assert sorted(trained + numbers(batches(plan, "valid"))) == list(range(ROWS))
    plan = prepared(path, tmp_path, data__valid="random:20%", data__sample=0.5)
    first, second = (set(numbers(batches(plan, start=Position(epoch)))) for epoch in (0, 1))
    assert first | second <= set(trained)
    assert len(first & second) == pytest.approx(len(trained) / 4, rel=0.1)


def test_a_copy_of_input_that_has_changed_is_deleted(tmp_path):
    for clicks in (1000, 1200):
        plan = prepared(write(tmp_path / "in.gz", numbered(np.arange(4000) < clicks)), tmp_path)
        assert sum(batch.rows["label"].sum() for batch in batches(plan)) == clicks
        assert len(copies(tmp_path)) == 1


class LongRows(Reader):
    """States the nominal size for 1,000 rows that are sorted by label, and eight times as large."""

    def __init__(self, file, columns, config):
        self.name = str(file)

    def split_sizes(self):
        return [1000 * NOMINAL_ROW_BYTES]

    def chunks(self, split):
        for start in range(0, 1000, 20):
            cells = dict.fromkeys(NAMES, "1") | {"label": str(start // 500), "C1": "x" * 2000}
            yield TableChunk(pa.Table.from_pylist([cells] * 20), start)


def test_an_own_reader_of_long_rows_is_measured(tmp_path, monkeypatch):
    monkeypatch.setitem(plugins.registry.readers, "long", LongRows)
    plan = prepared(write(tmp_path / "in", ["x"]), tmp_path, data__format="long", data__block_mb=0.3)
    for number, batch in enumerate(batches(plan, size=250), 1):
        assert batch.epochs_done == pytest.approx(number / 4, abs=0.02)
        assert 0.35 < batch.rows["label"].mean() < 0.65


def test_a_run_on_a_copy_reports_bad_rows_and_resumes(tmp_path):
    rows = numbered(np.arange(2000) >= 1000)
    settings = SMALL | {"data.train": str(write(tmp_path / "in.gz", [*rows[:700], "bad", *rows[700:]]))}
    with pytest.raises(UserError, match="line 701"):
        train(settings, run__dir=tmp_path / "run")
    assert not copies(tmp_path)
    settings["data.max_bad_rows"] = 1
    whole = train(settings, run__dir=tmp_path / "whole")
    train(settings, run__dir=tmp_path / "run", train__max_steps=9)
    resumed = train(settings, run__dir=tmp_path / "run")
    assert (resumed["resumed_from"], resumed["digest"]) == (9, whole["digest"])
    assert resumed["rows"] == {"read": 2001, "trained": 2000, "rejected": 1}
    assert [row["line"] for row in read_jsonl(tmp_path / "run" / "rejected.jsonl")] == [701]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("block_mb", [0.04, 0.5])
def test_progress_in_compressed_text_is_the_share_of_rows_read(tmp_path, shuffle, block_mb):
    rows = numbered(np.arange(ROWS) % 2 == 0, padding="x" * 100)  # packs about 30 times
    plan = prepared(write(tmp_path / "in.gz", rows), tmp_path, data__shuffle=shuffle, data__block_mb=block_mb)
    done = [batch.epochs_done for batch in batches(plan)]
    np.testing.assert_allclose(done, np.arange(1, 17) / 16, atol=0.02)


def test_prepared_data_is_private_and_a_killed_run_leaves_nothing(tmp_path):
    path, root = write(tmp_path / "in.gz", numbered(np.arange(ROWS) >= ROWS / 2)), tmp_path / "run" / "prepared"
    prepared(path, tmp_path, features__fields={"known": {"columns": "C1", "ids": "vocabulary"}})
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    before, (done,), (copy,) = sorted(root.rglob("*")), root.glob("*/done.json"), copies(tmp_path)
    for folder in (root / ("0" * 32), root / "order-0", done.parent / ".parts-0", copy.parent / "copy-0"):
        write(folder / "rows", [])
    root.chmod(0o755)
    prepared(path, tmp_path, features__fields={"known": {"columns": "C1", "ids": "vocabulary"}})
    assert (sorted(root.rglob("*")), stat.S_IMODE(root.stat().st_mode)) == (before, 0o700)


@pytest.mark.parametrize("kind", ["numbers", "texts", "joined", "categorical"])
def test_parquet_blocks_of_long_bags_are_as_large_as_those_of_text(tmp_path, kind):
    bags = [[str(100_000 + 500 * (row % 7) + at) for at in range(500)] for row in range(1500)]
    joined = [",".join(bag) for bag in bags]
    column = {
        "numbers": pa.array(bags).cast(pa.list_(pa.int64())),
        "texts": pa.array(bags),
        "joined": pa.array(joined),
        "categorical": pa.array(joined).dictionary_encode(),
    }[kind]
    pq.write_table(pa.table({"label": np.arange(1500) % 2, "bag": column}), tmp_path / "in.parquet")
    write(tmp_path / "in.tsv", ["label\tbag", *(f"{row % 2}\t{bag}" for row, bag in enumerate(joined))])

    def largest_block(name):
        features = {"dense.columns": [], "sparse.columns": [], "fields": {"bag": {"holds": "bag", "separator": ","}}}
        settings = {"features": features, "model.name": "dnn", "data": {"train": str(tmp_path / name), "block_mb": 0.5}}
        pieces = LocalLoader(Plan.of(load_config(settings)).sources).shards("train", Position())
        return max(piece.block_rows for piece in pieces)

    assert largest_block("in.parquet") == pytest.approx(largest_block("in.tsv"), rel=0.4)
