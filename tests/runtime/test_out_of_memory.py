"""A failed allocation ends in a short message that names the settings to change."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import rayrec
from rayrec.distributed.process_group import ProcessGroup
from rayrec.models.click.dlrm import DLRM
from rayrec.tasks.click.task import ClickTask
from tests.helpers import table, train


def on_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


FAILURES = {
    "torch": lambda *_: torch.empty(2**58),
    "numpy": lambda *_: np.empty(2**58),
    "gpu": on_a_gpu,
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    ("method", "advice"),
    [("build_model", "layers under `model`"), ("loss", "train.batch_size"), ("eval_step", "eval.batch_size")],
)
def test_training(settings, monkeypatch, method, advice, failure):
    monkeypatch.setattr(ClickTask, method, FAILURES[failure])
    with pytest.raises(rayrec.UserError, match=f"^Out of memory .*no room for .*{advice}"):
        train(settings, train__max_steps=1)


def test_scoring(settings, monkeypatch):
    model = rayrec.load(train(settings, train__max_steps=1)["run_dir"])
    monkeypatch.setattr(DLRM, "forward", FAILURES["torch"])
    with pytest.raises(rayrec.UserError, match=r"^Out of memory .*eval\.batch_size"):
        model.predict(table(5))


def test_a_model_that_the_machine_cannot_train_is_refused_before_the_system_kills_it(settings, monkeypatch):
    small = psutil.virtual_memory()._replace(total=2**24)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    with pytest.raises(rayrec.UserError, match=r"^Out of memory building the model"):
        train(settings, model__top_mlp=[1024, 1024])


def test_other_errors_are_left_as_they_are(settings, monkeypatch):
    monkeypatch.setattr(ClickTask, "loss", lambda *_: torch.zeros(2) + torch.zeros(3))
    with pytest.raises(RuntimeError, match="must match"):
        train(settings)


def test_an_exchange_without_memory_is_no_lost_peer(monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: FAILURES["torch"](tensor))
    with pytest.raises(RuntimeError, match="allocate"):
        ProcessGroup(size=2).all_reduce(torch.zeros(1))
