"""Several ranks without Ray: three long-lived processes that form a fresh process group for each job."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from rayrec.config.loading import load_config
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.training.launch import Driver, launch
from rayrec.training.preparation import prepare


def _in_process_group(function, rank, size, rendezvous, one_machine):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), size, rank)
    try:
        return function(ProcessGroup(rank, size, one_machine=one_machine))
    finally:
        dist.destroy_process_group()


def _run_job(job, plan, group):
    with computing(1, plan.config.train.kernels):
        return job(plan, group, LocalLoader(plan.sources, group.rank, group.size), Driver(lambda event: None))


class Ranks(ExitStack):
    def __init__(self):
        super().__init__()
        spawn = multiprocessing.get_context("spawn")
        self.processes = [self.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(3)]

    def run(self, size, function, one_machine=False):
        """Every rank's result of `function(group)`. If one rank raises, all must raise the same error."""
        with tempfile.TemporaryDirectory() as folder:
            running = [
                process.submit(_in_process_group, function, rank, size, f"{folder}/meet", one_machine)
                for rank, process in enumerate(self.processes[:size])
            ]
            errors = [future.exception() for future in running]
        assert len({repr(error) for error in errors}) == 1, f"the ranks disagree: {errors}"
        return [future.result() for future in running]

    def executor(self, size, one_machine=False):
        """An executor for `launch` that runs a job on `size` ranks, and gives rank 0's result."""

        def execute(job, plan, driver):
            return self.run(size, partial(_run_job, job, prepare(plan, run_here)), one_machine)[0]

        return execute

    def train(self, size, settings, one_machine=False, **overrides):
        """Train on `size` ranks. `train__epochs=2` stands for train.epochs=2."""
        config = load_config(settings, {key.replace("__", "."): value for key, value in overrides.items()})
        return launch(config, self.executor(size, one_machine), 0)
