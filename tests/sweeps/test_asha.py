"""Stopping weak trials early."""

import random
from types import SimpleNamespace

import pytest
from ray.tune.schedulers import ASHAScheduler

from rayrec.config.loading import read_settings
from rayrec.sweeps.asha import Asha
from rayrec.sweeps.config import TuneConfig
from rayrec.sweeps.sweep import Sweep

SPACE = {"seed": {"integer": [1, 99]}}


@pytest.mark.parametrize(("rungs", "reduction"), [(1, 2), (2, 2), (3, 3), (2, 10)])
def test_it_decides_as_tune_does(rungs, reduction):
    draw, units = random.Random(0), reduction**rungs
    fractions = TuneConfig(space=SPACE, rungs=rungs, reduction=reduction).rung_fractions
    ours, tunes = Asha(fractions, reduction), ASHAScheduler("units", "score", "max", units, 1, reduction)
    decisions = set()
    for name in map(str, range(200)):
        trial = SimpleNamespace(trial_id=name)
        tunes.on_trial_add(None, trial)
        for done in sorted([*draw.sample(fractions, draw.randint(1, rungs)), draw.random()]):
            score = round(draw.random(), 1)  # so that there are ties
            expected = tunes.on_trial_result(None, trial, {"units": done * units + 1e-9, "score": score})
            assert ours.passes(name, done, score) == (expected == "CONTINUE")
            decisions.add(expected)
    assert decisions == {"CONTINUE", "STOP"}


def claimed(settings, metric="auc", **tune):
    sweep = Sweep(read_settings(settings | {"eval.metric": metric, "tune": {"space": SPACE, **tune}}))
    sweep.claim()
    sweep.start_clock()
    return sweep


def validated(sweep, trial, score):
    trial.curve, trial.metrics = [(0.25, score)], {sweep.metric: score}
    sweep.stop_if_due(trial)
    return trial


@pytest.mark.parametrize(
    ("metric", "scheduler", "statuses"),
    [
        ("auc", "asha", ["stopped", "running"]),
        ("logloss", "asha", ["running", "stopped"]),
        ("auc", "none", ["running", "running"]),
    ],
)
def test_a_resumed_sweep_stops_trials_by_those_before_it(settings, metric, scheduler, statuses):
    first = claimed(settings, metric, scheduler=scheduler)
    first.update(validated(first, first.next_trial(), 0.7).model_copy(update={"status": "completed"}))
    resumed = claimed(settings, metric, scheduler=scheduler)
    assert [validated(resumed, resumed.next_trial(), score).status for score in (0.6, 0.8)] == statuses


def test_when_time_is_up_only_the_base_config_goes_on(settings):
    sweep = claimed(settings, minutes=1)
    base, other = sweep.next_trial(), sweep.next_trial()
    other.sweep_seconds = 61
    sweep.start_clock()
    assert (validated(sweep, other, 0.9).status, other.reason) == ("stopped", "Out of time.")
    assert (validated(sweep, base, 0.1).status, sweep.next_trial()) == ("running", None)
