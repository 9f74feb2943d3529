"""Running a sweep on Ray Tune. Tune places, reuses and restarts the trials' actors; `sweeps/` decides all else."""

import io
import logging
import tempfile
from contextlib import closing, redirect_stdout
from functools import partial
from typing import Any

from ray import tune

from rayrec.cluster import ray_compat
from rayrec.cluster.connection import connected
from rayrec.cluster.devices import usable_nodes
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import allocate_trials, can_grow, describe
from rayrec.cluster.trial_worker import trainable
from rayrec.cluster.tune_hooks import HeartbeatListener, RunningSweep, SweepScheduler, SweepSearcher, SweepStopper
from rayrec.cluster.visibility import check_visible
from rayrec.config.loading import load_config
from rayrec.data.blocks import fill_cache
from rayrec.data.preparation import run_here
from rayrec.errors import Interrupted, RunFailed, UserError
from rayrec.signals import stopping_at_once
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial_table import TrialTable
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
    """Run the trials that a claimed sweep still lacks. Raises Interrupted or RunFailed if some are left at the end."""
    with stopping_at_once("Stopped."), connected(address, sweep.root / "ray.log") as private:
        _run_trials(sweep, driver, private)
    if sweep.outage and not driver.stopping:
        raise RunFailed(_unfinished_message(sweep))
    if sweep.outage or not sweep.is_over():
        raise Interrupted(f"Stopped after {len(sweep.finished())} trials.")


def _run_trials(sweep: Sweep, driver: Driver, private: bool) -> None:
    clusters = [config.cluster for config in sweep.space.possible_configs()]
    largest = max(clusters, key=lambda cluster: cluster.worker_range[1])
    workers = largest.worker_range[1]
    nested = workers > 1
    if nested:  # now, or each trial would fail for itself
        ray_compat.check_private_names("train")
    nodes = usable_nodes(largest, private, driver.note)
    allocation, concurrency = allocate_trials(
        largest, sweep.tune.concurrency, nodes, can_grow(largest), len(sweep.plan.ratios)
    )
    concurrency = min(concurrency, sweep.space.num_trials + sweep.tune.rerun_top * sweep.tune.rerun_seeds)

    cache = cache_root(sweep.base, allocation.one_machine)
    shared_folders = [sweep.root]
    if sweep.base.cache.dir:
        shared_folders.append(cache)
    check_visible(sweep.plan.files_to_see(), shared_folders)

    note = f"{concurrency} trial(s) at a time, each on {workers} worker(s) with {describe(allocation.per_worker)}."
    if not allocation.fits_now:
        note += " Waiting for the autoscaler."
    driver.note(note)

    trial_overrides = {"cache.dir": str(cache), "cache.use": bool(sweep.base.cache.use)} | sweep.without_test
    _prepare_input(sweep, trial_overrides)
    with TrialTable(sweep) as table, closing(HeartbeatListener(driver)) as heartbeats:
        sweep.start_clock()
        with driver.catching_signals():
            if not sweep.is_over():
                running = RunningSweep(sweep, table, driver, heartbeats, trial_overrides, allocation, nested)
                _run_tune(running, concurrency)


def _prepare_input(sweep: Sweep, trial_overrides: dict[str, Any]) -> None:
    """Prepare the input and encode it into the cache, once for all trials."""
    readers = ReaderPool.everywhere(sweep.base.data.block_bytes)
    plan = prepare(Plan.of(load_config(sweep.base, trial_overrides)), readers.results, sweep.root / "prepared")
    if not plan.source_keys("valid"):
        raise UserError(f"data.valid={sweep.base.data.holdout} needs times, which data.train lacks. Try last:10%.")
    _fill_cache(plan, readers)


def _fill_cache(plan: Plan, readers: ReaderPool) -> None:
    with caching(plan, cache_root(plan.config, True)) as plan:
        groups = [group for source in plan.sources.values() for group in source.groups(0) if group.is_to_be_cached()]
        input_bytes = sum(split.size for group in groups for split in group.splits)
        run = run_here if input_bytes <= _FILL_HERE_BYTES else readers.results
        for _ in run([partial(fill_cache, group) for group in groups]):
            pass  # the tasks write to the cache, and their results are of no use here


def _run_tune(running: RunningSweep, concurrency: int) -> None:
    # The driver of a TorchTrainer takes no CPU: its workers may need every one.
    resources = {"memory": 2**20} if running.nested else running.allocation.per_worker
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses the result files that are turned off
    with (
        tempfile.TemporaryDirectory() as scratch,
        environment_variables(_TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(concurrency)}),
        redirect_stdout(io.StringIO()),  # Tune prints a banner even when told to be quiet
    ):
        tune.run(
            trainable,
            resources_per_trial=tune.PlacementGroupFactory([resources]),
            search_alg=SweepSearcher(running),
            scheduler=SweepScheduler(running),
            stop=SweepStopper(running),
            num_samples=-1,
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            max_failures=running.sweep.base.cluster.max_failures,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            storage_path=scratch,
            verbose=0,
        )


def _unfinished_message(sweep: Sweep) -> str:
    lines = [
        f"The sweep is not finished. {sweep.outage}",
        f"{len(sweep.finished())} trial(s) are done. Repeat the command to run the others.",
    ]
    if ranking := sweep.ranking():
        lines.append(f"The best so far: {sweep.folder_of(ranking[0])}")
    return "\n".join(lines)
