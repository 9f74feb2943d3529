"""Matrix products by the quickest library.

torch's own go to MKL, which leaves AVX-512 unused on AMD. oneDNN uses it everywhere, and can add a bias and a ReLU in
the same pass.
"""

from typing import Any

import torch

from rayrec.kernels.dispatch import runs_fused

_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_SMALLEST_PRODUCT = 2**20  # multiplications; below it the call costs more than it saves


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
    like = a.new_empty((a.shape[1], b.shape[1]))
    return torch.ops.aten.mkldnn_linear_backward_weights(a.to_mkldnn(), b.to_mkldnn(), like, False)[0]
