"""Layers of Linear and ReLU."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import parallel
from rayrec.kernels.simd import LANES, load, splat, store, transpose, where_positive
from rayrec.ops.matmul import onednn_linear, suits_onednn

_STRIPE_ROWS = 128


class MLP(nn.Module):
    """[rows, widths[0]] -> [rows, widths[-1]]. Every layer ends in a ReLU."""

    def __init__(self, widths: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.dropout, self.width = dropout, widths[-1]

    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.linears():
            x = FusedLayer.apply(x, layer.weight, layer.bias) if suits_onednn(x, layer.weight) else layer(x).relu_()
            if self.dropout:
                x = nn.functional.dropout(x, self.dropout, self.training)
        return x


class Head(nn.Module):
    """An MLP and a one-unit layer: [..., width] -> [...]."""

    def __init__(self, width: int, layers: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        self.mlp = MLP([width, *layers], dropout)
        self.output = nn.Linear(self.mlp.width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.mlp(x.flatten(0, -2))).view(x.shape[:-1])


class FusedLayer(torch.autograd.Function):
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
        gated, flipped = torch.empty_like(y), y.new_empty((width, rows))
        stripe_sums = y.new_empty((-(-rows // _STRIPE_ROWS), width))
        _gate(y.detach().numpy(), y_gradient.contiguous().numpy(), gated.numpy(), flipped.numpy(), stripe_sums.numpy())
        x_gradient = onednn_linear(gated, weight.t()) if context.needs_input_grad[0] else None
        return x_gradient, onednn_linear(flipped, x.t()), stripe_sums.sum(0)


@parallel
def _gate(y: np.ndarray, gradient: np.ndarray, gated: np.ndarray, flipped: np.ndarray, sums: np.ndarray) -> None:
    """In one pass: the gradient through the ReLU, its transpose, and its column sums for each stripe of rows."""
    rows, width = y.shape
    for number in prange(len(sums)):
        start = np.intp(number) * _STRIPE_ROWS
        stop = min(start + _STRIPE_ROWS, rows)
        for at in range(start * width, stop * width, LANES):
            left = stop * width - at
            store(gated, at, left, where_positive(load(y, at, left), load(gradient, at, left)))
        for column in range(0, width, LANES):
            left, summed = width - column, splat(0)
            for first in range(start, stop, LANES):
                for row in range(first, min(first + LANES, stop)):
                    summed = summed + load(gated, row * width + column, left)
                corner = first * width + column
                transpose(gated, corner, width, (stop - first, left), flipped, column * rows + first, rows)
            store(sums, np.intp(number) * width + column, left, summed)
