"""The kept model in a real MLflow store: logged, registered, loaded and served."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

import rayrec
from rayrec.config.loading import load_config
from rayrec.serving.mlflow_upload import upload_model
from rayrec.training.tracking import import_mlflow, tracked
from tests.helpers import ROOT, scores, table, train

mlflow = import_mlflow()
ROWS = table(20, seed=5).drop_columns("label")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A SQLite file with its tables made, which a busy machine may not manage in the time that a run waits."""
    file = tmp_path_factory.mktemp("store") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{file}", f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def logging(settings, store, tmp_path, monkeypatch):
    """The settings of a short run that logs to the store, which is also where MLflow's own calls look."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}")
    return settings | {"run.mlflow": "env", "train.max_steps": 3}


def run_id(folder):
    return json.loads(Path(folder, "mlflow.json").read_text())["run_id"]


def logged_models(folder):
    outputs = mlflow.get_run(run_id(folder)).outputs.model_outputs
    return [mlflow.get_logged_model(output.model_id) for output in outputs]


def scoring_server(uri):
    from mlflow.pyfunc import scoring_server

    return TestClient(scoring_server.init(mlflow.pyfunc.load_model(uri)))


def test_the_registry_versions_and_loads_each_kept_model_without_its_run_folder(logging, store, capsys):
    folder, expected = logging["run.dir"], []
    for steps in (3, 6):
        train(logging, train__max_steps=steps)
        expected.append(scores(folder, ROWS))
        mlflow.register_model(f"runs:/{run_id(folder)}/model", "clicks")
    train(logging, train__max_steps=6)
    logged = logged_models(folder)
    assert [str(model.status) for model in logged] == ["READY", "READY"]
    assert logged[0].model_uri in capsys.readouterr().err
    assert Path(logged[0].artifact_location).is_relative_to(store.parent)
    shutil.rmtree(folder)

    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    for version, wanted in enumerate(expected, 1):
        uri = f"models:/clicks/{version}"
        np.testing.assert_array_equal(mlflow.pyfunc.load_model(uri).predict(ROWS.to_pandas())["score"], wanted)
        downloaded = mlflow.artifacts.download_artifacts(uri)
        np.testing.assert_array_equal(scores(downloaded, ROWS), wanted)
        assert Path(downloaded, "model", "profile.json").exists()


def test_the_scoring_server_hands_over_raw_values_in_each_format(logging):
    folder = train(logging)["run_dir"]
    rows = [row | {"C1": "007", "C2": 12, "C3": "1e3"} for row in ROWS.to_pylist()]
    rows[0] |= {"C2": None, "C4": None, "I1": None}
    wanted = rayrec.load(folder).predict(rows)["score"].to_numpy()
    parquet = pd.DataFrame(rows).to_parquet()
    calls = [
        {"json": {"dataframe_records": rows}},
        {"json": {"dataframe_split": {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}}},
        {"json": {"inputs": rows}},
        {"content": parquet, "headers": {"content-type": "application/vnd.apache.parquet"}},
    ]
    server = scoring_server(logged_models(folder)[0].model_uri)
    for call in calls:
        answer = server.post("/invocations", **call)
        assert answer.status_code == 200, answer.text
        np.testing.assert_allclose([row["score"] for row in answer.json()["predictions"]], wanted, atol=1e-6)
    refusal = server.post("/invocations", json={"dataframe_records": [rows[1] | {"I2": "many"}]})
    assert (refusal.status_code, "column I2" in refusal.text) == (400, True)


def test_a_session_model_on_s3_takes_the_options_of_predict(logging, s3):
    stored = ROOT / "tests" / "stored" / "format-3" / "causal" / "model"
    run = load_config(logging, {"run.dir": str(s3 / "to-mlflow")}).run
    for file in stored.iterdir():
        (s3 / "to-mlflow" / "model" / file.name).write(file.read_bytes())
    with tracked(run, {}, resumed=False):
        pass
    upload_model(run)
    model = rayrec.load(stored)
    items = model.embed(items=True).column(0).to_pylist()
    rows = [{"items": items[:2]}, {"items": items[2:5]}]
    server = scoring_server(f"runs:/{(s3 / 'to-mlflow' / 'mlflow.json').read_json()['run_id']}/model")
    answer = server.post("/invocations", json={"dataframe_records": rows, "params": {"top_k": 3, "exclude_seen": True}})
    assert answer.json()["predictions"] == model.predict(rows, 3, True).to_pylist()


def test_own_code_runs_only_where_it_is_named(logging):
    code = str(ROOT / "examples" / "own_code.py")
    folder = train({key: logging[key] for key in logging if key != "model"}, code=code, model__name="gated")["run_dir"]
    wanted = scores(folder, ROWS)
    rayrec.plugins.registry.models.clear()
    uri = logged_models(folder)[0].model_uri
    with pytest.raises(rayrec.UserError, match="name its file"):
        mlflow.pyfunc.load_model(uri)
    model = mlflow.pyfunc.load_model(uri, model_config={"code": [code]})
    np.testing.assert_array_equal(model.predict(ROWS.to_pandas())["score"], wanted)


def test_the_upload_can_be_left_out_and_a_failed_one_is_finished_later(logging, monkeypatch, capsys):
    folder = train(logging, run__mlflow_model=False)["run_dir"]
    assert logged_models(folder) == []

    def refuse(*arguments):
        raise OSError("no room at https://someone:hunter2@store")

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "log_model_artifacts", refuse)
        train(logging)
    shown = capsys.readouterr().err
    assert ("did not take the model: no room" in shown, "hunter2" in shown) == (True, False)
    train(logging)
    assert [str(model.status) for model in logged_models(folder)] == ["READY"]
