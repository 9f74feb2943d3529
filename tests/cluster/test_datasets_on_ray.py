"""A user's Ray Dataset as the data of a run, on a Ray that the user has started."""

import runpy
from operator import itemgetter
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import ray

import rayrec
from rayrec.api.inputs import as_inputs
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.sample import sample_table
from rayrec.data.frames.layout import PART_ROWS
from rayrec.errors import UserError
from tests.helpers import ROOT, table, train

pytestmark = pytest.mark.ray


@pytest.fixture
def users_ray(cluster):
    ray.init(address=cluster.address)
    yield
    ray.shutdown()


def test_a_dataset_is_executed_once_and_gives_the_run_of_its_table(users_ray, on_cluster, tmp_path):
    rows = table(1500)
    seen = tmp_path / "seen"

    def counted(batch):
        with open(seen, "a") as file:
            file.write(f"{len(batch)}\n")
        return batch

    def dataset(rows, cuts):
        blocks = [rows[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True)]
        return ray.data.from_arrow(blocks).map_batches(counted, batch_format="pyarrow", batch_size=None)

    run = on_cluster | {"data.valid": "random:20%", "train.max_steps": 6}
    expected = train(run, data__train=rows, run__dir=tmp_path / "table", cluster__resources_per_worker={})
    first = dataset(rows, [1, 700, 701])
    rayrec.train(run | {"data.train": first}, {"train.max_steps": 3})
    assert sum(map(int, seen.read_text().split())) == len(rows)
    assert ray.is_initialized() and not first.context.execution_options.preserve_order

    reordered = dataset(rows.take(np.arange(1500)[::-1]), [900])
    assert train(run, data__train=reordered)["digest"] == expected["digest"]
    with pytest.raises(UserError, match=r"data\.train holds other rows"):
        train(run, data__train=dataset(table(1500, 1), []))

    long = ray.data.range(PART_ROWS + 5, override_num_blocks=7)
    with as_inputs(long) as (name,):
        parts = [pa.ipc.open_file(file).read_all() for file in sorted(Path(name).glob("*.arrow"))]
    assert list(map(len, parts)) == [PART_ROWS, 5]
    assert pa.concat_tables(parts)["id"].to_pylist() == list(range(PART_ROWS + 5))


def test_blocks_of_pandas_and_tensors_are_read(users_ray):
    def with_tensors(batch):
        return batch | {"emb": np.stack([batch["id"]] * 2, axis=1)}

    dataset = ray.data.from_pandas(pd.DataFrame({"id": [1, 2]}))
    with as_inputs([dataset, dataset.map_batches(with_tensors)]) as names:
        heads = [sample_table(find_files(name)[0], DataConfig(), 9).table.to_pydict() for name in names]
    assert heads == [{"id": [1, 2]}, {"id": [1, 2], "emb": [[1, 1], [2, 2]]}]


def test_the_notebook_goes_from_a_dataset_to_an_exported_model(users_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = runpy.run_path(str(ROOT / "examples" / "ray_dataset.py"), run_name="__main__")  # so that tasks get its code
    assert cells["comparison"]["verdict"] == "better"
    rows, scored = (sorted(cells[name].take_all(), key=itemgetter("request_id")) for name in ("latest", "scores"))
    exported = onnxruntime.InferenceSession("serving/model.onnx").run(None, cells["model"].onnx_inputs(rows))[0]
    np.testing.assert_allclose(exported, [row["score"] for row in scored], atol=1e-5)
