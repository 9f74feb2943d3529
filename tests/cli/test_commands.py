"""The commands, run as a user runs them, on a small click model."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import rayrec
from rayrec.cli import job, main
from tests.helpers import NAMES, SMALL, lines, read, scores, table, train, write


@pytest.fixture(scope="module")
def model(logs, tmp_path_factory):
    return train(SMALL, data__train=logs / "train", run__dir=tmp_path_factory.mktemp("model"))["run_dir"]


@pytest.fixture
def cli(capsys):
    def call(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        shown = capsys.readouterr()
        assert stop.value.code == code, shown.err
        return shown.err if code else shown.out

    return call


def test_train_prints_its_result(cli, tmp_path):
    shown = cli("train", "demo", "train.max_steps=3", f"run.dir={tmp_path}", "--local")
    assert "3 steps" in shown
    assert "auc 0." in shown


def test_eval_and_predict_agree_with_scikit_learn(cli, model, logs, tmp_path):
    cli("predict", model, logs / "train", "-o", tmp_path / "out.parquet", "--keep", "label,c1", "--keep", "I1")
    out, rows = pq.read_table(tmp_path / "out.parquet"), table(3000)
    assert out.column_names == ["label", "c1", "I1", "score"]
    assert [out[name].to_pylist() for name in ("label", "c1", "I1")] == [
        rows[name].to_pylist() for name in ("label", "C1", "I1")
    ]
    np.testing.assert_allclose(out["score"], scores(model, rows), atol=1e-6)
    for folder in (model, f"{model}/model", f"{model}/checkpoints/step-000000047"):
        printed = json.loads(cli("eval", folder, logs / "train", "--json"))
        assert printed["metrics"]["auc"] == pytest.approx(roc_auc_score(out["label"], out["score"]), abs=1e-9)


@pytest.mark.parametrize(("header", "ending", "pad"), [(1, "", False), (0, "", False), (0, "\t", False), (0, "", True)])
def test_predict_needs_no_label(cli, model, tmp_path, header, ending, pad):
    header_lines = ["\t".join(NAMES)] if header else []
    rows = [row.partition("\t")[2] + ending for row in header_lines + lines(700, seed=1)]
    cli(
        "predict",
        model,
        write(tmp_path / "new.tsv", rows),
        "-o",
        tmp_path / "out.csv",
        f"--set=data.pad_short_rows={pad}",
    )
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out.csv", skiprows=1), scores(model), atol=1e-6)


def test_kept_text_stays_text_in_a_spreadsheet(cli, model, tmp_path):
    notes = ["=1+1", "@a", "-2+3", "-5", "007", "plain"]
    rows = [f"{row}\t{note}" for row, note in zip(["\t".join(NAMES), *lines(6)], ["=note", *notes], strict=True)]
    cli("predict", model, write(tmp_path / "new.tsv", rows), "-o", tmp_path / "out.csv", "--keep", "=note")
    written = [row[0] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert written == ["'=note", "'=1+1", "'@a", "'-2+3", "-5", "007", "plain"]


def test_a_failed_predict_leaves_the_old_output(cli, model, tmp_path):
    out = write(tmp_path / "out" / "scores.parquet", ["old"])
    data = write(tmp_path / "new.tsv", [*lines(3000), "0\tx\t1\t1\ta\tb\tc\td\te"])
    assert "line 3001, column I1" in cli("predict", model, data, "-o", out, "--set", "data.max_bad_rows=5", code=2)
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "old\n")


def test_encode(cli, model, logs, tmp_path):
    cli("encode", f"{model}/config.yaml", logs / "valid.tsv", "-o", tmp_path / "out.parquet")
    out, expected = pq.read_table(tmp_path / "out.parquet").to_pydict(), read(logs / "valid.tsv")
    assert out == {name: expected[name].tolist() for name in ("label", "dense", "ids")}


@pytest.mark.parametrize("flags", [[], ["--feed-data"]])
def test_time(cli, flags):
    timed = json.loads(cli("time", "criteo-sample", "--steps", "5", "--json", *flags))
    assert sum(timed["ms"].values()) == pytest.approx(timed["ms_per_step"])
    assert min(timed["ms"][phase] for phase in ("data", "forward", "backward", "update")) > 0
    assert timed["rows_per_second"] == pytest.approx(64_000 / timed["ms_per_step"])


def test_mistakes_get_one_line_and_code_2(cli, model, logs, tmp_path):
    data = write(tmp_path / "rows.csv", lines(5))
    for arguments, message in [
        (["train", "dmeo"], "Did you mean demo?"),
        (["train", "demo", "--local", "--address", "127.0.0.1:1"], "cannot be combined"),
        (["eval", tmp_path, data], "holds no model"),
        (["eval", model, data, "--set", "seed=1"], "Only data.*"),
        (["eval", model, data, "--address", "127.0.0.1:1"], "No Ray cluster answers"),
        (["submit", "train", "demo", "--address", "http://127.0.0.1:1"], "No Ray Jobs API"),
        (["predict", model, data, "-o", data], "is one of the inputs"),
        (["predict", model, data, "-o", tmp_path / "out.txt"], ".parquet or .csv"),
        (["predict", model, data, "-o", tmp_path / "out.csv", "--keep", "user"], "no column user"),
    ]:
        shown = cli(*arguments, code=2)
        assert (message in shown, shown.count("\n")) == (True, 1), shown


def test_python_scoring_takes_any_table(model):
    loaded, rows = rayrec.load(model), table(20, seed=1)
    sparse_dicts = [{name: value for name, value in row.items() if value is not None} for row in rows.to_pylist()]
    for form in (rows.to_pandas(), rows.to_pydict(), sparse_dicts, rows.to_batches()[0]):
        assert loaded.predict(form) == loaded.predict(rows)
    assert loaded.predict([]) == loaded.predict(rows[:0]) == pa.table({"score": pa.array([], pa.float32())})
    with pytest.raises(rayrec.UserError, match=r"Row 1 .*column I1"):
        loaded.predict([sparse_dicts[0], sparse_dicts[0] | {"I1": "many"}, *sparse_dicts])


def test_local_training_and_scoring_never_import_ray(model, logs, tmp_path):
    script = f"""
import sys
sys.modules["ray"] = None
import rayrec, rayrec.cli.app
assert "torch" not in sys.modules
rayrec.train("{model}/config.yaml", ["run.dir={tmp_path}"], local=True)
sweep = ["data.valid={logs}/valid.tsv", "tune.trials=1", "tune.space.seed={{grid: [1]}}", "run.dir={tmp_path}/sweep"]
rayrec.tune("{model}/config.yaml", sweep, local=True)
rayrec.load("{tmp_path}").predict([dict(I1=1)], keep="*")
rayrec.cli.main(["eval", "{tmp_path}", "{logs}/valid.tsv"])"""
    assert "auc 0." in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_a_job_names_what_the_cluster_lacks(monkeypatch, capsys):
    monkeypatch.setattr(job, "find_spec", lambda module: None if module in ("numba", "yaml") else module)
    with pytest.raises(SystemExit, match="2"):
        job.run(["train", "demo"])
    assert """--runtime-env '{"pip": ["numba", "pyyaml"]}'""" in capsys.readouterr().err


def test_real_files_as_they_were_published(cli, criteo, tmp_path):
    cli(
        "train",
        "criteo-sample",
        f"data.train={criteo / 'train'}",
        "train.max_steps=50",
        f"run.dir={tmp_path}",
        "--local",
    )

    def predicted(name, *flags):
        cli("predict", tmp_path, criteo / "as-saved" / name, "-o", tmp_path / "out.parquet", *flags)
        return pq.read_table(tmp_path / "out.parquet")["score"].to_numpy()

    np.testing.assert_array_equal(predicted("pandas-index.csv"), predicted("commas-floats.txt"))
    stripped = Path(criteo, "as-saved", "trailing-tabs-stripped.txt")
    assert "data.pad_short_rows=true" in cli("eval", tmp_path, stripped, code=2)
    padded = predicted(stripped.name, "--set", "data.pad_short_rows=true")
    np.testing.assert_allclose(padded, predicted("header-id-crlf.csv")[: len(padded)], atol=1e-6)
    assert min(len(predicted(name)) for name in ("no-label.csv", "day_0.gz")) > 100


def test_ids_alone_keep_their_rows_and_their_label(cli, tmp_path):
    rows = [f"{row % 9 / 2},u{row % 7},{row % 5}" for row in range(40)]
    data, out = write(tmp_path / "a.csv", ["rating,user,item", *rows]), tmp_path / "out.parquet"
    train(
        {"features": {"label": "rating>=3", "fields": {"user": {}, "item": {}}}},
        data__train=data,
        run__dir=tmp_path / "run",
    )
    cli("predict", tmp_path / "run", data, "-o", out, "--keep", "rating")
    assert pq.read_table(out)["rating"].to_pylist()[:3] == [0, 0.5, 1]
    assert "2 rows" in cli("predict", tmp_path / "run", write(tmp_path / "c.csv", ["5user,2", "u2,3"]), "-o", out)
    renamed = write(tmp_path / "b.csv", ["user_id,item_id", "u1,2", "u2,3"])
    assert "looks like a header" in cli("predict", tmp_path / "run", renamed, "-o", out, code=2)
