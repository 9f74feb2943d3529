"""Running a sweep without Ray: one trial after another, in this process."""

from dataclasses import dataclass
from typing import Any

from rayrec.checkpoints.fences import FolderLost
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.schema import Config
from rayrec.data.preparation import run_here
from rayrec.errors import Interrupted, Unavailable
from rayrec.runtime.gpu_faults import GpuFault, cuda_is_broken
from rayrec.signals import stopping_at_once
from rayrec.sweeps.attempts import run_to_verdict
from rayrec.sweeps.preparing import prepare_in_sweep, prepare_input
from rayrec.sweeps.running import RunningSweep, check_finished
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.sweeps.trial_table import TrialTable
from rayrec.training.caching import cache_root, caching
from rayrec.training.events import Event
from rayrec.training.launch import Driver, WorkerJob, run_alone
from rayrec.training.plan import Plan


def run_sweep_locally(sweep: Sweep, driver: Driver) -> None:
    """Run the trials that a claimed sweep still lacks. Raises Interrupted or RunFailed if some are left at the end."""
    with stopping_at_once("Stopped."):
        trial_overrides = prepare_input(sweep, cache_root(sweep.base, one_machine=True), run_here)
        with TrialTable(sweep) as table:
            sweep.start_clock()
            running = RunningSweep(sweep, table, driver, trial_overrides)
            with running.using_storage():
                # An interrupted trial comes first, so that ASHA decides as it would have without the interruption.
                while not driver.stop_requested() and (started := running.start_next(unfinished_first=True)):
                    _run_trial(running, *started)
    check_finished(sweep, driver)


def _run_trial(running: RunningSweep, trial: Trial, config: Config) -> None:
    sweep = running.sweep

    def execute(job: WorkerJob, plan: Plan, of_trial: Driver) -> Any:
        plan = prepare_in_sweep(plan, run_here, sweep.root)
        # Only from here on is there anything to save before stopping.
        with running.driver.catching_signals(), caching(plan, cache_root(plan.config, one_machine=True)) as plan:
            return run_alone(job, plan, _TrialReporter(running, of_trial, trial.name))

    def report(validated: Trial) -> bool:
        running.take(validated)
        return validated.status == "running"

    try:
        ended = run_to_verdict(trial, config, execute, report, sweep.guard, running.note)
    except (Unavailable, GpuFault) as outage:
        running.give_up(f"Trial {trial.name} could not run: {outage}")
    except Interrupted:
        if sweep.trials[trial.name].status == "stopped":
            sweep.guard.retry(RunFolder.of(config).delete_weights)
        elif not running.driver.stop_requested():
            raise
    else:
        running.take(ended)
        if cuda_is_broken():
            running.give_up(f"CUDA no longer works in this process after trial {trial.name}.")


@dataclass(frozen=True)
class _TrialReporter:
    """The Reporter of a trial that shares the sweep's process, and so saves and stops when the sweep is to."""

    running: RunningSweep
    of_trial: Driver
    name: str

    def emit(self, event: Event) -> None:
        if event["kind"] == "progress":
            self.running.table.show_progress(self.name, event["done"])
        self.of_trial.emit(event)

    def stop_requested(self) -> bool:
        try:
            sweep_is_stopping = self.running.driver.stop_requested()
        except FolderLost:  # the trial would take it for an outage and wait. It is raised again after the trial
            return True
        return self.of_trial.stop_requested() or sweep_is_stopping
