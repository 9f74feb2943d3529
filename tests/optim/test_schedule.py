"""Learning-rate schedules against torch.optim.lr_scheduler, and through training."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from rayrec.optim.schedule import ScheduleConfig
from tests.helpers import train, weight_bytes


def rates_of(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = make_scheduler(optimizer)
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("settings", "make_scheduler"),
    [
        ({"decay": "cosine"}, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40)),
        ({"decay": "cosine", "floor": 0.1}, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40, 0.1)),
        ({"power": 3}, lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 40, 3)),
        ({"decay": "exponential"}, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 40))),
        ({"decay": "step", "decay_steps": 7}, lambda optimizer: lr_scheduler.StepLR(optimizer, 7, 0.1)),
    ],
)
def test_a_decay_matches_torch(settings, make_scheduler):
    schedule = ScheduleConfig(**{"decay_steps": 40} | settings)
    np.testing.assert_allclose(
        [schedule.lr_scale(step) for step in range(41)], rates_of(make_scheduler, 41), atol=1e-12
    )


def test_cosine_follows_the_warm_up_and_the_hold_and_stays_at_its_floor():
    schedule = ScheduleConfig(decay="cosine", warmup_steps=10, decay_start=20, decay_steps=100, floor=0.2)
    rates = [schedule.lr_scale(step) for step in (0, 5, 10, 20, 70, 120, 500)]
    assert rates == pytest.approx([0, 0.5, 1, 1, 0.6, 0.2, 0.2])


def test_cosine_by_epochs_and_in_cycles():
    assert ScheduleConfig(decay="cosine", decay_epochs=3).lr_scale(999, epochs_done=1) == pytest.approx(0.75)
    cycling = ScheduleConfig(decay="cosine", decay_steps=30, cycle=True)
    assert [cycling.lr_scale(step) for step in (30, 40, 60)] == pytest.approx([0, 0.25, 0])


def test_adamw_with_cosine_decay_learns_and_resumes_exactly(settings, tmp_path):
    settings |= {"optimizer.name": "adamw", "optimizer.weight_decay": 0.1, "eval.keep": "last"}
    settings["schedule"] = {"decay": "cosine", "decay_steps": 60}
    assert train(settings, train__max_steps=40)["metrics"]["auc"] > 0.6
    for steps in (17, 40):
        train(settings, train__max_steps=steps, run__dir=tmp_path / "broken")
    assert weight_bytes(tmp_path / "broken" / "model") == weight_bytes(tmp_path / "run" / "model")
