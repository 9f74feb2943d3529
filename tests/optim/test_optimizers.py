"""Every optimizer against torch.optim, or against its formula where torch has none."""

import copy
import math
import subprocess
import sys
from typing import get_args

import pytest
import torch
from torch import nn

from rayrec.ops.backend import fused_kernels
from rayrec.optim.config import DenseOptimizerConfig, TableOptimizerConfig
from rayrec.optim.dense import DenseParameters
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS, RowStore
from rayrec.training.reference import Lamb, RowwiseAdagrad

CPU = torch.device("cpu")
DENSE_NAMES = get_args(DenseOptimizerConfig.model_fields["name"].annotation)
TABLE_NAMES = get_args(TableOptimizerConfig.model_fields["name"].annotation)
SETTINGS = {"lr": 0.05, "eps": 1e-3, "betas": (0.8, 0.95)}
# For each stored name of the state, what the reference optimizer calls it.
STATE_NAMES = {
    "sgd": {},
    "momentum": {"mean": "momentum_buffer"},
    "adagrad": {"squares": "sum"},
    "adam": {"mean": "exp_avg", "squares": "exp_avg_sq"},
    "adamw": {"mean": "exp_avg", "squares": "exp_avg_sq"},
    "lamb": {"mean": "mean", "squares": "squares"},
}


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 11), nn.LayerNorm(11), nn.Linear(11, 1))


def reference_optimizer(config, parameters):
    common = {"lr": config.lr, "weight_decay": config.weight_decay}
    return {
        "sgd": lambda: torch.optim.SGD(parameters, **common),
        "momentum": lambda: torch.optim.SGD(parameters, momentum=config.betas[0], **common),
        "adagrad": lambda: torch.optim.Adagrad(parameters, eps=config.eps, **common),
        "adam": lambda: torch.optim.Adam(parameters, betas=config.betas, eps=config.eps, **common),
        "adamw": lambda: torch.optim.AdamW(parameters, betas=config.betas, eps=config.eps, **common),
        "lamb": lambda: Lamb(parameters, config),
        "rowwise_adagrad": lambda: RowwiseAdagrad(parameters, config.lr, config.eps),
    }[config.name]()


def random_gradients(model):
    return [torch.randn_like(parameter) for parameter in model.parameters()]


def everything(dense):
    return {name: value.detach().clone() for name, value in (dense.parameters | dense.state()).items()}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("weight_decay", [0, 0.3])
@pytest.mark.parametrize("name", DENSE_NAMES)
def test_dense_weights_and_state_match_the_reference(name, weight_decay, fused):
    config = DenseOptimizerConfig(name=name, weight_decay=weight_decay, **SETTINGS)
    model = small_model()
    plain = copy.deepcopy(model)
    with fused_kernels(fused):
        dense = DenseParameters(model, config, CPU, 2)
    optimizer = reference_optimizer(config, list(plain.parameters()))
    dense.extras.fill_(7)
    for step, (scale, lr_scale) in enumerate([(1, 0), (0.3, 1), (2, 0.5), (1 / 64, 1), (1, 0.1)]):
        gradients = random_gradients(model)
        dense.set_gradients(gradients)
        with fused_kernels(fused):
            dense.update(torch.tensor(float(scale)), lr_scale, step)
        for parameter, gradient in zip(plain.parameters(), gradients, strict=True):
            parameter.grad = gradient * scale
        optimizer.param_groups[0]["lr"] = config.lr * lr_scale
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    expected_state = {
        f"{parameter_name}/{stored_name}": optimizer.state[parameter][torch_name]
        for parameter_name, parameter in plain.named_parameters()
        for stored_name, torch_name in STATE_NAMES[name].items()
    }
    torch.testing.assert_close(dense.state(), expected_state)
    assert dense.extras.tolist() == [7, 7]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", DENSE_NAMES)
def test_a_dense_step_with_scale_zero_changes_nothing(name, fused):
    model = small_model()
    with fused_kernels(fused):
        dense = DenseParameters(model, DenseOptimizerConfig(name=name, weight_decay=0.3), CPU, 1)
    dense.set_gradients(random_gradients(model))
    dense.update(torch.tensor(1.0), 1, 0)
    before = everything(dense)
    for value in (1, math.inf, math.nan):
        dense.message.fill_(value)
        with fused_kernels(fused):
            dense.update(torch.tensor(0.0), 1, 1)
        torch.testing.assert_close(everything(dense), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_a_dense_update_has_the_same_bits_on_any_number_of_threads(name):
    def trained(threads):
        torch.set_num_threads(threads)
        model = small_model()
        dense = DenseParameters(model, DenseOptimizerConfig(name=name, weight_decay=0.3), CPU, 1)
        for step in range(3):
            dense.set_gradients(random_gradients(model))
            dense.update(torch.tensor(0.3), 1, step)
        return everything(dense)

    threads_before = torch.get_num_threads()
    try:
        torch.testing.assert_close(trained(1), trained(3), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads_before)


@pytest.mark.parametrize("each", [False, True])
def test_added_and_clipped_gradients_match_torch(each):
    model = small_model()
    plain = copy.deepcopy(model)
    dense = DenseParameters(model, DenseOptimizerConfig(name="sgd", lr=1), CPU, 0)
    first, second = random_gradients(model), random_gradients(model)
    dense.set_gradients(first)
    dense.set_gradients(second, add=True)
    dense.clip(torch.tensor(5.0), each)
    dense.update(torch.tensor(1.0), 1, 0)
    parameters = list(plain.parameters())
    for parameter, a, b in zip(parameters, first, second, strict=True):
        parameter.grad = a + b
    for clipped in parameters if each else [parameters]:
        nn.utils.clip_grad_norm_(clipped, 5)
    torch.optim.SGD(parameters, 1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", DENSE_NAMES)
def test_a_model_may_have_no_dense_parameters(name):
    dense = DenseParameters(nn.Identity(), DenseOptimizerConfig(name=name), CPU, 3)
    dense.set_gradients([])
    dense.clip(torch.tensor(1.0), each=True)
    dense.update(torch.tensor(1.0), 1, 0)
    assert (dense.state(), dense.message.tolist()) == ({}, [0, 0, 0])


def test_an_update_does_not_import_dynamo():
    """That import would add most of a second to the start of every worker."""
    program = """
import sys, torch
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.dense import DenseParameters
for name in ("sgd", "adamw"):
    dense = DenseParameters(torch.nn.Linear(2, 2), DenseOptimizerConfig(name=name), torch.device("cpu"), 1)
    dense.update(torch.tensor(1.0), 1, 0)
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("name", TABLE_NAMES)
def test_table_rows_match_the_reference_and_skip_at_scale_zero(name, width, fused):
    torch.manual_seed(0)
    config = TableOptimizerConfig(name=name, **SETTINGS)
    ours = RowOptimizer(config, lazy=True)
    store = RowStore(50, {WEIGHTS: width} | ours.state_widths(width), CPU)
    weight = nn.Parameter(store.weights.normal_().clone())
    if name == "adam":
        optimizer = torch.optim.SparseAdam([weight], config.lr, config.betas, config.eps)
    else:
        optimizer = reference_optimizer(config, [weight])
    for step in range(5):
        rows, gradients = torch.randperm(50)[:20], torch.randn(20, width)
        with fused_kernels(fused):
            ours.update(store, rows, gradients * math.nan, torch.tensor(0.0), 1, step)
            ours.update(store, rows, gradients, torch.tensor(0.5), 1, step)
        gradient = torch.zeros_like(weight).index_copy_(0, rows, 0.5 * gradients)
        weight.grad = gradient.to_sparse(1) if name == "adam" else gradient
        optimizer.step()
    torch.testing.assert_close(store.weights, weight.detach())
