"""The one place that chooses which form of an operation runs.

An operation asks `backend_for`, runs its own form for that backend if it has one, and otherwise runs its torch form.
So a new backend is a member of `Backend`, a case in `backend_for`, and a branch in those operations that gain a form
for it.
"""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

import numpy as np
import torch

from rayrec.ops import torch_compat

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_ONEDNN_MULTIPLICATIONS = 2**20  # in a smaller product, the call costs more than it saves

_fused_allowed = ContextVar("fused_kernels", default=True)
_triton_allowed = ContextVar("fast_gpu_path", default=False)


class Backend(Enum):
    """The forms that an operation can have."""

    TORCH = auto()  # plain torch: any device and precision, and torch.compile and torch.export can trace it
    NUMBA = auto()  # a compiled kernel on a CPU
    ONEDNN = auto()  # a matrix product by oneDNN, on a CPU
    TRITON = auto()  # a Triton kernel for float32 on a GPU, only inside `fast_gpu_path(True)`


@contextmanager
def fused_kernels(allowed: bool) -> Iterator[None]:
    """Allow or forbid every backend but TORCH in the calling thread. `train.kernels=torch` forbids them."""
    token = _fused_allowed.set(allowed)
    try:
        yield
    finally:
        _fused_allowed.reset(token)


@contextmanager
def fast_gpu_path(allowed: bool) -> Iterator[None]:
    """Allow or forbid TRITON in the calling thread. It is forbidden by default, and by `fused_kernels(False)`.

    The caller must compare the results with those of the torch forms before it trusts them. Where Triton is missing or
    cannot compile, the first operation that uses it raises.
    """
    token = _triton_allowed.set(allowed)
    try:
        yield
    finally:
        _triton_allowed.reset(token)


def has_triton() -> bool:
    """Whether Triton is installed, as it is with torch's CUDA builds for Linux. This does not import it."""
    return importlib.util.find_spec("triton") is not None


def backend_for(*tensors: torch.Tensor, takes_bf16: bool = False) -> Backend:
    """The backend for an operation, other than a matrix product, on these floating-point inputs.

    The CPU forms are for float32. An operation whose form also works under bfloat16 autocast passes `takes_bf16`.
    That form is only for training. It rounds less often than torch does, and a stored model must keep its scores.
    """
    if torch.compiler.is_compiling() or not _fused_allowed.get():
        return Backend.TORCH
    if _triton_allowed.get() and all(tensor.is_cuda and tensor.dtype == torch.float32 for tensor in tensors):
        return Backend.TRITON
    dtype = activation_dtype()
    if dtype != torch.float32 and not (takes_bf16 and dtype == torch.bfloat16 and torch.is_grad_enabled()):
        return Backend.TORCH
    for tensor in tensors:
        if not tensor.is_cpu or tensor.dtype not in (torch.float32, dtype):
            return Backend.TORCH
    return Backend.NUMBA


def trains_with_numba(*tensors: torch.Tensor) -> bool:
    """Whether an operation runs a kernel that is only for training, so that scoring has less to compile."""
    return torch.is_grad_enabled() and backend_for(*tensors, takes_bf16=True) is Backend.NUMBA


def backend_for_product(x: torch.Tensor, weight: torch.Tensor, takes_bf16: bool = False) -> Backend:
    """The backend for the matrix product `x @ weight.T`."""
    if backend_for(x, takes_bf16=takes_bf16) is not Backend.NUMBA:
        return Backend.TORCH
    is_large = len(x) * weight.numel() >= _MIN_ONEDNN_MULTIPLICATIONS
    return Backend.ONEDNN if is_large and uses_onednn() else Backend.TORCH


def activation_dtype() -> torch.dtype:
    """The type of a layer's input and output on a CPU: autocast's, or else float32."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous tensor's memory as a kernel takes it, with int16 for bfloat16. Gradients must be off."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def uses_onednn() -> bool:
    """Whether large products go to oneDNN on this machine.

    torch's own products go to MKL, which leaves AVX-512 unused on AMD and so takes twice as long there.
    """
    return _HAS_AVX512 and torch_compat.onednn_works()
