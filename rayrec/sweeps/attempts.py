"""Attempting a trial until it has a verdict: a score, or a failure that its own settings explain."""

import time
from collections.abc import Callable

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.snapshot import Damaged
from rayrec.config.schema import Config
from rayrec.errors import Diverged, Unavailable, WorkersLost, is_outage
from rayrec.sweeps.surroundings import Surroundings
from rayrec.sweeps.trial import Attempt, Trial, attempt_trial
from rayrec.training.launch import Driver, Executor, WorkerJob
from rayrec.training.plan import Plan

# Faults of the surroundings that come as a plain UserError, with no OSError behind them.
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
    surroundings: Surroundings,
    note: Callable[[str], None],
) -> Trial:
    """Each attempt goes on from the trial's last checkpoint. Raises Unavailable if a fault outlasts all pauses.

    A fault may be over by the time it is looked for, so a failure counts only if it comes twice in a row.
    """

    def execute_on_same_input(job: WorkerJob, plan: Plan, driver: Driver) -> object:
        surroundings.check_inputs(plan)
        return execute(job, plan, driver)

    pauses, failed_before, told, furthest = iter(surroundings.pauses), False, None, trial.steps
    while True:
        attempt = _attempt_if_folder_is_there(trial, config, execute_on_same_input, report, surroundings)
        trial, error = attempt
        if error is None:
            return trial
        if isinstance(error, WorkersLost):  # they have been replaced cluster.max_failures times already
            raise Unavailable(str(error))
        fault = surroundings.fault(config)
        if fault is None and isinstance(error, Damaged) and str(RunFolder.of(config).root) in str(error):
            surroundings.patiently(RunFolder.of(config).delete_weights)  # so that it starts afresh
            fault = str(error)
        if fault is None and (is_outage(error) or any(phrase in str(error) for phrase in _OUTAGE_PHRASES)):
            fault = str(error)
        if fault is None and (failed_before or isinstance(error, Diverged)):
            return trial
        failed_before = fault is None
        if trial.steps > furthest:  # the earlier fault had ended, so this is a new one
            pauses, furthest = iter(surroundings.pauses), trial.steps
        if fault:
            if (pause := next(pauses, None)) is None:
                raise Unavailable(fault)
            if fault != told:
                note(f"Trial {trial.name} waits and tries again: {fault}")
                told = fault
            time.sleep(pause)
        trial = trial.model_copy(update={"status": "running", "reason": ""})


def _attempt_if_folder_is_there(
    trial: Trial, config: Config, execute: Executor, report: Callable[[Trial], bool], surroundings: Surroundings
) -> Attempt:
    try:
        surroundings.check_folder()
    except (Unavailable, OSError) as error:
        return Attempt(trial, error)
    return attempt_trial(trial, config, execute, report)
