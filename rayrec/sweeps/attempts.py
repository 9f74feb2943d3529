"""Attempting a trial until it has a verdict: a score, or a failure that its own settings explain."""

import time
from collections.abc import Callable

from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.schema import Config
from rayrec.errors import Diverged, Unavailable, WorkersLost, is_outage
from rayrec.runtime.gpu_faults import GpuFault
from rayrec.sweeps.outages import OutageGuard
from rayrec.sweeps.trial import Attempt, Trial, attempt_trial
from rayrec.training.launch import Driver, Executor, WorkerJob
from rayrec.training.plan import Plan

# Outages that come as a plain UserError, with no OSError behind them.
_OUTAGE_PHRASES = (
    "changed while it was being read",
    "is in use by a live run",
    "took over the run folder",
    "holds a different run",
    "was trained with other code",
    "cannot see",
    "cannot use CUDA",
)


def run_to_verdict(
    trial: Trial,
    config: Config,
    execute: Executor,
    report: Callable[[Trial], bool],
    guard: OutageGuard,
    note: Callable[[str], None],
) -> Trial:
    """Attempt a trial until it completes or fails by its own settings, each time from its last checkpoint.

    An outage is waited out, and Unavailable is raised if it outlasts all pauses. One may be over by the time it is
    looked for, so a failure is the trial's own only if it comes twice in a row. A GpuFault is no verdict either: it is
    raised, for another process to try again.
    """

    def execute_on_same_input(job: WorkerJob, plan: Plan, driver: Driver) -> object:
        guard.check_inputs(plan)
        return execute(job, plan, driver)

    pauses = iter(guard.pauses)
    failed_before = False
    outage_told: str | None = None
    furthest_step = trial.steps
    while True:
        trial, error = _attempt_if_folder_is_there(trial, config, execute_on_same_input, report, guard, note)
        if error is None:
            return trial
        if isinstance(error, GpuFault):  # this process's GPU is of no more use
            raise error
        if isinstance(error, WorkersLost):  # they have been replaced cluster.max_failures times already
            raise Unavailable(str(error))
        outage = _outage_behind(error, config, guard)
        if outage is None and (failed_before or isinstance(error, Diverged)):
            return trial
        failed_before = outage is None
        if trial.steps > furthest_step:  # the earlier outage had ended, so this is a new one
            pauses = iter(guard.pauses)
            furthest_step = trial.steps
        if outage:
            if (pause := next(pauses, None)) is None:
                raise Unavailable(outage)
            if outage != outage_told:
                note(f"Trial {trial.name} waits and tries again: {outage}")
                outage_told = outage
            time.sleep(pause)
        trial = trial.model_copy(update={"status": "running", "reason": ""})


def _outage_behind(error: Exception, config: Config, guard: OutageGuard) -> str | None:
    """Describe the outage that explains a trial's error, or return None if there is none.

    A damaged checkpoint of the trial counts as one, and is deleted so that the next attempt starts afresh.
    """
    if (outage := guard.current_outage(config)) is not None:
        return outage
    folder = RunFolder.of(config)
    if isinstance(error, Damaged) and str(folder.root) in str(error):
        guard.retry(folder.delete_weights)
        return str(error)
    if is_outage(error) or any(phrase in str(error) for phrase in _OUTAGE_PHRASES):
        return str(error)
    return None


def _attempt_if_folder_is_there(
    trial: Trial,
    config: Config,
    execute: Executor,
    report: Callable[[Trial], bool],
    guard: OutageGuard,
    note: Callable[[str], None],
) -> Attempt:
    try:
        guard.check_folder()
    except (Unavailable, OSError) as error:
        return Attempt(trial, error)
    return attempt_trial(trial, config, execute, report, note)
