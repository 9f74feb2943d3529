"""Telling a fault of a GPU or its links, which a new process may not meet again, from a program's own errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rayrec.errors import RunFailed, chain_of

# torch raises a RuntimeError for all of these, so only the words of CUDA and NCCL tell them apart.
_HARDWARE_FAULT = re.compile(
    r"\bECC error|\bXid\b|fallen off the bus|GPU is lost|GPU requires reset|uncorrectable NVLink error"
    r"|over nvlink or a hardware error|busy or unavailable|launch timed out"
    # What a running process sees when its card is reset or goes away.
    r"|unspecified launch failure|CUDA (driver )?error: unknown error|CUDA unknown error"
    r"|unhandled system error|ncclSystemError|ncclRemoteError",
    re.IGNORECASE,
)
# A retry would meet these again, whichever error NCCL wraps them in.
_OWN_FAULT = re.compile(r"out of memory|No space left on device|device-side assert|illegal memory access")


class GpuFault(RunFailed):
    """A GPU or a link between GPUs failed. The process cannot go on, but another may resume its work."""


def hardware_fault_behind(error: BaseException) -> str | None:
    """The line that tells of a hardware fault, in `error` or in one that led to it. None if there is none."""
    messages = [str(cause) for cause in chain_of(error) if isinstance(cause, RuntimeError)]
    if any(_OWN_FAULT.search(message) for message in messages):
        return None
    lines = (line for message in messages for line in message.splitlines())
    return next((line.strip() for line in lines if _HARDWARE_FAULT.search(line)), None)


@contextmanager
def recognizing_gpu_faults() -> Iterator[None]:
    """Raise GpuFault in place of any error that goes back to the hardware."""
    try:
        yield
    except Exception as error:
        if (fault := hardware_fault_behind(error)) is None:
            raise
        raise GpuFault(f"A GPU or its link failed: {fault}") from error


def cuda_is_broken() -> bool:
    """Whether this process has met one of the errors, such as a failed assertion, after which all CUDA calls fail."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
