"""Scoring Datasets, writing parts and submitting scoring commands, on the shared cluster."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import rayrec
from rayrec.cluster import scoring
from rayrec.cluster.connection import connected
from rayrec.cluster.nodes import live_nodes
from tests.commands import cli, cli_json
from tests.helpers import scores, table, train
from tests.inference.catalogues import matrix, sessions, train_sessions
from tests.test_plugins import own_settings, with_hours

pytestmark = pytest.mark.ray


def test_a_dataset_is_scored_lazily_and_in_order_with_plugin_code(cluster, settings, tmp_path):
    run = train(own_settings(settings, tmp_path), train__max_steps=5)["run_dir"]
    model = rayrec.load(run, mmap=True)
    rows = with_hours(600, 2).append_column("row", pa.array(range(600)))
    expected = model.predict(rows, keep="row")
    was_read = tmp_path / "was read"

    def noting(batch):
        was_read.touch()
        return batch

    with connected(cluster.address):
        blocks = ray.data.from_arrow([rows[:400], rows[400:400], rows[400:401], rows[401:]])
        dataset = blocks.map_batches(noting, batch_format="pyarrow")
        shutil.rmtree(run)  # so no node can see the mapped tables
        scored = model.predict(dataset, keep="row")
        assert not was_read.exists() and not dataset.context.execution_options.preserve_order
        found = pa.concat_tables(scored.iter_batches(batch_format="pyarrow"))
    assert found["row"] == expected["row"]
    np.testing.assert_allclose(found["score"], expected["score"], atol=1e-6)


def test_gpu_actors_write_parts(cluster, settings, logs, tmp_path, monkeypatch):
    """The cluster's GPUs are only declared, so they are passed off as usable. The actors then compute on CPUs."""
    monkeypatch.setattr(scoring, "usable_nodes", lambda *_: live_nodes())
    model = train(settings, train__max_steps=5)["run_dir"]
    assert rayrec.predict(model, logs / "valid.tsv", tmp_path / "scores", address=cluster.address)["rows"] == 700
    found = pq.read_table(tmp_path / "scores")["score"]
    np.testing.assert_allclose(found, scores(model, table(700, seed=1)), atol=1e-6)


def test_a_submitted_eval_prints_its_result(cluster, settings, logs):
    arguments = [train(settings, train__max_steps=5)["run_dir"], logs / "valid.tsv", "--local"]
    found = cli_json("submit", "eval", *arguments, "--address", cluster.jobs_api)
    assert found["metrics"] == pytest.approx(cli_json("eval", *arguments)["metrics"])


def test_vectors_and_lists_of_items_on_a_cluster(cluster, tmp_path):
    run = train_sessions(tmp_path / "run", 200, train__max_steps=1)["run_dir"]
    model = rayrec.load(run, "cpu")
    rows = pa.table({"session": range(9), "items": sessions(200, 9, 1)})
    pq.write_table(rows, tmp_path / "rows.parquet")
    out = tmp_path / "vectors"
    cli("submit", "embed", run, tmp_path / "rows.parquet", "-o", out, "--device=cpu", "--address", cluster.jobs_api)
    np.testing.assert_allclose(matrix(pq.read_table(out)), matrix(model.embed(rows)), atol=1e-5)
    lists = {"allow_items": [1007, 1014, 1021], "exclude_items": [1014]}
    with connected(cluster.address):
        found = model.predict(ray.data.from_arrow(rows), **lists).take_all()
    assert [list(row["items"]) for row in found] == model.predict(rows, **lists)["items"].to_pylist()
