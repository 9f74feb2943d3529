"""A sweep through outages, and in folders that hold more or less than it left there."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from rayrec import UserError
from rayrec.config.loading import read_settings
from rayrec.errors import Unavailable, WorkersLost
from rayrec.sweeps import attempts, outages
from rayrec.sweeps.sweep import Sweep
from rayrec.training.launch import run_alone
from tests.helpers import lines, weight_bytes, write
from tests.sweeps.test_sweeps import run_one_by_one


@pytest.fixture
def sweep(settings, tmp_path):
    data = write(tmp_path / "logs" / "rows.tsv", lines(400))
    tune = {"search": "grid", "scheduler": "none", "space": {"optimizer.lr": {"grid": [0.03, 0.001]}}}
    return settings | {"data.train": str(data), "tune": tune}


@pytest.fixture
def pauses(monkeypatch):
    """Nothing sleeps. `then` is called in place of each pause."""
    found = SimpleNamespace(taken=[], then=lambda: None)

    def sleep(seconds):
        found.taken.append(seconds)
        found.then()

    for module in (attempts, outages):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep))
    return found


def before_trial(name, action, times=1):
    calls = []

    def execute(job, plan, driver):
        if plan.config.run.dir.endswith(name) and len(calls) < times:
            calls.append(name)
            action()
        return run_alone(job, plan, driver)

    return execute


def raising(error):
    def action():
        raise error

    return action


def records(settings):
    paths = sorted(Path(settings["run.dir"]).glob("trials/*/trial.json"))
    return {path.parent.name: json.loads(path.read_text()) for path in paths}


def scores(settings):
    return {name: (trial["status"], trial["metrics"]) for name, trial in records(settings).items()}


@pytest.mark.parametrize("stand_in", [None, ["half a line"]])
def test_a_short_outage_of_the_input_changes_nothing(sweep, pauses, tmp_path, stand_in):
    data, calm = Path(sweep["data.train"]), sweep | {"run.dir": str(tmp_path / "calm")}
    run_one_by_one(calm)

    def take_away():
        data.rename(tmp_path / "away")
        if stand_in:
            write(data, stand_in)

    pauses.then = lambda: len(pauses.taken) == 3 and (tmp_path / "away").rename(data)
    run_one_by_one(sweep, before_trial("001", take_away))
    assert (scores(sweep), len(pauses.taken)) == (scores(calm), 3)


def test_a_lasting_outage_leaves_the_trials_for_the_next_start(sweep, pauses, tmp_path):
    data = Path(sweep["data.train"])
    with pytest.raises(Unavailable, match="rows.tsv does not exist"):
        run_one_by_one(sweep, before_trial("001", lambda: data.rename(tmp_path / "away")))
    assert (sum(pauses.taken), records(sweep)["001"]["status"]) == (60, "running")
    (tmp_path / "away").rename(data)
    result, ran = run_one_by_one(sweep)
    assert (result["trials"], sorted(ran)) == ({"completed": 3}, ["001", "002"])


def test_other_valid_rows_are_not_trained_on(sweep, pauses):
    def replace_and_fail():
        write(Path(sweep["data.train"]), lines(400, seed=5))
        raise RuntimeError

    with pytest.raises(Unavailable, match="rows.tsv has changed"):
        run_one_by_one(sweep, before_trial("001", replace_and_fail))


@pytest.mark.parametrize(
    ("error", "times", "status"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), 5, "completed"),
        (UserError("a fault that is over when it is looked for"), 1, "completed"),
        (UserError("its own settings"), 99, "failed"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), 99, "failed"),
    ],
)
def test_only_a_trials_own_failure_is_a_verdict(sweep, pauses, error, times, status):
    run_one_by_one(sweep, before_trial("001", raising(error), times))
    assert [trial["status"] for trial in records(sweep).values()] == ["completed", status, "completed"]


@pytest.mark.parametrize("error", [WorkersLost("No workers"), OSError(errno.ENOSPC, "No space")])
def test_lost_workers_and_a_full_disk_stop_the_sweep(sweep, pauses, error):
    with pytest.raises(Unavailable, match="No (workers|space)"):
        run_one_by_one(sweep, before_trial("000", raising(error), 99))
    assert run_one_by_one(sweep, **{"optimizer.lr": 0.02})[0]["trials"] == {"completed": 3}  # nothing had come of it


def test_a_sweep_waits_for_its_folder(sweep, pauses, tmp_path):
    sweep_state, folder = Sweep(read_settings(sweep)), Path(sweep["run.dir"])
    sweep_state.claim()
    folder.rename(tmp_path / "away")
    pauses.then = lambda: (tmp_path / "away").rename(folder)
    assert (sweep_state.next_trial().name, list(records(sweep)), len(pauses.taken)) == ("000", ["000"], 1)


def test_a_searched_input_that_is_missing_is_refused_at_the_start(sweep):
    sweep["tune"]["space"] = {"data.train": {"grid": [sweep["data.train"], sweep["data.train"] + "x"]}}
    with pytest.raises(UserError, match="rows.tsvx does not exist"):
        Sweep(read_settings(sweep))


def test_trials_do_not_train_on_the_test_file(sweep):
    logs = Path(sweep["data.train"]).parent
    sweep |= {"data.train": str(logs), "data.test": str(write(logs / "test.tsv", lines(100, seed=2)))}
    run_one_by_one(sweep)
    results = Path(sweep["run.dir"]).glob("trials/*/result.json")
    assert [json.loads(path.read_text())["rows"]["trained"] for path in results] == [400] * 3


def test_trials_that_failed_in_format_1_run_again(sweep, pauses):
    run_one_by_one(sweep | {"tune.trials": 2}, before_trial("001", raising(UserError("x does not exist.")), 99))
    assert run_one_by_one(sweep)[1] == ["002"]
    identity = Path(sweep["run.dir"], "sweep.json")
    identity.write_text(json.dumps(json.loads(identity.read_text()) | {"format": 1}))
    result, ran = run_one_by_one(sweep)
    assert (result["trials"], ran) == ({"completed": 3}, ["001"])


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("content", ['{"method": "bayes"}', "[1]", "program: train.py", ""])
def test_another_tools_folder_is_left_alone(sweep, content):
    folder = Path(sweep["run.dir"])
    for name, text in {"sweep.json": content, "config.yaml": "theirs", "trials/000/log": "theirs"}.items():
        write(folder / name, [text])
    before = files_of(folder)
    with pytest.raises(UserError, match="sweep.json is damaged or another tool's"):
        run_one_by_one(sweep)
    assert files_of(folder) == before


def test_a_repeat_never_harms_the_model(sweep):
    result, folder = run_one_by_one(sweep)[0], Path(sweep["run.dir"])
    best, weights = folder / "trials" / result["best"]["trial"], weight_bytes(folder / "model")
    (best / "model" / "dense.weights.safetensors").unlink()
    assert (run_one_by_one(sweep)[1], weight_bytes(folder / "model")) == ([], weights)

    shutil.rmtree(folder / "model")
    assert (run_one_by_one(sweep)[1], weight_bytes(folder / "model")) == ([best.name], weights)

    for record in folder.glob("trials/*/trial.json"):
        record.write_text("")
    before = files_of(folder)
    with pytest.raises(UserError, match="holds a model, but no trials"):
        run_one_by_one(sweep, **{"optimizer.lr": 0.5})
    assert files_of(folder) == before
