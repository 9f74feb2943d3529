"""With the settings that format 1 is migrated to, a run reads the batches that rayrec 0.2.0 read."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from rayrec.training import preparation as preparing
from tests.helpers import SMALL, lines, table, train, write

FORMAT_1 = {"data.order": "streamed", "data.overlap": "allow", "features.spelling": "verbatim"}
DIGESTS = {
    "gzip": "7153d5b96ad5da96",
    "row group": "bb84b00f945bfb4e",
    "vocabulary": "f1dc4c758a189531",
    "events": "5efcc68df2a44285",
}
"""Of whole runs by 0.2.0. Never regenerate them."""


def settings_of(case, folder):
    """Writes the input of a run of more than ten steps."""
    if case == "gzip":
        for number in range(6):  # stored, so that their sizes do not depend on the version of zlib
            content = "\n".join(sorted(lines(400, number))).encode()
            (folder / f"in-{number}.gz").write_bytes(gzip.compress(content, compresslevel=0))
        return SMALL | {"data.train": [str(folder / "in-*"), str(folder / "in-0.gz")], "data.valid": "random:10%"}
    if case == "row group":
        bags = pa.array([list(range(1 + row % 5, 80)) for row in range(1500)])
        pq.write_table(table(1500).append_column("bag", bags).sort_by("label"), folder / "in.parquet")
        fields = {"bag": {"holds": "bag"}}
        return SMALL | {"data.train": str(folder / "in.parquet"), "data.valid": "random:10%", "features.fields": fields}
    if case == "vocabulary":
        path, fields = str(write(folder / "in.tsv", lines(2000))), {"known": {"columns": "C1", "ids": "vocabulary"}}
        return SMALL | {"data.train": path, "data.valid": path, "features.fields": fields}
    clicks = [f"{at // 4},{1 + at * at % 37},{1_700_000_000 + 60 * at}" for at in range(3000)]
    path = write(folder / "in.csv", ["session_id,item_id,timestamp", *clicks])
    data = {"train": str(path), "valid": "last:10%", "block_mb": 0.02}
    return {"task": "session", "data": data, "model.dim": 8, "train.batch_size": 32, "run.tensorboard": False}


@pytest.mark.parametrize("case", DIGESTS)
def test_the_batches_are_those_of_0_2_0(case, tmp_path):
    assert train(settings_of(case, tmp_path) | FORMAT_1, run__dir=tmp_path / "run")["digest"] == DIGESTS[case]


@pytest.mark.parametrize("case", ["vocabulary", "events"])
def test_a_resumed_run_finds_its_prepared_files_under_an_earlier_key(case, tmp_path, monkeypatch):
    settings, root = settings_of(case, tmp_path) | FORMAT_1, tmp_path / "run" / "prepared"
    train(settings, run__dir=tmp_path / "run", train__max_steps=5)
    (root / json.loads((root / "used.json").read_text())["folder"]).rename(root / ("0" * 32))
    (root / "used.json").unlink()
    monkeypatch.delattr(preparing, "_prepared_afresh")
    assert train(settings, run__dir=tmp_path / "run")["digest"] == DIGESTS[case]


def test_a_resumed_run_keeps_the_vocabulary_of_its_checkpoint(tmp_path):
    settings = settings_of("vocabulary", tmp_path) | FORMAT_1
    train(settings, run__dir=tmp_path / "run", train__max_steps=5)
    (file,) = tmp_path.glob("run/prepared/*/learned.safetensors")
    reordered = {name: array[::-1].copy() for name, array in safetensors.numpy.load_file(file).items()}
    safetensors.numpy.save_file(reordered, file)
    assert train(settings, run__dir=tmp_path / "run")["digest"] == DIGESTS["vocabulary"]


def test_a_resumed_session_run_takes_a_new_test_log(tmp_path):
    settings = settings_of("events", tmp_path) | FORMAT_1
    train(settings, run__dir=tmp_path / "run", train__max_steps=5)
    result = train(settings, run__dir=tmp_path / "run", data__test=settings["data"]["train"])
    assert result["digest"] == DIGESTS["events"]
    assert result["test_metrics"]["hr@20"] > 0
