"""The driver's side of a run on Ray: a TorchTrainer, watched until the run has an outcome."""

import os
import tempfile
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.cluster.background import in_background
from rayrec.cluster.connection import connected
from rayrec.cluster.coordinator import Coordinator
from rayrec.cluster.heartbeats import Watchdog
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import Allocation, allocate, can_grow, describe, live_nodes
from rayrec.cluster.stop_deadline import STOP_SECONDS, StopDeadline
from rayrec.cluster.visibility import check_visible
from rayrec.errors import Interrupted, WorkersLost
from rayrec.signals import stopping_at_once
from rayrec.storage import Location
from rayrec.training.caching import cache_root, caching
from rayrec.training.launch import Driver, WorkerJob
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.restore import expected_start

_TRAIN_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1", "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
_QUIET_SECONDS = 45  # after which the user hears what the run is waiting for
_WIND_DOWN_SECONDS = 15


@dataclass(frozen=True)
class RayExecutor:
    address: str | None = None

    def __call__(self, job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        folders = [Location.of(plan.config.run.dir)] if driver.has_folder and plan.config.run.dir else []
        log = folders[0] / "ray.log" if folders else None
        with stopping_at_once("Stopped."), connected(self.address, log) as private:
            allocation = allocate(plan.config.cluster, live_nodes(), can_grow(plan.config.cluster), len(plan.ratios))
            cache = cache_root(plan.config, allocation.one_machine)
            check_visible(
                plan.files_to_see(), [*folders, *[cache] * bool(plan.config.cache.dir and plan.config.cache.use)]
            )
            plan = prepare(plan, ReaderPool.everywhere(plan.config.data.block_bytes).results)
            # Only from here on is there anything to save before stopping.
            with caching(plan, cache), driver.catching_signals() if driver.has_folder else nullcontext():
                return run_on_workers(job, plan, allocation, driver, private)


def run_on_workers(job: WorkerJob, plan: Plan, allocation: Allocation, driver: Driver, private: bool = False) -> Any:
    cluster = plan.config.cluster
    calls_at_once = (3 + len(plan.ratios)) * cluster.worker_range[1] + 8
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    coordinator = (
        ray.remote(Coordinator)
        .options(num_cpus=0, max_concurrency=calls_at_once, scheduling_strategy=here)
        .remote(plan.sources, ReaderPool(allocation.readers, allocation.reader_cpus, plan.config.data.block_bytes))
    )
    if (start := expected_start(plan.config)) and cluster.worker_range[0] == cluster.worker_range[1]:
        coordinator.prepare.remote(plan.main, start, cluster.worker_range[0])
    # Ray Train takes over a second to import, which now overlaps with the start of the readers.
    from rayrec.cluster.torch_trainer import build_trainer

    # Ray Train insists on a folder of its own, which stays empty: rayrec writes the checkpoints.
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _TRAIN_ENVIRONMENT | dict(os.environ)):
        trainer = build_trainer(job, plan, allocation, coordinator, scratch, private)
        fitting = in_background(trainer.fit)
        try:
            outcome = _watch(fitting, coordinator, plan, allocation, driver)
        except ray.exceptions.RayError as error:
            if driver.stopping:  # the signal went to the whole process group, and so to Ray too
                raise Interrupted("Stopped without saving: Ray has ended.") from None
            raise WorkersLost(
                f"The run lost its Ray cluster. Repeat the command to resume. Ray said: {error}"
            ) from None
        finally:
            _wind_down(fitting, coordinator, private)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _wind_down(fitting: Future, coordinator: Any, private: bool) -> None:
    """On a cluster that lives on, Ray Train gets the time to give back what it reserved."""
    with suppress(ray.exceptions.RayError):
        if not fitting.done() and (controller := ray.get(coordinator.finish.remote(), timeout=_WIND_DOWN_SECONDS)):
            if private:
                ray.kill(controller)
            else:
                controller.abort.remote()
    wait([fitting], _WIND_DOWN_SECONDS)
    ray.kill(coordinator)


def _watch(fitting: Future, coordinator: Any, plan: Plan, allocation: Allocation, driver: Driver) -> Any:
    wanted = f"{plan.config.cluster.worker_range[0]} worker(s) with {describe(allocation.per_worker)} each"
    if not allocation.fits_now:
        driver.note(f"Waiting for the autoscaler to add nodes for {wanted}.")
    attempt, told_at = None, time.monotonic()
    watchdog, deadline, asked = Watchdog(driver.note), None, None
    while True:
        stopping = driver.stop_requested()
        if stopping:
            deadline = deadline or StopDeadline(_checkpoints(plan, driver))
            if deadline.has_passed():
                raise Interrupted(f"Stopped without saving: the workers did not save within {STOP_SECONDS:.0f} s.")
        if asked is None:
            ended = bool(wait([fitting], timeout=0.3).done)
            asked = coordinator.news.remote(stopping).future()
        if not wait([asked], timeout=1).done:  # the coordinator can freeze too
            continue
        news, asked = asked.result(), None
        watchdog.hear(event["beat"] for event in news.events if event["kind"] == "heartbeat")
        for event in news.events:
            if event["kind"] != "heartbeat":
                driver.emit(event)
        if news.outcome is not None:
            return news.outcome
        if (watchdog.check(stopping) or ended) and stopping:
            raise Interrupted("Stopped without saving: a worker was lost.")
        if ended:
            raise WorkersLost(
                f"Ray Train gave up, with cluster.max_failures={plan.config.cluster.max_failures}. Repeat the command "
                f"to resume. The last failure: {fitting.exception()}"
            )
        if news.attempt != attempt and attempt is not None:
            driver.note("Ray Train has started new workers: one was lost, or the cluster changed size.")
        attempt, waiting = news.attempt, news.silent_seconds > _QUIET_SECONDS and not watchdog.knows_workers
        if stopping and (attempt is None or waiting):
            raise Interrupted("Stopped while waiting for workers.")
        if waiting and time.monotonic() - told_at > _QUIET_SECONDS:
            driver.note(f"Waiting for room for {wanted}. Free now: {_free(allocation)}.")
            told_at = time.monotonic()


def _checkpoints(plan: Plan, driver: Driver) -> Location | None:
    return RunFolder.of(plan.config).checkpoint(0).parent if driver.has_folder else None


def _free(allocation: Allocation) -> str:
    free = ray.available_resources()
    return describe({name: free.get(name, 0) for name in allocation.per_worker})
