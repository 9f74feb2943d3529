"""What runs in a trial actor. Actors are reused, so imports and compiled kernels are paid for once."""

from dataclasses import dataclass
from typing import Any, TypedDict

import ray.tune
import torch

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.cluster.heartbeats import HeartbeatSender
from rayrec.cluster.resources import Allocation
from rayrec.cluster.trainer import run_on_workers
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.preparation import run_here
from rayrec.errors import Interrupted, Unavailable, UserError
from rayrec.runtime.gpu_faults import GpuFault, cuda_is_broken
from rayrec.runtime.waiting import WaitMeter
from rayrec.sweeps.attempts import run_to_verdict
from rayrec.sweeps.outages import OutageGuard
from rayrec.sweeps.preparing import prepare_in_sweep
from rayrec.sweeps.trial import Trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.launch import Driver, WorkerJob, run_alone
from rayrec.training.plan import Plan


@dataclass(frozen=True)
class Assignment:
    """Everything that an actor needs to run one trial. It is the only entry of the trial's config in Tune."""

    trial: Trial
    config: Config
    allocation: Allocation
    guard: OutageGuard
    heartbeat_inbox: Any  # an actor handle
    nested: bool  # the trial starts a TorchTrainer, and this actor is only its driver


class TrialReport(TypedDict, total=False):
    """What a trial passes to `ray.tune.report`. Exactly one key is set."""

    trial: str  # the trial's record, as JSON
    note: str  # for the user
    outage: str  # one that has outlasted all waiting, and ends the sweep


_heartbeats: HeartbeatSender | None = None  # they go on between trials, since an idle actor can freeze too


def trainable(parameters: dict[str, Assignment]) -> None:
    """Run one trial through the ordinary training loop. This is the function that Tune calls.

    If it raises, Tune drops this actor and starts the trial again in a new one, up to `cluster.max_failures` times.
    """
    assignment = parameters["assignment"]
    allocation = assignment.allocation
    waits = WaitMeter()
    _restart_heartbeats(assignment, waits)
    placement = {"cluster.threads": allocation.threads, "cluster.device": "cuda" if allocation.on_gpu else "cpu"}
    config = load_config(assignment.config, placement)
    folder = RunFolder.of(config)
    if _has_failed(folder):  # its last actor was dropped after the verdict
        ray.tune.report(TrialReport(trial=Trial.read(folder.root).model_dump_json()))
        return

    def execute(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        plan = prepare_in_sweep(plan, run_here, assignment.guard.root)
        with caching(plan, cache_root(plan.config, allocation.one_machine)) as plan:
            if assignment.nested:
                return run_on_workers(job, plan, allocation, driver)
            waits.watch_this_thread(torch.device(config.cluster.device))
            return run_alone(job, plan, driver)

    def report(trial: Trial) -> bool:
        """Report a validation, and return whether the trial may go on.

        Tune would stop a trial by killing it, which leaks a TorchTrainer's reservation. So the scheduler only writes
        its decision into the trial's record before Tune's `report` returns, and the trial ends itself.
        """
        ray.tune.report(TrialReport(trial=trial.model_dump_json()))
        return Trial.read(folder.root).status == "running"

    def note(text: str) -> None:
        ray.tune.report(TrialReport(note=text))

    try:
        trial = run_to_verdict(assignment.trial, config, execute, report, assignment.guard, note)
    except GpuFault as fault:
        note(f"Trial {assignment.trial.name} loses its process on {ray.util.get_node_ip_address()}. {fault}")
        raise
    except Unavailable as outage:
        ray.tune.report(TrialReport(outage=f"Trial {assignment.trial.name} could not run: {outage}"))
    except Interrupted:
        # With any other status, this process is left over from an earlier start, and the weights are not its own.
        if Trial.read(folder.root).status == "stopped":
            folder.delete_weights()
    else:
        ray.tune.report(TrialReport(trial=trial.model_dump_json()))
    if cuda_is_broken():
        raise GpuFault("CUDA no longer works in this process, so every later trial would fail in it.")


def _has_failed(folder: RunFolder) -> bool:
    """Whether the trial's record says that it has failed. An outage is left for the trial's attempts to wait out."""
    try:
        return Trial.read(folder.root).status == "failed"
    except (OSError, UserError):
        return False


def _restart_heartbeats(assignment: Assignment, waits: WaitMeter) -> None:
    """Send this process's heartbeats under the new trial's name."""
    global _heartbeats
    if _heartbeats:
        _heartbeats.stop()
    _heartbeats = HeartbeatSender(
        f"Trial {assignment.trial.name}", assignment.heartbeat_inbox.put.remote, waits.seconds
    )
