import os
import socket
import threading
from pathlib import Path

import pytest

from rayrec import UserError
from rayrec.config.loading import load_config
from rayrec.storage import Location
from rayrec.sweeps.trial import Trial, attempt_trial
from rayrec.training import tracking
from rayrec.training.launch import execute_locally
from rayrec.training.tracking import tracked
from tests.helpers import free_port, read_jsonl, train
from tests.tasks.session.test_models import SESSIONS


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def runs_of(store, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(store)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_a_resumed_run_goes_on_in_the_same_mlflow_run(settings, store, capsys):
    settings |= {"run.mlflow": store, "run.mlflow_experiment": "resumed", "train.log_every": 5}
    train(settings, train__max_steps=10)
    result = train(settings, train__max_steps=20, data__test=settings["data.valid"])
    client, (run,) = runs_of(store, "resumed")
    logged = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train/loss")]
    lines = read_jsonl(Path(settings["run.dir"], "metrics.jsonl"))
    assert sorted(logged) == [(line["step"], line["loss"]) for line in lines if "loss" in line] != []
    assert run.data.metrics["auc"] == run.data.metrics["test/auc"] == result["metrics"]["auc"]
    assert (run.data.params["model.top_mlp"], run.data.tags["resumed_with.train.max_steps"]) == ("[16]", "20")
    assert (run.info.status, capsys.readouterr().out) == ("FINISHED", "")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_trials_hang_under_their_sweep(store, tmp_path):
    sweep = load_config(SESSIONS, {"run": {"dir": tmp_path, "mlflow": store, "mlflow_experiment": "sweep"}})
    with tracked(sweep.run, sweep.as_dict(), resumed=False) as tracker:
        tracker.wait_until_open()
        folder, trial = Location.of(tmp_path / "trials" / "000"), Trial(name="000", number=0)
        trial.write(folder)
        config = load_config(sweep, {"run.dir": str(folder), "train.max_steps": 2, "model.dim": 8})
        trial = attempt_trial(trial, config, execute_locally, lambda trial: True).trial
    child, parent = runs_of(store, "sweep")[1]
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.metrics["valid/hr_at_20"] == trial.metrics["hr@20"]


def test_an_absent_server_costs_nothing_and_no_password_is_kept(settings, store, monkeypatch, capsys):
    uri = f"http://someone:hunter2@127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI") as refusal:
        train(settings, run__mlflow=uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    settings |= {"run.mlflow": "env", "run.mlflow_experiment": "late", "train.max_steps": 3}
    result, shown = train(settings), capsys.readouterr().err
    assert (result["steps"], "goes on without it" in shown, "hunter2" in f"{shown}{refusal.value}") == (3, True, False)
    assert not any(b"hunter2" in file.read_bytes() for file in Path(settings["run.dir"]).rglob("*.*"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    train(settings)
    assert runs_of(store, "late")[1][0].data.metrics["train/loss"] == result["loss"]


def test_a_server_that_never_answers_holds_up_neither_training_nor_its_end(settings, monkeypatch, capsys):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    monkeypatch.setattr(tracking, "_LONGEST_WAIT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = train(settings, run__mlflow=f"http://127.0.0.1:{silent.getsockname()[1]}", train__max_steps=3)
        (sender,) = [thread for thread in threading.enumerate() if thread.name == "rayrec-mlflow"]
        assert (result["steps"], sender.daemon) == (3, True)
        assert "MLflow lacks some of this run" in capsys.readouterr().err
    sender.join(30)
