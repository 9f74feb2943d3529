"""Running a sweep on Ray Tune. Tune places, reuses and restarts the trials' actors; `sweeps/` decides all else."""

import io
import logging
import tempfile
from contextlib import closing, redirect_stdout

from ray import tune

from rayrec.cluster import ray_compat
from rayrec.cluster.connection import connected
from rayrec.cluster.devices import usable_nodes
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import allocate_trials, can_grow, describe
from rayrec.cluster.trial_worker import trainable
from rayrec.cluster.tune_hooks import HeartbeatListener, SweepOnRay, SweepScheduler, SweepSearcher, SweepStopper
from rayrec.cluster.visibility import check_visible
from rayrec.inspection.wording import counted
from rayrec.signals import stopping_at_once
from rayrec.sweeps.preparing import prepare_input
from rayrec.sweeps.running import check_finished
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial_table import TrialTable
from rayrec.training import status
from rayrec.training.caching import cache_root
from rayrec.training.launch import Driver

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
    check_finished(sweep, driver)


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

    note = f"{counted(concurrency, 'trial')} at a time, each on {counted(workers, 'worker')}"
    note += f" with {describe(allocation.per_worker)}."
    if not allocation.fits_now:
        note += " Waiting for the autoscaler."
    driver.note(note)

    trial_overrides = prepare_input(sweep, cache, ReaderPool.everywhere(sweep.base.data.block_bytes).results)
    status.waiting_for("Starting the first trials")
    with TrialTable(sweep) as table, closing(HeartbeatListener(driver)) as heartbeats:
        sweep.start_clock()
        with driver.catching_signals():
            if not sweep.is_over():
                running = SweepOnRay(
                    sweep, table, driver, trial_overrides, heartbeats=heartbeats, allocation=allocation, nested=nested
                )
                _run_tune(running, concurrency)


def _run_tune(running: SweepOnRay, concurrency: int) -> None:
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
