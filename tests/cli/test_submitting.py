"""Submitting the scoring commands. A stand-in for the Jobs API runs the job in this process, in its own folder."""

import contextlib
import io
import json
import os
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from ray.job_submission import JobStatus

from rayrec.cli import job
from tests.commands import cli, cli_json
from tests.helpers import NAMES, ROOT, SMALL, lines, train, write

AWKWARD = "a b;$(touch x)'\"\r--json"


class JobsApi:
    def __init__(self, folder):
        self.folder = folder

    def submit_job(self, entrypoint, runtime_env):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(runtime_env["working_dir"], self.folder)
        self.command_file = shlex.split(entrypoint)[-1][1:]
        return "job7"

    async def tail_job_logs(self, _):
        log = io.StringIO()
        log.write("progress without an end of line")
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            try:
                job.run_submitted(self.command_file)
            except SystemExit as end:
                self.code = end.code
        for start in range(0, len(log.getvalue()), 7):
            yield log.getvalue()[start : start + 7]

    def get_job_info(self, _):
        return SimpleNamespace(
            status=JobStatus.FAILED if self.code else JobStatus.SUCCEEDED, driver_exit_code=self.code
        )

    def get_address(self):
        return "http://127.0.0.1:8265"

    @property
    def arguments(self):
        return json.loads((self.folder / self.command_file).read_text())["arguments"]


@pytest.fixture
def api(tmp_path, monkeypatch):
    api = JobsApi(tmp_path / "working_dir_files" / "job")
    monkeypatch.setattr("rayrec.cluster.submit._connect", lambda address: api)
    monkeypatch.setenv("HOME", str(tmp_path / "head"))
    monkeypatch.chdir(tmp_path)
    return api


@pytest.fixture(scope="module")
def models(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, steps in (("good", 45), ("poor", 1)):
        train(SMALL, data__train=logs / "train", run__dir=folder / name, train__max_steps=steps)
    return folder


def test_eval_prints_just_the_result_and_arguments_stay_text(api, models):
    write(
        Path("-rows $HOME.jsonl"),
        [
            json.dumps(dict(zip(NAMES, row.split("\t"), strict=True)) | {AWKWARD: at % 40})
            for at, row in enumerate(lines(200))
        ],
    )
    Path("settings.yaml").write_text("data: {max_bad_rows: 3}")
    arguments = [os.path.relpath(models / "good"), "./-rows $HOME.jsonl", "--by", AWKWARD, "--config", "settings.yaml"]
    assert cli_json("submit", "eval", *arguments) == cli_json("eval", *arguments)
    assert cli("submit", "--address", "auto", "eval", *arguments) == cli("eval", *arguments)
    assert "--set=data.max_bad_rows=3" in api.arguments


def test_the_exit_code_is_the_jobs(api, models, logs):
    arguments = [models / "good", models / "poor", logs / "train", "--gate"]
    assert cli_json("submit", "compare", *arguments, code=1)["verdict"] == "worse"
    assert cli_json("submit", "compare", models / "poor", models / "good", *arguments[2:])["verdict"] == "better"
    assert "no column nothing" in cli("submit", "compare", *arguments, "--group", "nothing", code=2)


def test_a_submitted_runs_model_and_a_relative_output_are_in_the_heads_home(api, models, logs, tmp_path):
    shutil.copytree(models / "good", tmp_path / "head" / "rayrec" / "runs" / "first")
    out = tmp_path / "head" / "rayrec" / "scores"
    shown = cli("submit", "predict", "runs/first", logs / "valid.tsv", "-o", "scores/", "--keep", "*")
    assert shown == f"700 rows in {out}\n"
    assert pq.read_table(out).column_names == [*NAMES, "score"]


def test_code_is_shipped_and_inputs_in_settings_are_made_absolute(api, tmp_path):
    shutil.copy(ROOT / "examples" / "own_code.py", write(tmp_path / "src" / "pkg" / "__init__.py", []).parents[1])
    code = ["--code", "src/own_code.py", "--code", "src/pkg", "--code", "installed.module"]
    sets = ["--set", "data.test=logs", "--set", "data.valid=last:1d", "--set", "data.separator=;"]
    assert cli("submit", "eval", "s3://runs/a", "rows", *code, *sets, "--no-wait") == "job7\n"
    assert [word for word in api.arguments if word.startswith("--set")] == [
        f'--set=data.test="{tmp_path}/logs"',
        '--set=data.valid="last:1d"',
        "--set=data.separator=;",
    ]
    assert [word[7:] for word in api.arguments if word.startswith("--code=")] == [
        "own_code.py",
        "pkg",
        "installed.module",
    ]
    assert api.arguments[-2:] == ["s3://runs/a", str(tmp_path / "rows")]
    assert (api.folder / "own_code.py").exists() and (api.folder / "pkg" / "__init__.py").exists()


def test_a_fresh_side_table_is_named_in_full(api, tmp_path):
    cli("submit", "eval", "model", "rows", "--set", "data.joins.item={path: items.csv, side_key: id}", "--no-wait")
    assert f'--set=data.joins.item.path="{tmp_path}/items.csv"' in api.arguments
    assert '--set=data.joins.item.side_key="id"' in api.arguments


def test_training_is_shipped_as_one_config(api, tmp_path):
    cli("submit", "train", "demo", "data.train=logs", "--no-wait")
    assert api.arguments == ["train", "--", "./demo.yaml"]
    assert str(tmp_path / "logs") in (api.folder / "demo.yaml").read_text()


def test_mistakes_are_refused_before_anything_is_sent(api):
    for arguments, message in [
        (["predict", "model", "rows"], "Missing option"),
        (["eval", "model", "rows", "--gruop", "a"], "No such option"),
        (["eval", "model", "rows", "--code", "absent.py"], "does not exist"),
        (["predict", "model", "rows", "-o", "s3://key:secret@bucket/scores/"], "credentials"),
        (["compare", "a", "b", "rows", "--gate", "--no-wait"], "--gate answers by the exit code"),
        (["eval", "model", "rows", "--runtime-env", '{"env_vars": ["A=1"]}'], "env_vars should be a mapping"),
        (["eval", "model", "rows", "--runtime-env", '{"py_modules": "mine"}'], "py_modules should be a list"),
    ]:
        assert message in cli("submit", *arguments, code=2)
    assert not api.folder.exists()
