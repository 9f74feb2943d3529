"""What runs in a trial actor. Actors are reused, so imports and compiled kernels are paid for once."""

import os
from dataclasses import dataclass
from typing import Any

import ray.tune

from rayrec.cluster.resources import Allocation
from rayrec.cluster.trainer import run_on_workers
from rayrec.sweeps.trial import Trial, run_trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.config import Config
from rayrec.training.config_file import load_config
from rayrec.training.launch import Driver, Job, run_here
from rayrec.training.plan import Plan


@dataclass(frozen=True)
class Assignment:
    trial: Trial
    config: Config
    allocation: Allocation
    nested: bool  # the trial starts a TorchTrainer, and this actor is only its driver


def trainable(parameters: dict[str, Assignment]) -> None:
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "60"  # for a stopped trial to unwind; then the actor is reused
    assignment = parameters["assignment"]
    allocation = assignment.allocation

    def execute(job: Job, plan: Plan, driver: Driver) -> Any:
        with caching(plan, cache_root(plan.config, allocation.one_machine)):
            if assignment.nested:
                return run_on_workers(job, plan, allocation, driver)
            return run_here(job, plan, driver)

    placed = {"cluster.threads": allocation.threads, "cluster.device": "cuda" if allocation.on_gpu else "cpu"}
    _report(run_trial(assignment.trial, load_config(assignment.config, placed), execute, _report))


def _report(trial: Trial) -> None:
    """Returns when the scheduler lets the trial go on; otherwise it raises SystemExit."""
    ray.tune.report({"trial": trial.model_dump_json()})
