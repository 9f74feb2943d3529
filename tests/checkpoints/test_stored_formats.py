"""Run folders written by each released format must keep opening, scoring and resuming. Never regenerate them.

Each folder's `expected.json` has what the version that wrote it gave: the `predictions` for some `rows`, those for the
text of some `files`, and, where the input was synthetic, the run's state `after_8_steps`.
"""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import rayrec
from tests.commands import cli
from tests.helpers import ROOT, train

STORED = sorted(ROOT.glob("tests/stored/format-*/*"))


def expected_of(stored):
    return json.loads((stored / "expected.json").read_text())


def each_of(folders):
    return pytest.mark.parametrize("stored", folders, ids=lambda path: f"{path.parent.name}-{path.name}")


def assert_same_predictions(found, expected):
    assert found.keys() == expected.keys()
    for column, values in expected.items():
        if column.startswith("score"):
            np.testing.assert_allclose(found[column], values, atol=1e-5)
        else:
            assert found[column] == values


@each_of(STORED)
def test_a_stored_model_scores_as_it_did(stored, tmp_path):
    expected = expected_of(stored)
    assert_same_predictions(rayrec.load(stored).predict(expected["rows"]).to_pydict(), expected["predictions"])
    for name, file in expected.get("files", {}).items():
        (tmp_path / name).write_text(file["text"])
        cli("predict", stored, tmp_path / name, "-o", tmp_path / "scores.parquet")
        assert_same_predictions(pq.read_table(tmp_path / "scores.parquet").to_pydict(), file["predictions"])


@each_of([stored for stored in STORED if "after_8_steps" in expected_of(stored)])
def test_a_stored_run_resumes(stored, tmp_path):
    expected, folder = expected_of(stored)["after_8_steps"], shutil.copytree(stored, tmp_path / "run")
    result = train(folder / "config.yaml", run__dir=folder, train__max_steps=8)
    assert (result["resumed_from"], result["digest"]) == (4, expected["digest"])
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-4)


@each_of([stored for stored in STORED if stored.name in ("causal", "srgnn") and stored.parent.name == "format-2"])
def test_a_session_run_of_format_2_resumes_with_settings_that_leave_out_the_changed_defaults(stored, tmp_path):
    expected, folder = expected_of(stored)["after_8_steps"], shutil.copytree(stored, tmp_path / "run")
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    if settings["model"]["negatives"] == 0:
        del settings["model"]["negatives"]
    result = train(settings, run__dir=folder, train__max_steps=8)
    assert (result["resumed_from"], result["loss"]) == (4, pytest.approx(expected["loss"], rel=1e-4))
    assert rayrec.load(folder).config.model.item_storage == "dense"


def test_a_warm_start_from_format_1_keeps_its_spelling_of_ids(tmp_path):
    stored = ROOT / "tests" / "stored" / "format-1" / "spellings"
    manifest = json.loads((stored / "model" / "manifest.json").read_text())["config"]
    (tmp_path / "day.csv").write_text(expected_of(stored)["files"]["spark.csv"]["text"])
    settings = {name: manifest[name] for name in ("features", "model", "embeddings")} | {"run.tensorboard": False}
    settings |= {"data": {"train": tmp_path / "day.csv"}, "optimizer.lr": 1e-9, "embeddings.optimizer.lr": 1e-9}
    train(settings, train__init_from=stored, run__dir=tmp_path / "next")
    found = rayrec.load(tmp_path / "next").predict(expected_of(stored)["rows"]).to_pydict()
    assert_same_predictions(found, expected_of(stored)["predictions"])
