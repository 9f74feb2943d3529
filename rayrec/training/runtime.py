"""Setting up a process to compute, and building the network in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import torch

from rayrec.embeddings.group import Group
from rayrec.embeddings.tables import Tables
from rayrec.errors import UserError
from rayrec.kernels.allocator import keep_freed_memory
from rayrec.kernels.dispatch import fused_kernels
from rayrec.tasks.base import Network, Task
from rayrec.tasks.click import ClickTask
from rayrec.tasks.click_inputs import has_leaders
from rayrec.training.config import Config
from rayrec.training.out_of_memory import BUILDING, COMPUTING, explaining_lack_of_memory
from rayrec.training.precision import apply_precision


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
        with fused_kernels(kernels == "auto"), explaining_lack_of_memory(COMPUTING):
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
    with explaining_lack_of_memory(BUILDING):
        model = build_model(config, task).to(group.device)
    if tables is None:
        leaders = isinstance(task, ClickTask) and has_leaders(task.fields)
        tables = {
            name: Tables(rows, config.embeddings, group, config.seed, trainable, leaders)
            for name, rows in task.table_rows().items()
        }
    network = Network(model, tables, group)
    if config.train.compile and trainable:
        network.forward = torch.compile(model)
    apply_precision(network, config, task)
    return network
