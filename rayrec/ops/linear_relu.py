"""Linear layers that are each followed by a ReLU, which are the layers of an MLP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import parallel, serial
from rayrec.kernels.simd import LANES, load, splat, store, transpose, where_positive
from rayrec.ops.backend import Backend, activation_dtype, as_array, backend_for_product
from rayrec.ops.torch_compat import onednn_linear

_STRIPE_ROWS = 128  # one thread's unit of work. It is fixed, so that sums do not depend on the number of threads


def linear_relu(x: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor]) -> torch.Tensor:
    """`x = relu(x @ weight.T + bias)` for each weight and bias in turn, where x is [rows, features]."""
    if weights and all(backend_for_product(x, weight, takes_bf16=True) is Backend.ONEDNN for weight in weights):
        return OneDnnLinearReLU.apply(x, *weights, *biases)
    for weight, bias in zip(weights, biases, strict=True):
        if backend_for_product(x, weight, takes_bf16=True) is Backend.ONEDNN:
            x = OneDnnLinearReLU.apply(x, weight, bias)
        else:
            x = nn.functional.linear(x, weight, bias).relu_()
    return x


class OneDnnLinearReLU(torch.autograd.Function):
    """The fused form, in float32 or bfloat16: oneDNN adds the bias and applies the ReLU while it writes a product."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        """`parameters` are all the weights and then all the biases."""
        dtype, num_layers = activation_dtype(), len(parameters) // 2
        weights = [weight.to(dtype) for weight in parameters[:num_layers]]
        activations = [x.to(dtype)]
        for weight, bias in zip(weights, parameters[num_layers:], strict=True):
            activations.append(onednn_linear(activations[-1], weight, bias, "relu"))
        context.save_for_backward(*weights, *activations)
        return activations[-1]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = context.saved_tensors
        weights, activations = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        weight_gradients, bias_gradients = [], []
        gradient = gradient.contiguous()
        gated = torch.empty_like(gradient)  # autograd may have other uses for `gradient`
        for layer in reversed(range(len(weights))):
            rows, width = gradient.shape
            transposed = gradient.new_empty((width, rows))
            stripe_sums = gradient.new_empty((-(-rows // _STRIPE_ROWS), width), dtype=torch.float32)
            _relu_backward(*map(as_array, (activations[layer + 1], gradient, gated, transposed, stripe_sums)))
            weight_gradients.append(onednn_linear(transposed, activations[layer].t()))
            bias_gradients.append(stripe_sums.sum(0))
            if layer or context.needs_input_grad[0]:
                gradient = gated = onednn_linear(gated, weights[layer].t())
        return gradient if context.needs_input_grad[0] else None, *weight_gradients[::-1], *bias_gradients[::-1]


@parallel
def _relu_backward(
    y: np.ndarray, y_gradient: np.ndarray, gated: np.ndarray, transposed: np.ndarray, stripe_sums: np.ndarray
) -> None:
    """Write, in one pass, the gradient before the ReLU, its transpose, and its column sums for each stripe of rows.

    `gated` may be `y_gradient`.
    """
    for stripe in prange(len(stripe_sums)):
        _relu_backward_of_stripe(y, y_gradient, gated, transposed, stripe_sums, np.intp(stripe))


@serial
def _relu_backward_of_stripe(
    y: np.ndarray,
    y_gradient: np.ndarray,
    gated: np.ndarray,
    transposed: np.ndarray,
    stripe_sums: np.ndarray,
    stripe: int,
) -> None:
    rows, width = y.shape
    start = stripe * _STRIPE_ROWS
    stop = min(start + _STRIPE_ROWS, rows)
    for at in range(start * width, stop * width, LANES):
        left = stop * width - at
        store(gated, at, left, where_positive(load(y, at, left), load(y_gradient, at, left)))
    # The rows of `transposed` compete for the same sets of the cache, so each gets its part of the stripe at once.
    columns = np.empty(LANES * _STRIPE_ROWS, np.float32)
    for column in range(0, width, LANES):
        left = width - column
        summed = splat(0)
        for first in range(start, stop, LANES):
            for row in range(first, min(first + LANES, stop)):
                summed = summed + load(gated, row * width + column, left)
            transpose(gated, first * width + column, width, (stop - first, left), columns, first - start, _STRIPE_ROWS)
        store(stripe_sums, stripe * width + column, left, summed)
        for line in range(min(LANES, left)):
            for first in range(start, stop, LANES):
                values = load(columns, line * _STRIPE_ROWS + first - start, LANES)
                store(transposed, (column + line) * rows + first, stop - first, values)
