"""A linear layer with few outputs, such as the one that gives a click model's logits.

Its time goes to reading its input, not to multiplying, so a library's matrix product is slow at it.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, splat, splat_at, store, total
from rayrec.ops.backend import as_array, trains_with_numba

_MAX_OUTPUTS = 8
_STRIPE_ROWS = 128  # one thread's unit of work. It is fixed, so that sums do not depend on the number of threads


def narrow_linear(x: torch.Tensor, layer: nn.Linear) -> torch.Tensor:
    """`layer(x)` for x [rows, features]. The CPU kernel multiplies and answers in float32, also under autocast."""
    if layer.out_features <= _MAX_OUTPUTS and trains_with_numba(x) and x.shape[1] == layer.in_features:
        return _NumbaLinear.apply(x.contiguous(), layer.weight, layer.bias)
    return layer(x)


class _NumbaLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(x, weight)
        y = weight.new_empty((len(x), len(weight)))
        _forward(as_array(x), weight.numpy(), y.numpy())
        return y if bias is None else y.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = context.saved_tensors
        x_gradient = torch.empty_like(x)
        stripe_sums = weight.new_zeros((-(-len(x) // _STRIPE_ROWS), *weight.shape))
        _backward(*map(as_array, (x, weight, gradient.contiguous(), x_gradient, stripe_sums)))
        return x_gradient, stripe_sums.sum(0), gradient.sum(0) if context.needs_input_grad[2] else None


@parallel
def _forward(x: np.ndarray, weight: np.ndarray, y: np.ndarray) -> None:
    for row in prange(len(x)):
        _forward_row(x, weight, y, np.intp(row))


@inlined
def _forward_row(x: np.ndarray, weight: np.ndarray, y: np.ndarray, row: int) -> None:
    outputs, width = weight.shape
    for output in range(outputs):
        summed = splat(0)
        for column in range(0, width, LANES):
            left = width - column
            summed = summed + load(x, row * width + column, left) * load(weight, output * width + column, left)
        y[row, output] = total(summed)


@parallel
def _backward(
    x: np.ndarray, weight: np.ndarray, gradient: np.ndarray, x_gradient: np.ndarray, stripe_sums: np.ndarray
) -> None:
    """Write the gradient of `x`, and add that of `weight` to each stripe's part of `stripe_sums`."""
    for stripe in prange(len(stripe_sums)):
        _backward_stripe(x, weight, gradient, x_gradient, stripe_sums, np.intp(stripe))


@inlined
def _backward_stripe(
    x: np.ndarray, weight: np.ndarray, gradient: np.ndarray, x_gradient: np.ndarray, sums: np.ndarray, stripe: int
) -> None:
    outputs, width = weight.shape
    for row in range(stripe * _STRIPE_ROWS, min((stripe + 1) * _STRIPE_ROWS, len(x))):
        for column in range(0, width, LANES):
            left = width - column
            inputs, summed = load(x, row * width + column, left), splat(0)
            for output in range(outputs):
                factor = splat_at(gradient, row * outputs + output)
                summed = summed + factor * load(weight, output * width + column, left)
                at = (stripe * outputs + output) * width + column
                store(sums, at, left, load(sums, at, left) + factor * inputs)
            store(x_gradient, row * width + column, left, summed)
