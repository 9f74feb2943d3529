"""The choice between a compiled CPU kernel and the device-neutral torch operations that a GPU runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_allowed = ContextVar("fused_kernels", default=True)


@contextmanager
def fused_kernels(allowed: bool) -> Iterator[None]:
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def runs_fused(tensor: torch.Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and _allowed.get()
    )
