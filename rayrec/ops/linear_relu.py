"""A linear layer followed by a ReLU, which is one layer of an MLP."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import parallel
from rayrec.kernels.simd import LANES, load, splat, store, transpose, where_positive
from rayrec.ops.backend import Backend, backend_for_product
from rayrec.ops.torch_compat import onednn_linear

_STRIPE_ROWS = 128  # one thread's unit of work. It is fixed, so that sums do not depend on the number of threads


def linear_relu(x: torch.Tensor, layer: nn.Linear) -> torch.Tensor:
    """`relu(layer(x))` for x [rows, features]."""
    if backend_for_product(x, layer.weight) is Backend.ONEDNN:
        return OneDnnLinearReLU.apply(x, layer.weight, layer.bias)
    return layer(x).relu_()


class OneDnnLinearReLU(torch.autograd.Function):
    """The fused form: oneDNN adds the bias and applies the ReLU while it writes the product."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        y = onednn_linear(x, weight, bias, "relu")
        context.save_for_backward(x, weight, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, y_gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, y = context.saved_tensors
        rows, width = y.shape
        gated = torch.empty_like(y)
        transposed = y.new_empty((width, rows))
        stripe_sums = y.new_empty((-(-rows // _STRIPE_ROWS), width))
        _relu_backward(
            y.detach().numpy(), y_gradient.contiguous().numpy(), gated.numpy(), transposed.numpy(), stripe_sums.numpy()
        )
        x_gradient = onednn_linear(gated, weight.t()) if context.needs_input_grad[0] else None
        return x_gradient, onednn_linear(transposed, x.t()), stripe_sums.sum(0)


@parallel
def _relu_backward(
    y: np.ndarray, y_gradient: np.ndarray, gated: np.ndarray, transposed: np.ndarray, stripe_sums: np.ndarray
) -> None:
    """Write, in one pass, the gradient before the ReLU, its transpose, and its column sums for each stripe of rows."""
    rows, width = y.shape
    for stripe in prange(len(stripe_sums)):
        start = np.intp(stripe) * _STRIPE_ROWS
        stop = min(start + _STRIPE_ROWS, rows)
        for at in range(start * width, stop * width, LANES):
            left = stop * width - at
            store(gated, at, left, where_positive(load(y, at, left), load(y_gradient, at, left)))
        for column in range(0, width, LANES):
            left = width - column
            summed = splat(0)
            for first in range(start, stop, LANES):
                for row in range(first, min(first + LANES, stop)):
                    summed = summed + load(gated, row * width + column, left)
                corner = first * width + column
                transpose(gated, corner, width, (stop - first, left), transposed, column * rows + first, rows)
            store(stripe_sums, np.intp(stripe) * width + column, left, summed)
