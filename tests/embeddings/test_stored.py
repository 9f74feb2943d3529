import io
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rayrec
from rayrec.checkpoints.run_folder import find_model
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings import shards
from rayrec.embeddings.spec import TableSpec, collections_of
from rayrec.embeddings.stored import StoredCollection, StoredPart
from rayrec.inference.output import Output
from rayrec.optim.config import TableOptimizerConfig
from rayrec.runtime.network import build_network
from tests.commands import cli
from tests.helpers import scores, table, train


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("num_ranks", [1, 3])
def test_lookups_equal_a_dictionary(dynamic, num_ranks):
    random = np.random.default_rng(num_ranks)
    keys = np.unique(random.integers(-(2**63), 2**63, 500)) if dynamic else np.arange(500)
    weights, parts = random.normal(size=(500, 19)).astype(np.float32), []
    for rank in range(num_ranks):
        own = np.flatnonzero(keys.view(np.uint64) % np.uint64(num_ranks) == rank)
        parts += [StoredPart(rank, keys[rows], weights[rows]) for rows in np.split(own, range(30, len(own), 30))]
    (collection,) = collections_of([TableSpec("ids", None if dynamic else 500, 19, TableOptimizerConfig())])
    tables = StoredCollection(collection, parts[::-1], num_ranks, ProcessGroup())
    asked = np.concatenate([keys, keys + 1, keys - 1, [-(2**63), 2**63 - 1]])
    rows = dict(zip(keys.tolist(), weights, strict=True))
    np.testing.assert_array_equal(tables.read(asked), [rows.get(key, np.zeros(19)) for key in asked.tolist()])


@pytest.mark.parametrize("ids", ["hashed", "dynamic"])
def test_mapped_tables_score_as_the_training_ones_and_damage_is_noticed(settings, monkeypatch, ids):
    monkeypatch.setattr(shards, "PART_BYTES", 2**12)
    run, rows = train(settings, features__sparse__ids=ids, train__max_steps=10)["run_dir"], table(300, seed=1)
    open_files, model = psutil.Process().num_fds(), rayrec.load(run, mmap=True)
    assert psutil.Process().num_fds() == open_files
    assert any(run in each.path for each in psutil.Process().memory_maps())

    network = build_network(model.config, model.task, ProcessGroup())
    find_model(run).load(network)
    with torch.no_grad():
        expected = model.task.predict(network, model.encoder.encode(rows)[0], None)["score"]
    np.testing.assert_array_equal(model.predict(rows)["score"], expected)
    assert rayrec.load(run, mmap=False).predict(rows) == model.predict(rows)

    part = sorted(Path(run, "model").glob("ids-*"))[3]
    content = part.read_bytes()
    for damaged in (content[:-1] + bytes([content[-1] ^ 1]), content[:100], b"", None):
        part.unlink()
        if damaged is not None:
            part.write_bytes(damaged)
        with pytest.raises(rayrec.UserError, match=f"{part.name} is (damaged|missing)"):
            rayrec.load(run, mmap=True)
    np.testing.assert_array_equal(model.predict(rows)["score"], expected)


def test_what_is_no_table_is_refused(settings):
    model, row = rayrec.load(train(settings, train__max_steps=1)["run_dir"]), table(1).to_pylist()[0]
    for wrong in (row, "rows.csv", io.BytesIO(), [1], {name: [1] * len(name) for name in row} | {"C1": [1]}):
        with pytest.raises(rayrec.UserError):
            model.predict(wrong)


def test_text_is_written_one_row_a_line(tmp_path):
    Output(str(tmp_path / "out.txt"), [], [".txt"]).write([pa.table({"text": ["grün", "", "a\nb\u2028c"]})])
    assert (tmp_path / "out.txt").read_bytes() == "grün\n\na b c\n".encode()


def test_threads_keep_the_order_of_the_rows(settings, logs, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    run = train(settings, train__max_steps=5)["run_dir"]
    cli("predict", run, logs / "train", "-o", tmp_path / "out.parquet")
    np.testing.assert_allclose(pq.read_table(tmp_path / "out.parquet")["score"], scores(run, table(3000)), atol=1e-6)
