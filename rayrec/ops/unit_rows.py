"""Scaling rows to unit length. On a CPU, the gradient of torch's `normalize` makes eight passes over them."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

_MIN_LENGTH = 1e-12


def unit_rows(x: torch.Tensor) -> torch.Tensor:
    """`normalize(x, dim=1)` for x [rows, width]."""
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
