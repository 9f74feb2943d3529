"""Spaces, bookkeeping and outputs, with trials run one by one in this process. tests/cluster adds Ray Tune."""

import csv
import re
from pathlib import Path

import pytest

from rayrec import UserError
from rayrec.checkpoints.inherited import with_inherited_settings
from rayrec.config.loading import load_config, read_settings
from rayrec.sweeps.attempts import run_to_verdict
from rayrec.sweeps.outputs import write_outputs
from rayrec.sweeps.search import OptunaSearch, RandomSearch
from rayrec.sweeps.sweep import Sweep, read_space
from rayrec.sweeps.trial import Trial
from rayrec.training.launch import run_alone
from tests.helpers import scores, train


def space(dimensions, **tune):
    return read_space(read_settings("demo", {"tune": {"space": dimensions, **tune}}))


def tried(found, count=None):
    return [found.values(RandomSearch(found).ask(number)) for number in range(1, count or found.num_trials)]


def test_every_kind_stays_in_its_range():
    dimensions = {
        "model.dropout": {"uniform": [0, 1]},
        "optimizer": {"lr": {"log_uniform": ["1e-4", 1]}},
        "train.epochs": {"integer": [1, 3]},
        "embeddings.optimizer.name": {"choice": ["sgd", "adam"]},
        "seed": {"grid": [5, 6, 7]},
        "model.top_mlp": {"shape": {"depth": [1, 3], "width": 64, "taper": 0.5}},
    }
    found = tried(space(dimensions), 301)
    assert all(0 <= each["model.dropout"] < 1 and 1e-4 <= each["optimizer.lr"] <= 1 for each in found)
    assert 120 < sum(each["optimizer.lr"] < 1e-2 for each in found) < 180
    assert {each["train.epochs"] for each in found} == {1, 2, 3}
    assert {each["embeddings.optimizer.name"] for each in found} == {"sgd", "adam"}
    assert [each["seed"] for each in found] == [5, 6, 7] * 100
    assert {tuple(each["model.top_mlp"]) for each in found} == {(64,), (64, 32, 16)}


def test_a_grid_has_each_combination_once():
    found = tried(space({"seed": {"integer": [1, 3]}, "train.batch_size": {"choice": [8, 9]}}, search="grid"))
    assert sorted((each["seed"], each["train.batch_size"]) for each in found) == [
        (s, b) for s in (1, 2, 3) for b in (8, 9)
    ]


@pytest.mark.parametrize(
    ("dimensions", "bottom"),
    [
        ({"embeddings.dim": {"grid": [4]}}, [64, 4]),
        ({"model.bottom_mlp": {"grid": [[9, 5]]}}, [9, 5]),
        ({"model.bottom_mlp": {"shape": {"depth": 2, "width": 9}}}, [9, 9, 16]),
        ({"model.bottom_mlp": {"grid": [[9, 5]]}, "embeddings.dim": {"grid": [4]}}, [9, 4]),
    ],
)
def test_linked_values_stay_valid(dimensions, bottom):
    found = space(dimensions)
    config = found.config(tried(found)[0])
    assert (config.model.bottom_mlp, config.embeddings.dim) == (bottom, bottom[-1])


def test_an_override_replaces_or_removes_a_dimension():
    overrides = ["tune.space.optimizer.lr={uniform: [0.1, 0.2]}", "tune.space.model.top_mlp=null"]
    found = read_space(read_settings("criteo-sweep", overrides)).tune.space
    assert (found["optimizer.lr"].uniform, found["optimizer.lr"].log_uniform, len(found)) == ((0.1, 0.2), None, 3)


@pytest.mark.parametrize(
    ("dimensions", "tune", "message"),
    [
        ({"optimizer.rl": {"uniform": [0, 1]}}, {}, "Did you mean optimizer.lr?"),
        ({"optimizer.lr": {"uniform": [-1, 1]}}, {}, "optimizer.lr: Input should be greater than 0"),
        ({"optimizer.lr": {"log_uniform": [0, 1]}}, {}, "greater than 0"),
        ({"optimizer.lr": {"uniform": [2, 1]}}, {}, "[low, high]"),
        ({"optimizer.lr": {}}, {}, "exactly one of"),
        ({"train.epochs": {"uniform": [1, 3]}}, {}, "valid integer"),
        ({"optimizer.name": {"choice": ["adam", "madam"]}}, {}, "madam"),
        ({"optimizer.lr": {"uniform": [1, 2]}}, {"search": "grid"}, "needs lists"),
        ({"seed": {"integer": [0, 10**9]}}, {"search": "grid"}, "combinations"),
        ({"data.valid": {"choice": ["a", "b"]}}, {}, "judged alike"),
        ({"seed": {"grid": [1]}}, {"trails": 3}, "Did you mean tune.trials?"),
    ],
)
def test_impossible_spaces_are_refused(dimensions, tune, message):
    with pytest.raises(UserError, match=re.escape(message)):
        space(dimensions, **tune)


def test_optuna_learns_also_from_an_earlier_start():
    found = space({"model.dropout": {"uniform": [0, 1]}, "seed": {"choice": [1, 2]}}, search="optuna")
    search = OptunaSearch(found, 40)
    for number in range(1, 41):
        draws = RandomSearch(found).ask(number)
        search.tell(Trial(name="", number=number, draws=draws, status="completed"), -abs(draws["model.dropout"] - 0.8))
    assert sum(abs(search.ask(number)["model.dropout"] - 0.8) for number in range(41, 51)) / 10 < 0.15


def run_one_by_one(settings, execute=run_alone, **overrides):
    sweep = Sweep(with_inherited_settings(read_settings(settings, overrides)))
    sweep.check_folder()
    sweep.claim()
    ran = []
    while trial := sweep.next_trial():
        config = load_config(sweep.config_of(trial), {"run.dir": str(sweep.folder_of(trial))} | sweep.without_test)
        sweep.update(run_to_verdict(trial, config, execute, lambda reported: True, sweep.guard, print))
        ran.append(trial.name)
    return write_outputs(sweep, 0), ran


def test_what_a_sweep_leaves(settings, tmp_path):
    dimensions = {"optimizer.lr": {"grid": [1e20, 0.3, 0.05]}, "features.sparse.rows": {"choice": [40, 400]}}
    settings |= {"optimizer.name": "sgd", "data.test": settings["data.valid"], "run.dir": str(tmp_path / "<script>x")}
    settings["tune"] = {"space": dimensions, "trials": 4, "rerun_top": 2, "rerun_seeds": 2}
    (result, ran), folder = run_one_by_one(settings), Path(settings["run.dir"])
    rows = list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    assert (result["trials"], len(rows), len(ran)) == ({"completed": 3, "diverged": 1}, 8, 8)
    assert next(row["trial"] for row in rows if "not finite" in row["reason"]) == "001"
    assert result["metrics"]["auc"] == max(float(row["auc"]) for row in rows if row["auc"] and not row["rerun_seed"])
    assert result["test_metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert [each["seeds"] for each in result["reruns"]["trials"].values()] == [2, 2]
    assert {path.parent.name for path in folder.glob("trials/*/checkpoints")} == {result["best"]["trial"]}

    assert not re.search(r"^tune:|\bdir: /", (folder / "best.yaml").read_text(), re.MULTILINE)
    again = train(folder / "best.yaml", run__dir=tmp_path / "again")
    assert again["metrics"] == result["metrics"]
    assert (scores(folder) == scores(tmp_path / "again")).all()
    for page, charts in ((folder / "report.html", 4), (tmp_path / "again" / "report.html", 10)):
        text = page.read_text()
        assert (text.count("<svg"), re.findall(r"<script|https?:|nan", text)) == (charts, [])


def test_a_sweep_can_be_extended_but_not_swapped(settings):
    settings["tune"] = {"space": {"optimizer.lr": {"uniform": [0.001, 0.1]}}, "trials": 2, "search": "optuna"}
    assert run_one_by_one(settings)[1] == ["000", "001"]
    assert run_one_by_one(settings, **{"tune.trials": 3})[1] == ["002"]
    for change in ({"tune.space.optimizer.lr": {"uniform": [1, 2]}}, {"train.epochs": 2}):
        with pytest.raises(UserError, match="different run"):
            run_one_by_one(settings, **change)
    with pytest.raises(UserError, match="would be overwritten"):
        train(settings)
    with pytest.raises(UserError, match="Set data.valid"):
        run_one_by_one(settings, **{"data.valid": None})
