"""What runs in a trial actor. Actors are reused, so imports and compiled kernels are paid for once."""

from dataclasses import dataclass
from typing import Any

import ray.tune

from rayrec.cluster.resources import Allocation
from rayrec.cluster.trainer import run_on_workers
from rayrec.data.preparing import run_here
from rayrec.errors import Interrupted, UserError
from rayrec.sweeps.trial import Trial, run_trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.config import Config
from rayrec.training.config_file import load_config
from rayrec.training.launch import Driver, Job, run_alone
from rayrec.training.plan import Plan
from rayrec.training.preparing import prepare
from rayrec.training.run_folder import RunFolder


@dataclass(frozen=True)
class Assignment:
    trial: Trial
    config: Config
    allocation: Allocation
    inputs: dict[str, str] | None  # the fingerprints that the trial must find, unless it searches its data
    nested: bool  # the trial starts a TorchTrainer, and this actor is only its driver


def trainable(parameters: dict[str, Assignment]) -> None:
    assignment = parameters["assignment"]
    allocation = assignment.allocation

    def execute(job: Job, plan: Plan, driver: Driver) -> Any:
        if assignment.inputs not in (None, plan.fingerprints()):
            raise UserError("The input files have changed since the sweep began, so this trial would not compare.")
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

    if not (folder.root / "trial.json").exists():
        reason = f"Its node cannot see {folder.root}. On several nodes, run.dir must be on shared storage."
        unseen = assignment.trial.model_copy(update={"status": "failed", "reason": reason})
        return ray.tune.report({"trial": unseen.model_dump_json()})
    try:
        report(run_trial(assignment.trial, config, execute, report))
    except Interrupted:
        folder.delete_weights()
