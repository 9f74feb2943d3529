"""Matrix products by the quickest library.

torch's own go to MKL, which leaves AVX-512 unused on AMD. oneDNN uses it everywhere, and can add a bias and a ReLU in
the same pass.
"""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from rayrec.ops.backend import runs_fused

_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_SMALLEST_PRODUCT = 2**20  # multiplications; below it the call costs more than it saves
_LONG_SUM = 256


def suits_onednn(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return _USE_ONEDNN and runs_fused(x) and len(x) * weight.numel() >= _SMALLEST_PRODUCT


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, then: str = "none") -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "")


def times_transposed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b.T, without gradients."""
    return onednn_linear(a, b) if suits_onednn(a, b) else a @ b.T


def transposed_times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a.T @ b, without gradients."""
    if not suits_onednn(a.T, b):
        return a.T @ b
    if len(a) >= _LONG_SUM:  # the first factor is copied, so it should be the narrower
        return onednn_linear(a.T, b.T) if a.shape[1] <= b.shape[1] else onednn_linear(b.T, a.T).T
    like = a.new_empty((a.shape[1], b.shape[1]))
    return torch.ops.aten.mkldnn_linear_backward_weights(a.to_mkldnn(), b.to_mkldnn(), like, False)[0]


def for_products(x: torch.Tensor) -> torch.Tensor:
    """In autocast's type if it is on, so that several products share one conversion."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def usual_rows(count: int) -> int:
    """`count` rounded up to one of eight sizes an octave. oneDNN compiles for each shape, in a millisecond or two."""
    step = 2 ** max(3, count.bit_length() - 4)
    return -(-count // step) * step


class Linear(nn.Linear):
    """For inputs of two dimensions."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Linear.apply(x, self.weight, self.bias) if suits_onednn(x, self.weight) else super().forward(x)


class _Linear(torch.autograd.Function):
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
