"""Matrix products and layers by oneDNN, against plain torch."""

from itertools import pairwise

import pytest
import torch

from rayrec.ops.backend import Backend, backend_for, backend_for_product, fused_kernels, uses_onednn
from rayrec.ops.linear_relu import OneDnnLinearReLU, linear_relu
from rayrec.ops.matmul import Linear, times_transposed, transposed_times
from tests.ops.test_kernels import assert_same_in, assert_same_values_and_gradients

needs_onednn = pytest.mark.skipif(
    not uses_onednn(), reason="oneDNN's products are not used here: they need AVX-512 and a torch that has them"
)


def test_compiled_kernels_take_only_float32_on_a_cpu():
    x = torch.zeros(2)
    assert backend_for(x, x) is Backend.NUMBA
    for other in (x.double(), x.bfloat16(), x.to("meta")):
        assert backend_for(x, other) is Backend.TORCH
    for context in (fused_kernels(False), torch.autocast("cpu")):
        with context:
            assert backend_for(x) is Backend.TORCH


def test_some_kernels_also_take_bfloat16_under_its_autocast():
    x = torch.zeros(2)
    assert backend_for(x.bfloat16(), takes_bf16=True) is Backend.TORCH
    with torch.autocast("cpu", torch.bfloat16):
        assert backend_for(x, x.bfloat16(), takes_bf16=True) is Backend.NUMBA
    with torch.autocast("cpu", torch.float16):
        assert backend_for(x, takes_bf16=True) is Backend.TORCH


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rows", "widths"), [(300, (13, 64)), (1, (5, 1)), (129, (367, 17, 40, 3)), (256, (32, 400, 16))]
)
def test_linear_relu(rows, widths, dtype):
    def layer_by_layer(x, *parameters):
        for weight, bias in zip(parameters[: len(weights)], parameters[len(weights) :], strict=True):
            x = (x.to(dtype).float() @ weight.to(dtype).float().T + bias).relu().to(dtype).float()
        return x

    torch.manual_seed(0)
    weights = [torch.randn(outputs, inputs) / inputs**0.5 for inputs, outputs in pairwise(widths)]
    tensors = torch.randn(rows, widths[0]), *weights, *map(torch.randn, widths[1:])
    assert_same_in(dtype, OneDnnLinearReLU.apply, layer_by_layer, *tensors)


@needs_onednn
def test_linear_relu_leaves_the_gradient_that_it_is_given_alone():
    x, weight, bias = torch.randn(40, 8), torch.randn(8, 8, requires_grad=True), torch.randn(8)
    gradient = torch.ones(40, 8)
    OneDnnLinearReLU.apply(x, weight, weight, bias, bias).backward(gradient)
    assert (gradient == 1).all()


@needs_onednn
@pytest.mark.parametrize("in_bf16", [False, True])
def test_only_a_large_layer_goes_to_onednn(in_bf16):
    layer = torch.nn.Linear(64, 64)
    with torch.autocast("cpu", enabled=in_bf16):
        assert "OneDnn" in linear_relu(torch.zeros(256, 64), [layer.weight], [layer.bias]).grad_fn.name()
        assert "OneDnn" not in linear_relu(torch.zeros(255, 64), [layer.weight], [layer.bias]).grad_fn.name()


@needs_onednn
@pytest.mark.parametrize(("rows", "a_width", "b_width"), [(100, 130, 90), (300, 50, 90), (300, 90, 50)])
def test_products_with_a_transposed_factor(rows, a_width, b_width):
    torch.manual_seed(0)
    a, b = torch.randn(rows, a_width), torch.randn(rows, b_width)
    assert backend_for_product(a.T, b) is Backend.ONEDNN
    torch.testing.assert_close(transposed_times(a, b), a.T @ b, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(times_transposed(a.T, b.T), a.T @ b, atol=1e-3, rtol=1e-4)


@needs_onednn
@pytest.mark.parametrize("bias", [True, False])
def test_linear(bias):
    torch.manual_seed(0)
    layer, x = Linear(70, 90, bias), torch.randn(200, 70)
    assert backend_for_product(x, layer.weight) is Backend.ONEDNN
    assert_same_values_and_gradients(lambda x, *_: layer(x), torch.nn.functional.linear, x, *layer.parameters())
