"""Tables on the host with a tiny cache give the very same bits as tables on the device."""

import copy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.lookup import Ids
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.spec import TableSpec
from rayrec.optim.config import TableOptimizerConfig
from tests.gpu import simulated

ADAM = TableOptimizerConfig(name="adam", lr=0.1, weight_decay=0.1)
ROWWISE = TableOptimizerConfig(name="rowwise_adagrad", lr=0.1)
SPECS = [
    TableSpec("users", 300, 3, ADAM, collection="context"),
    TableSpec("hours", 5, 3, ADAM, collection="context"),
    TableSpec("items", 200, 4, ROWWISE, has_leader=True, stand_in=0),
    TableSpec("queries", None, 2, ADAM, has_leader=True),
]


def make_tables(group, specs=SPECS, **settings):
    tables = ShardedTables(specs, EmbeddingsConfig(**settings), group, seed=1, trainable=True)
    tables.initialize()
    return tables


def features(generator):
    def draw(limit):
        return generator.zipf(1.2, 6) % limit

    return {
        "context": Ids(("users", "hours"), np.stack([draw(300), draw(5)], axis=1)),
        "item": Ids("items", draw(200), leading=(0,)),
        "history": Ids("items", draw(200)),
        "query": Ids("queries", draw(90), leading=(0,)),
        "earlier": Ids("queries", draw(90)),
    }


def train_step(tables, lookups, scale, step):
    vectors = [vectors for lookup in lookups for vectors in tables.lookup(lookup).values()]
    loss = sum((part + 1).sin().sum() for part in vectors)
    tables.update(torch.autograd.grad(loss, tables.looked_up()), scale, 1.0, step)
    return vectors


def saved(tables):
    return {name: list(rows.parts()) for name, rows in tables.collections.items()}


def history(group, **settings):
    """All that a run reads and saves. It evaluates, looks up twice in a step, and goes back to a checkpoint."""
    tables = make_tables(group, min_count=2, max_rows=50, replicate_below=10, **settings)
    generator = np.random.default_rng(group.rank)
    scale = torch.ones((), device=group.device)
    seen = []
    for step in range(18):
        lookups = [features(generator) for _ in range(2 if step == 15 else 1)]
        seen += train_step(tables, lookups, scale, step)
        if step % 6 == 5:
            with torch.no_grad():
                seen += tables.lookup(features(generator)).values()
        if step == 8:
            checkpoint = saved(tables)
        if step == 10:
            tables.clear()
            for name, parts in checkpoint.items():
                tables.collections[name].load(arrays for part in parts for arrays in part if arrays)
        if step == 13 and group.size == 1 and group.device.type == "cpu":
            tables = copy.deepcopy(tables)
    if "cache_rows" in settings:
        shard = tables.collections["context"].shard
        assert shard.home.device.type == "cpu" and shard.store.device == group.device
        assert len(shard.store) < len(shard.home) / 2
    return [vectors.detach().cpu().numpy() for vectors in seen], checkpoint, saved(tables)


def compare_placements(group, sizes):
    expected = history(group)
    for size in sizes:
        np.testing.assert_equal(history(group, placement="host", cache_rows=size), expected)


def test_on_a_cpu():
    compare_placements(ProcessGroup(), [1, 8, 24, 40])


def test_the_cache_grows_with_a_dynamic_table():
    results = []
    for settings in ({}, {"placement": "host", "cache_rows": 1500}):
        tables = make_tables(ProcessGroup(), [TableSpec("queries", None, 2, ADAM)], **settings)
        generator = np.random.default_rng(0)
        for step in range(30):
            train_step(tables, [{"query": Ids("queries", generator.integers(0, 5000, 200))}], torch.ones(()), step)
        results.append(saved(tables))
    np.testing.assert_equal(*results)
    shard = tables.collections["queries"].shard
    assert len(shard.store) == 1500 < shard.num_rows


def test_on_two_ranks(ranks):
    ranks.run(2, partial(compare_placements, sizes=[1, 16]))


def test_on_disk(tmp_path):
    cached = history(ProcessGroup(), placement="disk", disk_dir=str(tmp_path), cache_rows=16)
    np.testing.assert_equal(cached, history(ProcessGroup()))


def _compare_with_late_copies(group):
    """Copies arrive only when the host waits for them, so rows are used again while they are written back."""
    with patch.object(simulated.Event, "query", lambda event: False):
        compare_placements(group, [24])


def test_on_the_simulated_gpu(simulated_gpu):
    simulated_gpu.run(1, _compare_with_late_copies)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu():
    torch.use_deterministic_algorithms(True)  # the torch form of the sums otherwise adds in any order
    try:
        compare_placements(ProcessGroup(device="cuda:0"), [1, 24])
    finally:
        torch.use_deterministic_algorithms(False)


def _count_waits(settings, rows):
    """The waits of 30 steps, on a device that runs two steps behind the host."""
    group = ProcessGroup(device="cuda:0")
    tables = make_tables(group, [TableSpec("items", rows, 4, ROWWISE, has_leader=True)], **settings)
    generator = np.random.default_rng(0)
    scale = torch.ones((), device="cuda")
    simulated.reset()
    with patch.multiple(
        simulated.Event,
        record=lambda event, stream=None: setattr(event, "step", step),
        query=lambda event: event.step + 2 <= step,
    ):
        for step in range(30):
            ids = generator.integers(0, 300, 10).repeat(2)
            train_step(tables, [{"item": Ids("items", ids, leading=(0,))}], scale, step)
    was_written_back = any(arrays.any() for name, arrays in _home(tables).arrays.items() if name == "squares")
    waits = simulated.waits + simulated.event_waits
    return {where: count for where, count in waits.items() if "outside rayrec" not in where}, was_written_back


def _home(tables):
    (rows,) = tables.collections.values()
    return rows.shard.home


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"min_count": 2}, None),
        ({"placement": "host", "cache_rows": 100}, 300),
        ({"placement": "host", "cache_rows": 100, "min_count": 2}, None),
    ],
)
def test_the_host_does_not_wait(simulated_gpu, settings, rows):
    assert simulated_gpu.call(_count_waits, settings, rows) == ({}, True)


def _default_sizes():
    group = ProcessGroup(device="cuda:0")
    with patch.object(torch.cuda, "mem_get_info", lambda device: (8 * 100 * 20, 2**30)):
        return [
            (len(rows.shard.store), rows.shard.store.device.type)
            for size, settings in [(1000, {}), (30, {}), (1000, {"cache_rows": 0})]
            for rows in make_tables(
                group, [TableSpec("items", size, 4, ROWWISE)], placement="host", **settings
            ).collections.values()
        ]


def test_the_default_size_follows_the_free_memory(simulated_gpu):
    assert simulated_gpu.call(_default_sizes) == [(100, "cuda"), (30, "cuda"), (1000, "cpu")]
