"""Loading a checkpoint on another number of ranks than wrote it."""

from functools import partial

import numpy as np
import pytest

from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.resharding import reading_order
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.rows import slice_rows
from rayrec.embeddings import shards
from rayrec.embeddings.shards import KEYS
from rayrec.storage import Location
from rayrec.training.step import TrainStep
from tests.helpers import SMALL, source

TABLES = {
    "hashed": {"embeddings.optimizer.name": "adam", "embeddings.replicate_below": 60},
    "dynamic": {"features.sparse.ids": "dynamic", "embeddings.min_count": 2},
}


def contents(train_step):
    """Every stored value of this rank, by the name of its array and its key."""
    return {
        (name, key): row.tobytes()
        for tables in train_step.network.tables.collections.values()
        for pair in tables.parts()
        for part in pair
        for name in part.keys() - {KEYS}
        for key, row in zip(part[KEYS].tolist(), part[name], strict=True)
    }


def train_and_save(tables, folder, group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PART_BYTES", 2**11)
        train_step = TrainStep.fresh(load_config(SMALL, TABLES[tables]), group)
    opened = source("synthetic:400", TABLES[tables])
    shard = next(iter(read_group(opened.groups(0)[0], 1)))
    train_step.step(shard.rows if group.rank == 0 else slice_rows(shard.rows, 0, 10), 0)
    Snapshot.write(folder, train_step, {"step": 1})
    return contents(train_step)


def load(tables, folder, group):
    train_step = TrainStep(load_config(SMALL, TABLES[tables]), load_config(SMALL, TABLES[tables]).build_task(), group)
    read, read_file = [], Snapshot.read_file
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Snapshot, "read_file", lambda self, name: (read.append(name), read_file(self, name))[1])
        Snapshot.open(folder).load(train_step.network, train_step.dense)
    return contents(train_step), [name for name in read if name.startswith("ids")]


@pytest.mark.parametrize(("tables", "before", "after"), [("hashed", 2, 3), ("dynamic", 3, 2), ("dynamic", 1, 3)])
def test_each_part_is_read_once_and_every_value_reaches_its_owner(ranks, tmp_path, tables, before, after):
    folder = Location.of(tmp_path)
    saved = ranks.run(before, partial(train_and_save, tables, folder))
    expected = {place: value for of_rank in saved for place, value in of_rank.items()}
    assert len({name for name, _ in expected}) >= 2
    loaded, read = zip(*ranks.run(after, partial(load, tables, folder), one_machine=before == 3), strict=True)
    for rank, found in enumerate(loaded):
        assert found == {(name, key): value for (name, key), value in expected.items() if key % 2**64 % after == rank}
    parts = sorted(file.name for file in tmp_path.glob("ids*"))
    assert sorted(name for names in read for name in names) == parts
    assert np.ptp([len(names) for names in read]) < len(parts) / after

    (tmp_path / parts[len(parts) // 2]).unlink()
    with pytest.raises(Damaged, match="is missing"):
        ranks.run(after, partial(load, tables, folder))


def test_the_parts_of_a_round_come_from_different_writers():
    files = {f"{rank}-{number}": {"rank": rank} for rank in range(3) for number in range(2 + (rank == 1))}
    assert reading_order(files) == ["0-0", "1-0", "2-0", "0-1", "1-1", "2-1", "1-2"]
