"""What runs in a trial actor. Actors are reused, so imports and compiled kernels are paid for once."""

from dataclasses import dataclass
from typing import Any

import ray.tune

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.cluster.heartbeats import Heart
from rayrec.cluster.resources import Allocation
from rayrec.cluster.trainer import run_on_workers
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.preparation import run_here
from rayrec.errors import Interrupted, Unavailable
from rayrec.sweeps.attempts import run_to_verdict
from rayrec.sweeps.surroundings import Surroundings
from rayrec.sweeps.trial import Trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.launch import Driver, WorkerJob, run_alone
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare


@dataclass(frozen=True)
class Assignment:
    trial: Trial
    config: Config
    allocation: Allocation
    surroundings: Surroundings
    inbox: Any  # the actor that takes heartbeats
    nested: bool  # the trial starts a TorchTrainer, and this actor is only its driver


_hearts: list[Heart] = []  # the last trial's beats on between trials, since an idle actor can freeze too


def trainable(parameters: dict[str, Assignment]) -> None:
    """Each report to Tune has one of `trial`, a record; `note`, for the user; and `fault`, which ends the sweep."""
    assignment = parameters["assignment"]
    allocation = assignment.allocation
    if _hearts:
        _hearts.pop().stop()
    _hearts.append(Heart(f"Trial {assignment.trial.name}", assignment.inbox.put.remote))

    def execute(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        plan = prepare(plan, run_here, folder.root.parent.parent / "prepared")
        with caching(plan, cache_root(plan.config, allocation.one_machine)):
            if assignment.nested:
                return run_on_workers(job, plan, allocation, driver)
            return run_alone(job, plan, driver)

    placed = {"cluster.threads": allocation.threads, "cluster.device": "cuda" if allocation.on_gpu else "cpu"}
    config = load_config(assignment.config, placed)
    folder = RunFolder.of(config)

    def report(trial: Trial) -> bool:
        """Tune would stop a trial by killing it, which leaks a TorchTrainer's reservation. So the scheduler only
        writes its verdict into the trial's record before this call returns, and the trial ends itself."""
        ray.tune.report({"trial": trial.model_dump_json()})
        return Trial.read(folder.root).status == "running"

    def note(text: str) -> None:
        ray.tune.report({"note": text})

    try:
        trial = run_to_verdict(assignment.trial, config, execute, report, assignment.surroundings, note)
    except Unavailable as fault:
        ray.tune.report({"fault": f"Trial {assignment.trial.name} could not run: {fault}"})
    except Interrupted:
        # With any other status, this process is left over from an earlier start, and the weights are not its own.
        if Trial.read(folder.root).status == "stopped":
            folder.delete_weights()
    else:
        ray.tune.report({"trial": trial.model_dump_json()})
