import re
from pathlib import Path

import pyarrow as pa
import pytest

from rayrec import plugins
from rayrec.config.loading import load_config
from rayrec.errors import UserError
from rayrec.inference.frames import wanted_columns
from tests.helpers import run, scores, table, train

ROOT = Path(__file__).parents[1]
OWN_CODE = ROOT / "examples" / "own_code.py"


def with_hours(count, seed):
    """The label shows in the hour of the day, and in nothing about the date."""
    rows = table(count, seed)
    hours = [2610_0000 + 100 * at + 7 * label for at, label in enumerate(rows["label"].to_pylist())]
    return rows.append_column("hour", [hours])


def own_settings(settings, folder):
    for name, rows in {"train": with_hours(2000, 0), "valid": with_hours(300, 1)}.items():
        with pa.ipc.new_file(folder / f"{name}.arrow", rows.schema) as file:
            file.write_table(rows, 500)
    return {key: value for key, value in settings.items() if key != "model"} | {
        "code": str(OWN_CODE),
        "model": {"name": "gated", "hidden": 16},
        "data": {"format": "arrow", "train": str(folder / "train.arrow"), "valid": str(folder / "valid.arrow")},
        "features": {"transforms": "hour_of_day", "fields.hour_of_day.ids": "vocabulary"},
    }


def test_a_model_a_reader_and_a_transform(settings, tmp_path):
    assert train(own_settings(settings, tmp_path))["metrics"]["auc"] > 0.99
    rows = with_hours(50, 2)
    found = scores(settings["run.dir"], rows.drop_columns("label"))
    assert found[rows["label"].to_numpy() == 1].min() > found[rows["label"].to_numpy() == 0].max()


def test_a_stored_model_runs_only_the_code_that_is_named(settings, logs, tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "mine.py"
    code.write_text(OWN_CODE.read_text() + f"\nopen({str(marker)!r}, 'w').close()\n")
    train({key: value for key, value in settings.items() if key != "model"}, code=code, model__name="gated")
    marker.unlink()
    refused = run("eval", settings["run.dir"], logs / "valid.tsv")
    assert (refused.returncode, "--code" in refused.stderr, marker.exists()) == (2, True, False)
    assert "auc" in run("eval", settings["run.dir"], logs / "valid.tsv", "--code", code).stdout


def test_code_is_found_beside_its_config_or_as_a_module(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "parts.py").write_text(OWN_CODE.read_text())
    (tmp_path / "project" / "config.yaml").write_text("code: parts.py\nmodel: {name: gated}")
    monkeypatch.chdir(tmp_path)
    assert load_config("project/config.yaml").code == [str(tmp_path / "project" / "parts.py")]
    plugins.registry.models.clear()
    assert load_config({"code": "project.parts", "model.name": "gated"}).model.hidden == 64
    for missing in ("nowhere.py", "no_such_module"):
        with pytest.raises(UserError, match=missing):
            load_config({"code": missing})


def test_the_docs_show_the_tested_code():
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "plugins.md").read_text(), re.DOTALL):
        assert [line for line in block.splitlines() if line not in OWN_CODE.read_text()] == []


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Mine(DCNConfig): pass", "Mine needs a name of its own"),
        ("class Mine(DCNConfig): name: str = 'dcn_v2'", "like one of rayrec's"),
        ("class Mine(DCNConfig): import sibling", "at line 4: ModuleNotFoundError"),
    ],
)
def test_faulty_code_is_refused(tmp_path, code, message):
    head = "from rayrec import plugins\nfrom rayrec.models.click.dcn import DCNConfig\n@plugins.model\n"
    (tmp_path / "mine.py").write_text(head + code)
    with pytest.raises(UserError, match=message):
        load_config({"code": str(tmp_path / "mine.py")})


def test_the_documented_transform_counts_a_list_of_structs():
    features = {"transforms": "cart_size", "dense": {"columns": "cart_size", "scale": "none"}, "sparse.columns": "user"}
    encoder = load_config({"code": str(OWN_CODE), "features": features}).build_task().inputs.encoder("predict")
    rows = [{"user": 1, "cart": [{"sku": "a"}, {"sku": "b"}]}, {"user": 2, "cart": []}]
    encoded, problems = encoder.encode(wanted_columns(rows, encoder.columns))
    assert (encoded["dense"].tolist(), problems) == ([[2], [0]], [])
