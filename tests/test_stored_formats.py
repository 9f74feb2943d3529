"""Run folders written by each released format must keep opening, scoring and resuming. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rayrec
from tests.helpers import train

STORED = sorted(Path(__file__).parent.glob("stored/format-*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_scores_as_it_did_and_resumes(stored, tmp_path):
    expected, folder = json.loads((stored / "expected.json").read_text()), shutil.copytree(stored, tmp_path / "run")
    found = rayrec.load(folder).predict(expected["rows"]).to_pydict()
    for column, values in expected["predictions"].items():
        np.testing.assert_allclose(found[column], values, atol=1e-5)
    result = train(folder / "config.yaml", run__dir=folder, train__max_steps=8)
    assert (result["resumed_from"], result["digest"]) == (4, expected["after_8_steps"]["digest"])
    assert result["loss"] == pytest.approx(expected["after_8_steps"]["loss"], rel=1e-4)
