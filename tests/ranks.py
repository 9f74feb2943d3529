"""Several ranks without Ray: three long-lived processes that form a fresh process group for each job."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist

from rayrec.config.loading import load_config
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.training.launch import Driver, launch
from rayrec.training.preparation import prepare


def _run_rank(job, plan, rank, size, rendezvous, one_machine):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), size, rank)
    try:
        group = ProcessGroup(rank, size, one_machine=one_machine)
        with computing(1, plan.config.train.kernels):
            return job(plan, group, LocalLoader(plan.sources, rank, size), Driver(lambda event: None))
    finally:
        dist.destroy_process_group()


class Ranks(ExitStack):
    def __init__(self):
        super().__init__()
        spawn = multiprocessing.get_context("spawn")
        self.processes = [self.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(3)]

    def executor(self, size, one_machine=False):
        def execute(job, plan, driver):
            plan = prepare(plan, run_here)
            with tempfile.TemporaryDirectory() as folder:
                running = [
                    process.submit(_run_rank, job, plan, rank, size, f"{folder}/meet", one_machine)
                    for rank, process in enumerate(self.processes[:size])
                ]
                errors = [future.exception() for future in running]
            assert len({repr(error) for error in errors}) == 1, f"the ranks disagree: {errors}"
            return running[0].result()

        return execute

    def train(self, size, settings, one_machine=False, **overrides):
        config = load_config(settings, {key.replace("__", "."): value for key, value in overrides.items()})
        return launch(config, self.executor(size, one_machine), 0)
