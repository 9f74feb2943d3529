"""Scaling rows to unit length. On a CPU, the gradient of torch's `normalize` makes eight passes over them."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, splat, store
from rayrec.ops.backend import trains_with_numba
from rayrec.ops.row_pairs import row_product

_MIN_LENGTH = 1e-12


def unit_rows(x: torch.Tensor) -> torch.Tensor:
    """`normalize(x, dim=1)` for x [rows, width]."""
    if x.dtype == torch.float32 and trains_with_numba(x):
        return _NumbaUnitRows.apply(x.contiguous())
    return _UnitRows.apply(x)


class _UnitRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        lengths = x.norm(dim=1, keepdim=True).clamp_(min=_MIN_LENGTH)
        units = x / lengths
        context.save_for_backward(units, lengths)
        return units

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        units, lengths = context.saved_tensors
        result = gradient * units
        return torch.addcmul(gradient, units, result.sum(1, keepdim=True), value=-1, out=result).div_(lengths)


class _NumbaUnitRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        units, lengths = torch.empty_like(x), x.new_empty(len(x))
        _forward(x.numpy(), units.numpy(), lengths.numpy())
        context.save_for_backward(units, lengths)
        return units

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        units, lengths = context.saved_tensors
        result = torch.empty_like(units)
        _backward(units.numpy(), lengths.numpy(), gradient.contiguous().numpy(), result.numpy())
        return result


@parallel
def _forward(x: np.ndarray, units: np.ndarray, lengths: np.ndarray) -> None:
    for row in prange(len(x)):
        _forward_row(x, units, lengths, np.intp(row))


@inlined
def _forward_row(x: np.ndarray, units: np.ndarray, lengths: np.ndarray, row: int) -> None:
    width = x.shape[1]
    lengths[row] = max(np.sqrt(row_product(x, row, x, row)), np.float32(_MIN_LENGTH))
    factor = splat(np.float32(1) / lengths[row])
    for column in range(0, width, LANES):
        at, left = row * width + column, width - column
        store(units, at, left, load(x, at, left) * factor)


@parallel
def _backward(units: np.ndarray, lengths: np.ndarray, gradient: np.ndarray, result: np.ndarray) -> None:
    for row in prange(len(units)):
        _backward_row(units, lengths, gradient, result, np.intp(row))


@inlined
def _backward_row(units: np.ndarray, lengths: np.ndarray, gradient: np.ndarray, result: np.ndarray, row: int) -> None:
    """Keep the part of the gradient that is orthogonal to the row, and divide it by the row's length."""
    width = units.shape[1]
    along = splat(row_product(gradient, row, units, row))
    factor = splat(np.float32(1) / lengths[row])
    for column in range(0, width, LANES):
        at, left = row * width + column, width - column
        store(result, at, left, (load(gradient, at, left) - along * load(units, at, left)) * factor)
