"""Nothing that a command writes may replace better work, another tool's files or an input."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from rayrec import UserError
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.stored_format import migrated
from rayrec.config.loading import load_config, validate
from rayrec.credentials import holds_credentials
from rayrec.inference.output import Output
from rayrec.storage import Location
from tests.commands import cli
from tests.helpers import ROOT, SMALL, lines, table, train, weight_bytes, write

FORMAT_1 = ROOT / "tests" / "stored" / "format-1" / "hashed"


@pytest.mark.parametrize("epochs", [3, 4], ids=["repeated", "extended"])
def test_the_model_outlives_its_deleted_checkpoint(settings, epochs):
    folder, settings = Path(settings["run.dir"]), settings | {"data.test": settings["data.valid"]}
    first, weights = train(settings, train__epochs=3), weight_bytes(folder / "model")
    assert first["model_step"] < first["steps"]
    shutil.rmtree(folder / "checkpoints" / f"step-{first['model_step']:09}")
    again = train(settings, train__epochs=epochs)
    assert weight_bytes(folder / "model") == weights
    for key in ("model_step", "metrics", "test_metrics"):
        assert again[key] == first[key]


def test_a_better_model_stays_when_the_run_falls_back_to_an_early_checkpoint(settings):
    folder, settings = Path(settings["run.dir"]), settings | {"checkpoint": {"every": 1, "keep": 99}}
    first, weights = train(settings), weight_bytes(folder / "model")
    for checkpoint in sorted((folder / "checkpoints").iterdir())[1:]:
        shutil.rmtree(checkpoint)
    again = train(settings, train__max_steps=2)
    assert (again["steps"], again["model_step"], again["metrics"]) == (2, 47, first["metrics"])
    assert weight_bytes(folder / "model") == weights


@pytest.mark.parametrize("content", ['{"experiment": 7}', '{"format": 1, "config": {}, "inputs": {}}', "[]", "text"])
def test_another_tools_folder_is_left_alone(settings, content):
    folder = Path(settings["run.dir"])
    theirs = [write(folder / name, [content]) for name in ("run.json", "sweep.json", "config.yaml")]
    with pytest.raises(UserError, match="another tool's"):
        train(settings)
    with pytest.raises(UserError, match="another tool's"):
        RunFolder(Location.of(folder)).check_is_ours("sweep.json", ["config.yaml"])
    assert {file: file.read_text() for file in folder.iterdir()} == dict.fromkeys(theirs, content + "\n")


def test_a_run_folder_within_its_input_is_refused(settings, tmp_path):
    write(tmp_path / "logs" / "a.tsv", lines(100))
    with pytest.raises(UserError, match="lies within the input"):
        train(settings, data__train=tmp_path / "logs", run__dir=tmp_path / "logs" / "run")
    assert train(settings, data__train=tmp_path / "logs" / "*.tsv", run__dir=tmp_path / "logs" / "run")["steps"] == 2


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate(("train/a.txt", "valid-1.txt", "listed.txt", "new/a.txt")):
        write(folder / name, lines(100, seed))
    write(folder / "test.list", ["listed.txt"])
    (folder / "link").symlink_to(folder / "train")
    data = {"train": folder / "train", "valid": folder / "valid-*", "test": folder / "test.list"}
    train(SMALL, run__dir=folder / "run", **{f"data__{role}": name for role, name in data.items()})
    shutil.copytree(folder / "run" / "model", folder / "copied")
    return folder


@pytest.mark.parametrize(
    "out",
    [
        *("train/a.txt", "link/a.txt", "valid-1.txt", "listed.txt", "new/a.txt"),
        *("train/day/s.csv", "link/s.csv", "valid-2.csv", "new/s.csv"),
        *("run/model/s.csv", "run/checkpoints/s.csv", "run/prepared/x/s.csv", "copied/s.csv"),
    ],
)
def test_predict_writes_over_no_input_and_no_model(project, out):
    before = {file: file.read_bytes() for file in project.rglob("*") if file.is_file()}
    assert "Write somewhere else" in cli("predict", project / "run", project / "new", "-o", project / out, code=2)
    assert {file: file.read_bytes() for file in project.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("out", ["scores.csv", "run/scores.csv", "new/_scores.csv"])
def test_predict_may_write_beside_them_and_over_its_own_output(project, out):
    for _ in range(2):
        assert "100 rows" in cli("predict", project / "run", project / "new", "-o", project / out)


@pytest.mark.parametrize("out", ["train/a.txt", "train/s.txt", "new/s.txt", "run/run.json"])
def test_encode_writes_over_no_input_and_no_run(project, out):
    arguments = [project / "run" / "config.yaml", project / "new", "--format", "multislot", "-o", project / out]
    assert "Write somewhere else" in cli("encode", *arguments, code=2)


def test_export_keeps_out_of_the_input_and_clears_a_killed_exports_scratch(project):
    assert "read as a part" in cli("export", project / "run", "-o", project / "train" / "m.onnx", code=2)
    for name in (".m.onnx.0123abcd", ".m.onnx.0123abcd.scratch/table"):
        write(project / "exported" / name, [])
    cli("export", project / "run", "-o", project / "exported" / "m.onnx", "--set", "run.accept_code=c0")
    assert sorted(os.listdir(project / "exported")) == ["m.features.json", "m.onnx"]


def test_no_output_replaces_a_file_of_a_run(project):
    for name in ("run.json", "metrics.jsonl", "model/manifest.json", "model/graph.onnx"):
        with pytest.raises(UserError, match="Write somewhere else"):
            Output(str(project / "run" / name), [], [""])


def test_the_drafts_of_a_killed_process_go_and_those_of_a_live_one_stay(settings, tmp_path):
    output = Output(str(tmp_path / "out" / "scores.csv"), [])
    stale, other = (write(tmp_path / "out" / name, ["half"]) for name in (".scores.csv.0123abcd", ".notes.0123abcd"))
    with output.creating() as live:
        output.write([table(3)])
        live.write(b"the later one")
    assert (stale.exists(), other.exists(), output.location.read()) == (False, True, b"the later one")

    train(settings, train__max_steps=1)
    names = (f".drafts-{'0' * 32}/x", ".result.json.0123abcd", "prepared/k/.parts-0123abcd/x", "prepared/k/.a.0123abcd")
    stale_drafts = [write(Path(settings["run.dir"], name), ["half"]) for name in names]
    train(settings, train__max_steps=1)
    assert [draft for draft in stale_drafts if draft.exists()] == []
    assert [entry.name for entry in Path(settings["run.dir"]).glob(".*")] == [".lock"]


def test_only_the_owner_can_read_the_text_of_a_rejected_row(settings, tmp_path, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    rows = write(tmp_path / "rows.tsv", [*lines(100), "a private line"])
    train(settings, data__train=rows, data__max_bad_rows=1)
    files = [file for file in Path(settings["run.dir"]).rglob("*") if file.is_file()]
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in files if b"a private line" in file.read_bytes()}
    assert modes == {"rejected.jsonl": 0o600, "manifest.json": 0o600}
    assert stat.S_IMODE(Path(settings["run.dir"], "model", "manifest.json").stat().st_mode) == 0o644


@pytest.mark.parametrize(
    "uri",
    [
        "mysql://host/db?user=me&passwd=hunter2",
        "postgresql://host/db?sslpassword=hunter2",
        "mssql+pyodbc:///?odbc_connect=DRIVER={SQL};UID=me;PWD=hunter2",
        "mssql+pyodbc:///?odbc_connect=DRIVER%3DSQL%3BPWD%3Dhunter2",
        "mssql+pyodbc:///?odbc_connect=PWD=hunter2",
        "https://hunter2@host/mlflow",
        "https://host/mlflow?auth=hunter2",
        "postgresql://me:a?hunter2@host/db",
        "postgresql://me:a/hunter2@host/db",
        "abfss://container:hunter2@account.dfs.core.windows.net/a",
    ],
)
def test_credentials_are_never_stored(uri):
    with pytest.raises(UserError, match="credentials") as error:
        load_config("demo", {"run.mlflow": uri})
    assert "hunter2" not in str(error.value)
    stored = json.loads((FORMAT_1 / "run.json").read_text())
    stored["config"]["run"]["mlflow"] = uri
    assert validate(migrated(stored, Location.of(FORMAT_1))["config"]).run.mlflow == "env"


@pytest.mark.parametrize(
    "uri",
    [
        "abfss://container@account.dfs.core.windows.net/logs",
        "gs://anonymous@bucket/logs",
        "postgresql+psycopg2://me@host:5432/db?sslmode=require",
        "s3://bucket/api_key=3/me@example.com/*.csv?region=eu-west-1",
        "http://host:5000/mlflow",
        "sqlite:////home/me@corp/mlflow.db",
    ],
)
def test_names_are_no_credentials(uri):
    assert not holds_credentials(uri)
