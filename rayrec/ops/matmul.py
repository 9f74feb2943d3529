"""Matrix products and a linear layer, by oneDNN where that is quicker than torch's own."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.ops.backend import Backend, backend_for_product
from rayrec.ops.torch_compat import onednn_linear, onednn_weight_gradient

_MIN_ROWS_FOR_LINEAR = 256  # from here on, `transposed_times` is quicker as a linear layer than as a weight gradient


def times_transposed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T`, without gradients."""
    if backend_for_product(a, b) is Backend.ONEDNN:
        return onednn_linear(a, b)
    return a @ b.T


def transposed_times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a.T @ b`, without gradients."""
    if backend_for_product(a.T, b) is not Backend.ONEDNN:
        return a.T @ b
    if len(a) < _MIN_ROWS_FOR_LINEAR:
        return onednn_weight_gradient(a, b)
    # oneDNN copies the first factor, so that should be the narrower one.
    if a.shape[1] <= b.shape[1]:
        return onednn_linear(a.T, b.T)
    return onednn_linear(b.T, a.T).T


def to_autocast_dtype(x: torch.Tensor) -> torch.Tensor:
    """`x` in autocast's type if autocast is on, so that several products share one conversion."""
    if torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def padded_row_count(count: int) -> int:
    """A number of rows rounded up to one of eight sizes between a power of two and the next.

    oneDNN compiles a product for each new shape, in a millisecond or two, so batches are padded to few shapes.
    """
    step = 2 ** max(3, count.bit_length() - 4)
    return -(-count // step) * step


class Linear(nn.Linear):
    """An `nn.Linear` for inputs [rows, features] whose products, forward and backward, may go to oneDNN."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if backend_for_product(x, self.weight) is Backend.ONEDNN:
            return _OneDnnLinear.apply(x, self.weight, self.bias)
        return super().forward(x)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = context.saved_tensors
        bias_gradient = gradient.sum(0) if context.needs_input_grad[2] else None
        return times_transposed(gradient, weight.T), transposed_times(gradient, x), bias_gradient
