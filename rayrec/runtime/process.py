"""The threads and the device that a process computes with."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numba
import torch

from rayrec.errors import UserError
from rayrec.kernels.allocator import keep_freed_memory
from rayrec.ops.backend import fused_kernels
from rayrec.runtime.out_of_memory import COMPUTING, explaining_lack_of_memory

_MAX_DEFAULT_THREADS = 16


def local_cpus() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_device(choice: str) -> torch.device:
    """The device that `auto`, `cpu` or `cuda` means in this process."""
    if choice not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device is auto, cpu or cuda, not {choice}. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    if choice == "cuda" and not torch.cuda.is_available():
        raise UserError("cluster.device is cuda, but torch finds no GPU here.")
    on_gpu = choice != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@contextmanager
def computing(threads: int | None = None, kernels: str = "auto") -> Iterator[None]:
    """Set the threads, the kernels and the allocator for a block that trains or scores.

    Enter this before torch's thread pool starts, since the pool inherits the settings of the calling thread.
    """
    keep_freed_memory()
    torch.set_flush_denormal(True)  # arithmetic on denormals can be many times slower
    threads_before = torch.get_num_threads()
    threads = threads or min(local_cpus(), _MAX_DEFAULT_THREADS)
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    try:
        with fused_kernels(kernels == "auto"), explaining_lack_of_memory(COMPUTING):
            yield
    finally:
        torch.set_num_threads(threads_before)
        torch.set_flush_denormal(False)


def can_compute_in_background() -> bool:
    """Whether two threads may run parallel kernels at once. Without OpenMP or TBB, numba would abort the process."""
    numba.get_num_threads()  # which makes numba choose its threading layer
    return numba.threading_layer() != "workqueue"


def computing_like_this_thread(device: torch.device) -> Callable[[], None]:
    """A function that gives another thread this one's number of threads and its GPU, which it does not inherit."""
    threads = numba.get_num_threads()
    gpu = torch.cuda.current_device() if device.index is None else device.index

    def set_up() -> None:
        numba.set_num_threads(threads)
        torch.cuda.set_device(gpu)

    return set_up
