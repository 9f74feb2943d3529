"""Running a function on the simulated GPU, in processes of their own, on one rank or two."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist

from rayrec.distributed.process_group import ProcessGroup
from tests.gpu import shim
from tests.ranks import Ranks


def _on_simulated_gpu(function, *args):
    from tests.gpu import simulated

    simulated.reset()
    with simulated.on():
        return function(*args)


def _in_process_group(function, rank, size, rendezvous, one_machine):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), size, rank)
    try:
        return _on_simulated_gpu(lambda: function(ProcessGroup(rank, size, "cuda:0", one_machine=one_machine)))
    finally:
        dist.destroy_process_group()


class SimulatedRanks(Ranks):
    """Two long-lived processes with a simulated GPU each. `train` and `executor` are those of `Ranks`.

    A process starts when it is first needed. Functions and their results are pickled, and each function starts with
    the counters of `simulated` at zero.
    """

    def __init__(self):
        ExitStack.__init__(self)
        shim.build()
        spawn = multiprocessing.get_context("spawn")
        self.processes = [self.enter_context(ProcessPoolExecutor(1, spawn, shim.load)) for _ in range(2)]

    def call(self, function, *args):
        """The result of `function(*args)` in one process."""
        return self.processes[0].submit(_on_simulated_gpu, function, *args).result()

    def run(self, size, function, one_machine=False):
        """Every rank's result of `function(group)`, where the group's device is the GPU."""
        with tempfile.TemporaryDirectory() as folder:
            running = [
                process.submit(_in_process_group, function, rank, size, f"{folder}/meet", one_machine)
                for rank, process in enumerate(self.processes[:size])
            ]
            for future in running:
                future.exception()  # all must have ended before the folder goes
        return [future.result() for future in running]
