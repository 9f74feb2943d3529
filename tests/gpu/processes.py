"""Running a function on a simulated or a real GPU, in processes of their own, on one rank or two."""

import multiprocessing
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from rayrec.distributed.process_group import ProcessGroup
from tests.gpu import shim
from tests.ranks import Ranks


@contextmanager
def _gpu_of(rank):
    """Give a block its GPU: the simulated one in a process that has the shim, and otherwise that of `rank`."""
    if shim.is_loaded:
        from tests.gpu import simulated

        simulated.reset()
        with simulated.on():
            yield simulated.CUDA
    else:
        torch.cuda.set_device(rank)
        yield torch.device("cuda", rank)


def _call(function, *args):
    with _gpu_of(0):
        return function(*args)


def _in_process_group(function, rank, size, rendezvous, one_machine):
    backend = "gloo" if shim.is_loaded else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), size, rank)
    try:
        with _gpu_of(rank) as device:
            return function(ProcessGroup(rank, size, device, one_machine=one_machine))
    finally:
        dist.destroy_process_group()


@contextmanager
def counting_waits():
    """Yield a function that returns the host's waits for the GPU so far, as a Counter of the places that waited."""
    if shim.is_loaded:
        from tests.gpu import simulated

        yield simulated.waits.copy
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: Counter(
                f"{each.filename}:{each.lineno}" for each in caught if "synchronizing CUDA" in str(each.message)
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _GpuRanks(Ranks):
    """Long-lived processes with a GPU each. `train` and `executor` are those of `Ranks`.

    A process starts when it is first needed. Functions and their results are pickled.
    """

    def __init__(self, count, initializer=None):
        ExitStack.__init__(self)
        spawn = multiprocessing.get_context("spawn")
        self.processes = [self.enter_context(ProcessPoolExecutor(1, spawn, initializer)) for _ in range(count)]

    def call(self, function, *args):
        """The result of `function(*args)` in one process."""
        return self.processes[0].submit(_call, function, *args).result()

    def run(self, size, function, one_machine=False):
        """Every rank's result of `function(group)`, where the group's device is the GPU."""
        if size > len(self.processes):
            pytest.skip(f"needs {size} GPUs")
        with tempfile.TemporaryDirectory() as folder:
            running = [
                process.submit(_in_process_group, function, rank, size, f"{folder}/meet", one_machine)
                for rank, process in enumerate(self.processes[:size])
            ]
            for future in running:
                future.exception()  # all must have ended before the folder goes
        return [future.result() for future in running]


class SimulatedRanks(_GpuRanks):
    """Two processes with a simulated GPU each. Each function starts with the counters of `simulated` at zero."""

    def __init__(self):
        shim.build()
        super().__init__(2, shim.load)


class CudaRanks(_GpuRanks):
    """A process for each real GPU, up to two."""

    def __init__(self):
        super().__init__(min(2, torch.cuda.device_count()))
