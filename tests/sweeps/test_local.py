"""Whole sweeps with `--local`. What only Ray Tune does is in tests/cluster."""

import json
import signal
from pathlib import Path

import pytest

import rayrec
from rayrec.config.loading import to_yaml
from rayrec.sweeps import local, outages
from rayrec.sweeps.reruns import _verdict
from rayrec.sweeps.running import RunningSweep
from rayrec.training import launch
from tests.commands import cli, cli_json
from tests.helpers import lines, weight_bytes, write
from tests.sweeps.test_faults import records
from tests.tasks.session.test_models import SESSIONS

RATES = {"optimizer.lr": {"grid": [1e-9, 1e-4, 1e20]}}


@pytest.fixture
def lopsided(settings):
    """A sweep in which the config's own rate learns, two others next to nothing, and the last one diverges."""
    return settings | {"optimizer": {"name": "sgd", "lr": 0.2}, "tune": {"search": "grid", "space": RATES}}


def outcomes(settings):
    kept = ("status", "values", "metrics", "curve", "steps")
    return {name: {key: trial[key] for key in kept} for name, trial in records(settings).items()}


def test_stopped_challengers_are_rerun_if_too_few_complete(lopsided, tmp_path):
    config = write(tmp_path / "sweep.yaml", [to_yaml(lopsided)])
    result = cli_json("tune", config, "tune.rerun_top=2", "tune.rerun_seeds=2", "--local")
    trials = records(lopsided)
    assert result["trials"] == {"completed": 1, "stopped": 2, "diverged": 1}
    challenger = max(("001", "002"), key=lambda name: trials[name]["metrics"]["auc"])
    assert {name: scores["seeds"] for name, scores in result["reruns"]["trials"].items()} == {"000": 2, challenger: 2}
    assert trials[f"{challenger}-rerun-1"]["steps"] == trials["000"]["steps"]
    assert challenger in result["reruns"]["verdict"]
    assert [path.parent.name for path in Path(lopsided["run.dir"]).glob("trials/*/checkpoints")] == ["000"]
    assert "best        trial 000" in cli("tune", config, "--local")
    assert records(lopsided) == trials


def test_a_winner_that_loses_on_fresh_seeds_is_said_to():
    by_trial = {"000": {1: 0.70, 2: 0.71, 3: 0.72}, "001": {1: 0.80, 2: 0.811, 3: 0.82}}
    assert "000 falls behind 001" in _verdict("000", by_trial, sign=1)
    assert "000 stays ahead of 001" in _verdict("000", by_trial, sign=-1)


@pytest.mark.parametrize(("number", "name"), [(signal.SIGINT, "000"), (signal.SIGTERM, "001")])
def test_an_interrupted_sweep_ends_as_an_unbroken_one(lopsided, tmp_path, monkeypatch, number, name):
    """Trial 000 is saved part of the way. Trial 001 gets the signal just as ASHA stops it."""
    unbroken = lopsided | {"run.dir": str(tmp_path / "unbroken")}
    rayrec.tune(unbroken, local=True)
    take = RunningSweep.take

    def take_and_signal(running, trial):
        take(running, trial)
        if trial.name == name:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(RunningSweep, "take", take_and_signal)
        with pytest.raises(rayrec.Interrupted, match=r"Stopped after . trials?\. To resume"):
            rayrec.tune(lopsided, local=True)
    assert max(records(lopsided)) == name
    rayrec.tune(lopsided, local=True)
    assert outcomes(lopsided) == outcomes(unbroken)
    assert weight_bytes(tmp_path / "run" / "model") == weight_bytes(tmp_path / "unbroken" / "model")
    resumed_from = json.loads((tmp_path / "run" / "trials" / "000" / "result.json").read_text())["resumed_from"]
    assert (resumed_from is not None) == (name == "000")


def test_a_lasting_outage_ends_a_sweep_with_its_cause(settings, tmp_path, monkeypatch, capsys):
    data = write(tmp_path / "rows.tsv", lines(400))
    space = {"search": "grid", "scheduler": "none", "space": {"seed": {"grid": [1, 2]}}}
    settings |= {"data.train": str(data), "tune": space}
    run_trial = local._run_trial

    def run_and_take_the_input_away(*arguments):
        run_trial(*arguments)
        data.unlink(missing_ok=True)

    monkeypatch.setattr(local, "_run_trial", run_and_take_the_input_away)
    monkeypatch.setattr(outages, "PAUSES", [0])
    with pytest.raises(rayrec.RunFailed, match=r"not finished. Trial 001 could not run: .*rows.tsv does not exist"):
        rayrec.tune(settings, local=True)
    assert "Trial 001 waits and tries again" in capsys.readouterr().err
    assert {name: trial["status"] for name, trial in records(settings).items()} == {
        "000": "completed",
        "001": "running",
    }
    assert not Path(settings["run.dir"], "result.json").exists()


def test_a_sweep_that_loses_its_folder_starts_no_more_trials(lopsided, monkeypatch):
    start_next = RunningSweep.start_next

    def start_and_lose(running, **options):
        running.driver.lose_folder()
        return start_next(running, **options)

    monkeypatch.setattr(RunningSweep, "start_next", start_and_lose)
    with pytest.raises(launch.FolderLost):
        rayrec.tune(lopsided, local=True)
    assert {name: trial["status"] for name, trial in records(lopsided).items()} == {"000": "running"}


def test_a_sweep_of_session_models(tmp_path):
    space = {"search": "grid", "scheduler": "none", "space": {"model.dim": {"grid": [4, 8]}}}
    result = rayrec.tune(SESSIONS | {"tune": space, "run.dir": tmp_path}, local=True)
    assert result["trials"].keys() == {"completed"}
    assert result["metrics"]["hr@20"] > result["metrics"]["popular_hr@20"]


def test_local_and_an_address_exclude_each_other():
    assert "cannot be combined" in cli("tune", "criteo-sweep", "--local", "--address", "127.0.0.1:1", code=2)
