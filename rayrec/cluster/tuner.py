"""Running a sweep on Ray Tune. Tune places, reuses and stops the trials; `sweeps/` keeps the books."""

import io
import logging
import os
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from rayrec.cluster.connection import connected
from rayrec.cluster.pipeline import Readers
from rayrec.cluster.resources import Allocation, allocate_trials, can_grow, describe, live_nodes
from rayrec.cluster.trial_worker import Assignment, trainable
from rayrec.cluster.visibility import check_visible
from rayrec.data.blocks import fill_cache
from rayrec.data.preparing import run_here
from rayrec.errors import Interrupted, UserError
from rayrec.sweeps.board import Board
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.training.caching import cache_root, caching
from rayrec.training.config_file import load_config
from rayrec.training.launch import Driver
from rayrec.training.plan import Plan
from rayrec.training.preparing import prepare

_FILL_HERE_BYTES = 2**28  # less input than this is encoded sooner than Ray Data starts
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the sweep folder is the record; Tune's own state is thrown away
}


def run_sweep(sweep: Sweep, driver: Driver, address: str | None) -> None:
    with connected(address, sweep.root / "ray.log"), driver.catching_signals():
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
        fixed = {"cache.dir": str(root), "cache.use": bool(sweep.base.cache.use), "data.test": None}
        readers = Readers.everywhere(sweep.base.data.block_bytes)
        plan = prepare(Plan.of(load_config(sweep.base, fixed)), readers.results, sweep.root / "prepared")
        if not plan.parts("valid"):
            raise UserError(f"data.valid={sweep.base.data.holdout} needs times, which data.train lacks. Try last:10%.")
        _fill_cache(plan, readers)
        with Board(sweep) as board, tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _TUNE_ENVIRONMENT):
            books = _Books(sweep, board, driver, fixed, allocation, nested=largest.worker_range[1] > 1)
            sweep.start_clock()
            _fit(books, concurrency, scratch)
    if not sweep.is_over():
        raise Interrupted(f"Stopped after {len(sweep.finished())} trials.")


def _fill_cache(plan: Plan, readers: Readers) -> None:
    with caching(plan, cache_root(plan.config, True)):
        groups = [group for source in plan.sources.values() for group in source.groups(0) if group.is_to_be_cached()]
        small = sum(split.size for group in groups for split in group.splits) <= _FILL_HERE_BYTES
        deque((run_here if small else readers.results)([partial(fill_cache, group) for group in groups]), 0)


class _Books:
    """What the searcher and the scheduler share."""

    def __init__(
        self, sweep: Sweep, board: Board, driver: Driver, fixed: dict[str, Any], allocation: Allocation, nested: bool
    ) -> None:
        self.sweep, self.board, self.driver = sweep, board, driver
        self.fixed, self.allocation, self.nested = fixed, allocation, nested
        self.inputs = (
            None
            if any(key.startswith(("data.train", "data.sources")) for key in sweep.tune.space)
            else sweep.plan.fingerprints()
        )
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
            return Assignment(trial, config, self.allocation, self.inputs, self.nested)
        return None

    def record(self, trial: Trial) -> None:
        self.sweep.update(trial)
        self.board.show(trial)


class _Searcher(Searcher):
    def __init__(self, books: _Books) -> None:
        super().__init__()
        self.books = books

    def suggest(self, trial_id: str) -> Any:
        if assignment := self.books.assign(trial_id):
            return {"assignment": assignment}
        return Searcher.FINISHED if self.books.sweep.is_over() else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial = self.books.sweep.trials[self.books.names[trial_id]]
        if trial.status == "running" and error:
            reason = "Its process was lost again and again, as happens when it runs out of memory."
            self.books.record(trial.model_copy(update={"status": "failed", "reason": reason}))

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(ASHAScheduler):
    """ASHA on the share of a trial that is done, so that trials of different lengths compare."""

    def __init__(self, books: _Books) -> None:
        self.books, settings = books, books.sweep.tune
        self.units = settings.reduction**settings.rungs
        super().__init__("units", "gain", "max", self.units, grace_period=1, reduction_factor=settings.reduction)
        for trial in books.sweep.finished():  # a resumed sweep judges by the trials before it, too
            for point in trial.curve:
                self._passes(trial, *point)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        pass

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        reported = Trial.model_validate_json(result["trial"])
        if reported.status == "running" and reported.rerun_seed is None and reported.curve[-1][0] < 1:
            passes, in_time = self._passes(reported, *reported.curve[-1]), time.time() < self.books.sweep.deadline
            if reported.may_be_stopped and not (passes and in_time):
                reported.status, reported.reason = "stopped", "" if in_time else "Out of time."
        self.books.record(reported)
        return self.CONTINUE  # a stopped trial reads its record and ends itself

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        pass

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def _passes(self, trial: Trial, done: float, score: float) -> bool:
        if self.books.sweep.tune.scheduler == "none" or done >= 1:
            return True
        units, gain = done * self.units + 1e-9, self.books.sweep.sign * score
        return self._brackets[0].on_result(SimpleNamespace(trial_id=trial.name), units, gain) != self.STOP


class _Stopper(tune.Stopper):
    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.driver.stop_requested()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _fit(books: _Books, concurrency: int, scratch: str) -> None:
    if books.sweep.is_over():
        return
    # The driver of a TorchTrainer takes no CPU: its workers may need every one.
    resources = {"memory": 2**20} if books.nested else books.allocation.per_worker
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses the result files that are turned off
    # Tune prints a banner even when told to be quiet, and standard output is for results.
    with patch.dict(os.environ, TUNE_MAX_PENDING_TRIALS_PG=str(concurrency)), redirect_stdout(io.StringIO()):
        tune.run(
            trainable,
            resources_per_trial=tune.PlacementGroupFactory([resources]),
            search_alg=_Searcher(books),
            scheduler=_Scheduler(books),
            stop=_Stopper(books.driver),
            num_samples=-1,
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            max_failures=books.sweep.base.cluster.max_failures,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            storage_path=scratch,
            verbose=0,
        )
