"""The searcher, scheduler and stopper through which Ray Tune asks a Sweep what to do. They run on the driver."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.tune import Stopper
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster.heartbeats import BEAT_SECONDS, HeartbeatInbox, Watchdog
from rayrec.cluster.resources import Allocation
from rayrec.cluster.trial_worker import Assignment, TrialReport
from rayrec.config.loading import load_config
from rayrec.errors import Unavailable, UserError
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.sweeps.trial_table import TrialTable
from rayrec.training.launch import Driver


class HeartbeatListener:
    """Collects the heartbeats of the trial actors, and has frozen ones killed. Tune would wait for them for ever."""

    def __init__(self, driver: Driver) -> None:
        this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class = ray.remote(HeartbeatInbox).options(num_cpus=0, max_restarts=-1, scheduling_strategy=this_node)
        self.inbox: Any = actor_class.remote()
        self._watchdog = Watchdog(driver.note, one_run=False)
        self._ask_inbox()

    def check(self) -> None:
        """Take in the heartbeats that have come. This never waits, so it may be called often."""
        if self._answer.done() and time.monotonic() - self._asked_at > BEAT_SECONDS / 2:
            with suppress(ray.exceptions.RayError):
                self._watchdog.record(self._answer.result())
            self._ask_inbox()
            self._watchdog.check()

    def close(self) -> None:
        ray.kill(self.inbox)

    def _ask_inbox(self) -> None:
        self._answer: Future = self.inbox.take.remote().future()
        self._asked_at = time.monotonic()


@dataclass
class RunningSweep:
    """The state that the searcher, the scheduler and the stopper share."""

    sweep: Sweep
    table: TrialTable
    driver: Driver
    heartbeats: HeartbeatListener
    trial_overrides: dict[str, Any]  # config keys that are set alike in every trial
    allocation: Allocation
    nested: bool  # see Assignment
    storage_failed: bool = False  # so nothing more can be recorded
    trial_names: dict[str, str] = field(default_factory=dict)  # by Tune's trial id

    def assign(self, trial_id: str) -> Assignment | None:
        """The next trial that can start, which Tune will know as `trial_id`. None if there is none now."""
        while trial := self.sweep.next_trial():
            overrides = self.trial_overrides | {"run.dir": str(self.sweep.folder_of(trial)), "run.tensorboard": False}
            try:
                config = load_config(self.sweep.config_of(trial), overrides)
            except UserError as error:  # each value was valid, but not this combination
                self.record(trial.model_copy(update={"status": "failed", "reason": str(error)}))
                continue
            self.trial_names[trial_id] = trial.name
            self.table.show(trial)
            return Assignment(trial, config, self.allocation, self.sweep.guard, self.heartbeats.inbox, self.nested)
        return None

    def record(self, trial: Trial) -> None:
        self.sweep.update(trial)
        self.table.show(trial)

    def give_up(self, outage: str) -> None:
        """Start no more trials. Those that are running may finish."""
        self.sweep.outage = self.sweep.outage or outage

    @contextmanager
    def using_storage(self) -> Iterator[None]:
        """End the sweep cleanly if its folder fails. Inside a hook, the error would end in Tune's traceback."""
        try:
            yield
        except Unavailable as outage:
            self.storage_failed = True
            self.give_up(f"Its folder cannot be used: {outage}")


class _Hook:
    """A base for Tune's hooks. Tune pickles them into a state of its own, which is never read, so they give it none."""

    def __init__(self, running: RunningSweep) -> None:
        super().__init__()
        self._running = running

    def __getstate__(self) -> dict[str, Any]:
        return {}


class SweepSearcher(_Hook, Searcher):
    """Hands Tune the sweep's trials, one Assignment at a time."""

    def suggest(self, trial_id: str) -> Any:
        """The next trial's config in Tune, None to be asked again later, or FINISHED."""
        sweep = self._running.sweep
        with self._running.using_storage():
            # While it has no trial, Tune asks again and again, and does not look at its stopper.
            if not sweep.outage and not self._running.driver.stop_requested():
                if assignment := self._running.assign(trial_id):
                    return {"assignment": assignment}
                if not sweep.is_over():
                    return None
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        sweep = self._running.sweep
        trial = sweep.trials[self._running.trial_names[trial_id]]
        if trial.status == "running" and error:
            self._running.give_up(
                f"Trial {trial.name} lost its process or its GPU more often than cluster.max_failures="
                f"{sweep.base.cluster.max_failures} allows. If it ran out of memory, lower tune.concurrency."
            )

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: the sweep's folder is the record."""


class SweepScheduler(_Hook, FIFOScheduler):
    """Takes the trials' reports. It never has Tune stop a trial: a stopped one reads its record and ends itself."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: TrialReport) -> str:
        if "note" in result:
            self._running.driver.note(result["note"])
        elif "outage" in result:
            self._running.give_up(result["outage"])
        elif not self._running.storage_failed:
            with self._running.using_storage():
                self._take(Trial.model_validate_json(result["trial"]))
        return self.CONTINUE

    def _take(self, reported: Trial) -> None:
        sweep = self._running.sweep
        if sweep.trials[reported.name].status != "running":  # it was restarted after its verdict
            return
        sweep.stop_if_due(reported)
        self._running.record(reported)


class SweepStopper(_Hook, Stopper):
    """Ends the whole sweep on a signal. Tune asks several times a second, so heartbeats are checked here too."""

    def __call__(self, trial_id: str, result: TrialReport) -> bool:
        return False

    def stop_all(self) -> bool:
        self._running.heartbeats.check()
        return self._running.driver.stop_requested() or self._running.storage_failed
