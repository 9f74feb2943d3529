import random
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.data.batches import Batcher, Position
from rayrec.data.loader import LocalLoader
from tests.helpers import NAMES, source, write

NUMBERED = ["features.dense.scale=none"]


def numbered(start, stop, label=0):
    return [f"{label}\t{number}\t0\t0\ta\tb\tc\td\te" for number in range(start, stop)]


def batches(opened, size, num_ranks=1, start=Position(), column=lambda rows: rows["dense"][:, 0]):  # noqa: B008
    """For each global batch: each rank's row numbers, and the position after it."""

    def epoch(rank):
        batcher = Batcher("", partial(LocalLoader({"": opened}, rank, num_ranks).shards, ""), start, rank, num_ranks)
        while batcher.position.epoch == start.epoch:
            yield batcher.take(size)

    by_rank = map(epoch, range(num_ranks))
    return [([column(each.rows).astype(int).tolist() for each in step], step[0]) for step in zip(*by_rank, strict=True)]


def joined(found):
    return [sorted(number for share in shares for number in share) for shares, _ in found]


@pytest.fixture(params=["uneven", "gzip", "mixed", "tiny"])
def layout(request, tmp_path):
    if request.param == "uneven":
        for at, (start, stop) in enumerate([(0, 1), (1, 1), (1, 4900), (4900, 5000)]):
            write(tmp_path / f"{at}.tsv", numbered(start, stop))
    elif request.param == "gzip":
        write(tmp_path / "all.gz", numbered(0, 5000))
    elif request.param == "mixed":
        write(tmp_path / "a.gz", numbered(0, 2000))
        write(tmp_path / "b.gz", numbered(2000, 4500))
        columns = {name: [0] * 500 for name in NAMES} | {"I1": range(4500, 5000)}
        pq.write_table(pa.table(columns), tmp_path / "c.parquet", row_group_size=300)
    else:
        write(tmp_path / "two.tsv", numbered(0, 2))
    return tmp_path, 2 if request.param == "tiny" else 5000


@pytest.mark.parametrize("seed", range(3))
def test_batches_do_not_depend_on_the_workers(layout, seed):
    folder, num_rows = layout
    opened, size = source(folder, NUMBERED, seed), random.Random(seed).choice([50, 333, 2500])
    alone = joined(batches(opened, size))
    assert sorted(number for batch in alone for number in batch) == list(range(num_rows))
    assert {len(batch) for batch in alone[:-1]} <= {size}
    for num_ranks in (2, 3, 7):
        found = batches(opened, size, num_ranks)
        assert joined(found) == alone
        assert all(max(map(len, shares)) - min(map(len, shares)) <= 8 for shares, _ in found)
        assert [batch.ends_epoch for _, batch in found] == [False] * (len(found) - 1) + [True]


def test_any_position_resumes_on_any_count(layout):
    opened = source(layout[0], NUMBERED, seed=0)
    whole = batches(opened, 500)
    for done, (_, batch) in enumerate(whole[:-1], 1):
        assert joined(batches(opened, 500, 3, batch.after)) == joined(whole)[done:]
    assert whole[-1][1].after == Position(1)


def test_each_epoch_and_seed_has_its_own_order(tmp_path):
    path = write(tmp_path / "rows", numbered(0, 5000))
    firsts = [
        joined(batches(source(path, NUMBERED, seed), 100, 1, Position(epoch)))[0] for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len(set(map(tuple, firsts))) == 4


def test_file_order_on_request(layout):
    found = batches(source(layout[0], NUMBERED), 77)
    assert [number for shares, _ in found for number in shares[0]] == list(range(layout[1]))


@pytest.mark.parametrize("names", [("all.tsv", "all.tsv"), ("no.gz", "yes.gz")])
def test_files_sorted_by_label_give_mixed_batches(tmp_path, names):
    files = {}
    for name, rows in zip(names, (numbered(0, 15000, 0), numbered(15000, 22000, 1)), strict=True):
        files.setdefault(name, []).extend(rows)
    for name, rows in files.items():
        write(tmp_path / name, rows)
    found = batches(source(tmp_path, seed=0), 500, column=lambda rows: rows["label"])
    rates = np.array([np.mean(shares[0]) for shares, _ in found])
    assert 0.03 < rates[:-1].min() < rates[:-1].max() < 0.7
