"""The searcher, scheduler and stopper through which Ray Tune asks a Sweep what to do. They run on the driver."""

import time
from concurrent.futures import Future
from contextlib import suppress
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
from rayrec.sweeps.running import RunningSweep
from rayrec.sweeps.trial import Trial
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


@dataclass(kw_only=True)
class SweepOnRay(RunningSweep):
    """The state that the searcher, the scheduler and the stopper share.

    They use the folder only within `using_storage`, since an error inside a hook would end in Tune's traceback.
    """

    heartbeats: HeartbeatListener
    allocation: Allocation
    nested: bool  # see Assignment
    trial_names: dict[str, str] = field(default_factory=dict)  # by Tune's trial id

    def assign(self, trial_id: str) -> Assignment | None:
        """The next trial that can start, which Tune will know as `trial_id`. None if there is none now."""
        if (started := self.start_next()) is None:
            return None
        trial, config = started
        self.trial_names[trial_id] = trial.name
        return Assignment(trial, config, self.allocation, self.sweep.guard, self.heartbeats.inbox, self.nested)


class _Hook:
    """A base for Tune's hooks. Tune pickles them into a state of its own, which is never read, so they give it none."""

    def __init__(self, running: SweepOnRay) -> None:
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
            self._running.note(result["note"])
        elif "outage" in result:
            self._running.give_up(result["outage"])
        elif not self._running.storage_failed:
            with self._running.using_storage():
                self._running.take(Trial.model_validate_json(result["trial"]))
        return self.CONTINUE


class SweepStopper(_Hook, Stopper):
    """Ends the whole sweep on a signal. Tune asks several times a second, so heartbeats are checked here too."""

    def __call__(self, trial_id: str, result: TrialReport) -> bool:
        return False

    def stop_all(self) -> bool:
        self._running.heartbeats.check()
        return self._running.driver.stop_requested() or self._running.storage_failed
