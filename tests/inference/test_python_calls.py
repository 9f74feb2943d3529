"""The Python calls give what their commands print."""

import onnxruntime
import polars as pl
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import rayrec
from tests.commands import cli, cli_json
from tests.helpers import scores, table, train


def test_evaluate(small_model, logs):
    found = rayrec.evaluate(small_model, logs / "valid.tsv", group="C5", by="label")
    assert found == cli_json("eval", small_model, logs / "valid.tsv", "--group", "C5", "--by", "label")
    assert found["metrics"]["auc"] == pytest.approx(roc_auc_score(table(700, 1)["label"], scores(small_model)), 1e-4)
    assert rayrec.evaluate(rayrec.load(small_model), logs / "valid.tsv", group="C5", by="label") == found
    with pytest.raises(rayrec.UserError, match="run_dir"):
        rayrec.evaluate({"run_dir": small_model}, logs / "valid.tsv")


def test_export(small_model, tmp_path):
    model = rayrec.load(small_model)
    graph, spec = rayrec.export(model, tmp_path / "model.onnx")
    assert spec == str(tmp_path / "model.features.json")
    found = onnxruntime.InferenceSession(graph).run(None, model.onnx_inputs(table(700, 1)))[0]
    assert found.ravel() == pytest.approx(scores(small_model), abs=1e-5)


def test_init_gives_a_config_that_check_and_train_take(tmp_path):
    pq.write_table(table(2000), tmp_path / "rows.parquet")
    config = rayrec.init(tmp_path / "rows.parquet", "label", out=tmp_path / "draft.yaml")
    assert (tmp_path / "draft.yaml").read_text() == cli("init", tmp_path / "rows.parquet", "--label", "label", "-o-")
    assert f"{rayrec.check(config)}\n" == cli("check", tmp_path / "draft.yaml")
    assert train(config, run__dir=tmp_path / "run", train__max_steps=2, run__tensorboard=False)["steps"] == 2


def test_check_raises_where_its_command_fails(settings, tmp_path):
    unvalidated = settings | {"data.valid": None}
    assert any("data.valid is not set" in warning for warning in rayrec.check(unvalidated).warnings)
    with pytest.raises(rayrec.CheckFailed, match="valid is not set"):
        rayrec.check(unvalidated, strict=True)
    (tmp_path / "bad.tsv").write_text("0\t1\t1\t1\ta\tb\tc\td\te\n0\tx\t1\t1\ta\tb\tc\td\te\n")
    with pytest.raises(rayrec.UserError, match="I1") as failure:
        rayrec.check(settings, {"data.train": tmp_path / "bad.tsv"})
    assert "A run would stop" in str(failure.value.report)


def test_frames_serve_as_files_do(small_model, logs, tmp_path):
    frame = table(700, 1).to_pandas()
    from_file = rayrec.evaluate(small_model, logs / "valid.tsv")
    assert rayrec.evaluate(small_model, frame)["metrics"] == pytest.approx(from_file["metrics"])
    assert rayrec.compare(small_model, small_model, pl.from_pandas(frame))["rows"]["compared"] == 700

    config = rayrec.init(table(2000), "label", overrides={"data.valid": frame}, out=tmp_path / "draft.yaml")
    written = yaml.safe_load((tmp_path / "draft.yaml").read_text())
    assert (written["data"]["train"], written["data"]["valid"], written["model"]) == (None, None, config["model"])
    assert config["data"]["valid"] is frame and not rayrec.check(config).errors
    assert train(config, run__dir=tmp_path / "run", train__max_steps=2, run__tensorboard=False)["metrics"]["auc"]
