"""Setting up a process to compute, and building the network in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import torch

from rayrec.embeddings.group import Group
from rayrec.embeddings.tables import Tables
from rayrec.errors import UserError
from rayrec.kernels.allocator import keep_freed_memory
from rayrec.kernels.dispatch import fused_kernels
from rayrec.tasks.base import Network, Task
from rayrec.training.config import Config


def local_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_device(choice: str) -> torch.device:
    if choice not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device is auto, cpu or cuda, not {choice}. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    if choice == "cuda" and not torch.cuda.is_available():
        raise UserError("cluster.device is cuda, but torch finds no GPU here.")
    on_gpu = choice != "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


@contextmanager
def computing(threads: int | None = None, kernels: str = "auto") -> Iterator[None]:
    """Settings for the calling thread. Enter this before torch's thread pool starts, which inherits them."""
    keep_freed_memory()
    torch.set_flush_denormal(True)  # arithmetic on denormals can be many times slower
    threads, threads_before = threads or min(local_cpus(), 16), torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    try:
        with fused_kernels(kernels == "auto"):
            yield
    finally:
        torch.set_num_threads(threads_before)
        torch.set_flush_denormal(False)


def build_model(config: Config, task: Task) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return task.build_model()


def build_network(
    config: Config, task: Task, group: Group, trainable: bool = True, tables: dict[str, Any] | None = None
) -> Network:
    """The dense model has its first weights. The tables wait for `initialize` or `load`."""
    model = build_model(config, task).to(group.device)
    if tables is None:
        sizes = task.table_rows()
        tables = {name: Tables(rows, config.embeddings, group, config.seed, trainable) for name, rows in sizes.items()}
    network = Network(model, tables, group)
    forward = torch.compile(model) if config.train.compile and trainable else model
    has_bf16 = group.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def forward_in_half(*inputs: Any) -> torch.Tensor:
        with network.autocast():
            return forward(*inputs).float()

    network.forward = forward
    halves = {"bf16": torch.bfloat16, "fp16": torch.float16, "auto": torch.bfloat16 if has_bf16 else None}
    if half := halves.get(config.train.precision):
        network.forward, network.autocast = forward_in_half, partial(torch.autocast, group.device.type, half)
    return network
