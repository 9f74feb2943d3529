"""Running a sweep on Ray Tune. Tune places, reuses and stops the trials; `sweeps/` keeps the books."""

import io
import logging
import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster.connection import connected
from rayrec.cluster.heartbeats import BEAT_SECONDS, Inbox, Watchdog
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import Allocation, allocate_trials, can_grow, describe, live_nodes
from rayrec.cluster.trial_worker import Assignment, trainable
from rayrec.cluster.visibility import check_visible
from rayrec.config.loading import load_config
from rayrec.data.blocks import fill_cache
from rayrec.data.preparation import run_here
from rayrec.errors import Interrupted, RunFailed, Unavailable, UserError
from rayrec.signals import stopping_at_once
from rayrec.sweeps.board import Board
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.launch import Driver
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare

_FILL_HERE_BYTES = 2**28  # less input than this is encoded sooner than Ray Data starts
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the sweep folder is the record; Tune's own state is thrown away
}


def run_sweep(sweep: Sweep, driver: Driver, address: str | None) -> None:
    with stopping_at_once("Stopped."), connected(address, sweep.root / "ray.log"):
        clusters = [config.cluster for config in sweep.space.possible_configs()]
        largest = max(clusters, key=lambda cluster: cluster.worker_range[1])
        allocation, concurrency = allocate_trials(
            largest, sweep.tune.concurrency, live_nodes(), can_grow(largest), len(sweep.plan.ratios)
        )
        concurrency = min(concurrency, sweep.space.num_trials + sweep.tune.rerun_top * sweep.tune.rerun_seeds)
        root = cache_root(sweep.base, allocation.one_machine)
        check_visible(sweep.plan.files_to_see(), [sweep.root, *[root] * bool(sweep.base.cache.dir)])
        each = f"{largest.worker_range[1]} worker(s) with {describe(allocation.per_worker)}"
        driver.note(
            f"{concurrency} trial(s) at a time, each on {each}."
            + " Waiting for the autoscaler." * (not allocation.fits_now)
        )
        fixed = {"cache.dir": str(root), "cache.use": bool(sweep.base.cache.use)} | sweep.without_test
        readers = ReaderPool.everywhere(sweep.base.data.block_bytes)
        plan = prepare(Plan.of(load_config(sweep.base, fixed)), readers.results, sweep.root / "prepared")
        if not plan.parts("valid"):
            raise UserError(f"data.valid={sweep.base.data.holdout} needs times, which data.train lacks. Try last:10%.")
        _fill_cache(plan, readers)
        with Board(sweep) as board, tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _TUNE_ENVIRONMENT):
            sweep_state = _SweepState(sweep, board, driver, fixed, allocation, nested=largest.worker_range[1] > 1)
            sweep.start_clock()
            try:
                with driver.catching_signals():
                    _fit(sweep_state, concurrency, scratch)
            finally:
                ray.kill(sweep_state.pulse.inbox)
    if sweep.fault and not driver.stopping:
        raise RunFailed(_unfinished(sweep))
    if sweep.fault or not sweep.is_over():
        raise Interrupted(f"Stopped after {len(sweep.finished())} trials.")


def _unfinished(sweep: Sweep) -> str:
    lines = [f"The sweep is not finished. {sweep.fault}"]
    lines.append(f"{len(sweep.finished())} trial(s) are done. Repeat the command to run the others.")
    if ranking := sweep.ranking():
        lines.append(f"The best so far: {sweep.folder_of(ranking[0])}")
    return "\n".join(lines)


def _fill_cache(plan: Plan, readers: ReaderPool) -> None:
    with caching(plan, cache_root(plan.config, True)):
        groups = [group for source in plan.sources.values() for group in source.groups(0) if group.is_to_be_cached()]
        small = sum(split.size for group in groups for split in group.splits) <= _FILL_HERE_BYTES
        deque((run_here if small else readers.results)([partial(fill_cache, group) for group in groups]), 0)


class _Pulse:
    """Listens for the heartbeats of the trial actors. Tune would wait for a frozen one for ever."""

    def __init__(self, driver: Driver) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self.inbox: Any = ray.remote(Inbox).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        self._watchdog = Watchdog(driver.note)
        self._taking: Future = self.inbox.take.remote().future()
        self._taken_at = time.monotonic()

    def check(self) -> None:
        if self._taking.done() and time.monotonic() - self._taken_at > BEAT_SECONDS / 2:
            with suppress(ray.exceptions.RayError):
                self._watchdog.hear(self._taking.result())
            self._taking, self._taken_at = self.inbox.take.remote().future(), time.monotonic()
            self._watchdog.check()


class _SweepState:
    """What the searcher and the scheduler share."""

    def __init__(
        self, sweep: Sweep, board: Board, driver: Driver, fixed: dict[str, Any], allocation: Allocation, nested: bool
    ) -> None:
        self.sweep, self.board, self.driver = sweep, board, driver
        self.fixed, self.allocation, self.nested = fixed, allocation, nested
        self.pulse = _Pulse(driver)
        self.storage_failed = False  # so nothing more can be recorded
        self.names: dict[str, str] = {}  # by Tune's trial id

    def assign(self, trial_id: str) -> Assignment | None:
        while trial := self.sweep.next_trial():
            try:
                own_folder = {"run.dir": str(self.sweep.folder_of(trial)), "run.tensorboard": False}
                config = load_config(self.sweep.config_of(trial), self.fixed | own_folder)
            except UserError as error:  # each value was valid, but not this combination
                self.record(trial.model_copy(update={"status": "failed", "reason": str(error)}))
                continue
            self.names[trial_id] = trial.name
            self.board.show(trial)
            return Assignment(trial, config, self.allocation, self.sweep.surroundings, self.pulse.inbox, self.nested)
        return None

    def record(self, trial: Trial) -> None:
        self.sweep.update(trial)
        self.board.show(trial)

    def give_up(self, fault: str) -> None:
        """No more trials start. Those that are running may finish."""
        self.sweep.fault = self.sweep.fault or fault

    @contextmanager
    def using_storage(self) -> Iterator[None]:
        """For Tune's callbacks, where an error would end in Tune's traceback."""
        try:
            yield
        except Unavailable as fault:
            self.storage_failed = True
            self.give_up(f"Its folder cannot be used: {fault}")


class _Searcher(Searcher):
    def __init__(self, sweep_state: _SweepState) -> None:
        super().__init__()
        self.sweep_state = sweep_state

    def suggest(self, trial_id: str) -> Any:
        sweep = self.sweep_state.sweep
        with self.sweep_state.using_storage():
            # While it has no trial, Tune asks again and again, and does not look at its stopper.
            if not sweep.fault and not self.sweep_state.driver.stop_requested():
                if assignment := self.sweep_state.assign(trial_id):
                    return {"assignment": assignment}
                if not sweep.is_over():
                    return None
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        sweep = self.sweep_state.sweep
        trial = sweep.trials[self.sweep_state.names[trial_id]]
        if trial.status == "running" and error:
            self.sweep_state.give_up(
                f"Trial {trial.name} lost its process more often than cluster.max_failures="
                f"{sweep.base.cluster.max_failures} allows. If it ran out of memory, lower tune.concurrency."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(ASHAScheduler):
    """ASHA on the share of a trial that is done, so that trials of different lengths compare."""

    def __init__(self, sweep_state: _SweepState) -> None:
        self.sweep_state, settings = sweep_state, sweep_state.sweep.tune
        self.units = settings.reduction**settings.rungs
        super().__init__("units", "gain", "max", self.units, grace_period=1, reduction_factor=settings.reduction)
        for trial in sweep_state.sweep.finished():  # a resumed sweep judges by the trials before it, too
            for point in trial.curve:
                self._passes(trial, *point)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        pass

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "note" in result:
            self.sweep_state.driver.note(result["note"])
        elif "fault" in result:
            self.sweep_state.give_up(result["fault"])
        elif not self.sweep_state.storage_failed:
            with self.sweep_state.using_storage():
                self._judge(Trial.model_validate_json(result["trial"]))
        return self.CONTINUE  # a stopped trial reads its record and ends itself

    def _judge(self, reported: Trial) -> None:
        if self.sweep_state.sweep.trials[reported.name].status != "running":  # it was restarted after its verdict
            return
        if reported.status == "running" and reported.rerun_seed is None and reported.curve[-1][0] < 1:
            passes, in_time = self._passes(reported, *reported.curve[-1]), time.time() < self.sweep_state.sweep.deadline
            if reported.may_be_stopped and not (passes and in_time):
                reported.status, reported.reason = "stopped", "" if in_time else "Out of time."
        self.sweep_state.record(reported)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        pass

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def _passes(self, trial: Trial, done: float, score: float) -> bool:
        if self.sweep_state.sweep.tune.scheduler == "none" or done >= 1:
            return True
        units, gain = done * self.units + 1e-9, self.sweep_state.sweep.sign * score
        return self._brackets[0].on_result(SimpleNamespace(trial_id=trial.name), units, gain) != self.STOP


class _Stopper(tune.Stopper):
    """Tune asks it several times a second, which also makes it the place to listen for heartbeats."""

    def __init__(self, sweep_state: _SweepState) -> None:
        self.sweep_state = sweep_state

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self.sweep_state.pulse.check()
        return self.sweep_state.driver.stop_requested() or self.sweep_state.storage_failed

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _fit(sweep_state: _SweepState, concurrency: int, scratch: str) -> None:
    if sweep_state.sweep.is_over():
        return
    # The driver of a TorchTrainer takes no CPU: its workers may need every one.
    resources = {"memory": 2**20} if sweep_state.nested else sweep_state.allocation.per_worker
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses the result files that are turned off
    # Tune prints a banner even when told to be quiet, and standard output is for results.
    with patch.dict(os.environ, TUNE_MAX_PENDING_TRIALS_PG=str(concurrency)), redirect_stdout(io.StringIO()):
        tune.run(
            trainable,
            resources_per_trial=tune.PlacementGroupFactory([resources]),
            search_alg=_Searcher(sweep_state),
            scheduler=_Scheduler(sweep_state),
            stop=_Stopper(sweep_state),
            num_samples=-1,
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            max_failures=sweep_state.sweep.base.cluster.max_failures,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            storage_path=scratch,
            verbose=0,
        )
