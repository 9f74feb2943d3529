"""The driver's side of a run on Ray: a TorchTrainer, watched until the run has an outcome."""

import os
import tempfile
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.cluster import ray_compat
from rayrec.cluster.background import in_background
from rayrec.cluster.connection import connected
from rayrec.cluster.coordinator import Coordinator, RunStatus
from rayrec.cluster.dealing import placement_of
from rayrec.cluster.devices import usable_nodes
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.heartbeats import Watchdog
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import Allocation, allocate, can_grow, describe, describe_workers
from rayrec.cluster.stop_deadline import StopDeadline
from rayrec.cluster.visibility import check_visible
from rayrec.errors import Interrupted, WorkersLost
from rayrec.signals import stopping_at_once
from rayrec.storage import Location
from rayrec.training import status
from rayrec.training.caching import cache_root, caching
from rayrec.training.launch import Driver, WorkerJob
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.restore import expected_start

_QUIET_SECONDS = 45  # after which the user hears what the run is waiting for
_WIND_DOWN_SECONDS = 15


@dataclass(frozen=True)
class RayExecutor:
    """The executor that runs a job on the Ray cluster at `address`, or on a private one if there is none."""

    address: str | None = None

    def __call__(self, job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        config = plan.config
        run_dir = Location.of(config.run.dir) if driver.has_folder and config.run.dir else None
        log = run_dir / "ray.log" if run_dir else None
        status.waiting_for("Connecting to Ray" if self.address else "Starting Ray")
        with stopping_at_once("Stopped."), connected(self.address, log) as private:
            nodes = usable_nodes(config.cluster, private, driver.note)
            allocation = allocate(config.cluster, nodes, can_grow(config.cluster), len(plan.ratios))
            cache = cache_root(config, allocation.one_machine)
            shared_folders = [run_dir] if run_dir else []
            if config.cache.dir and config.cache.use:
                shared_folders.append(cache)
            check_visible(plan.files_to_see(), shared_folders)
            plan = prepare(plan, ReaderPool.everywhere(plan.config.data.block_bytes).results)
            # Only from here on is there anything to save before stopping.
            with caching(plan, cache) as plan, driver.catching_signals() if driver.has_folder else nullcontext():
                return run_on_workers(job, plan, allocation, driver, private)


def run_on_workers(job: WorkerJob, plan: Plan, allocation: Allocation, driver: Driver, private: bool = False) -> Any:
    """Run `job` on the workers of a TorchTrainer, and return rank 0's result. Ray must be connected."""
    status.waiting_for("Starting the workers")
    coordinator = _start_coordinator(plan, allocation)
    # Ray Train takes over a second to import, which now overlaps with the start of the readers.
    from rayrec.cluster.torch_trainer import build_trainer

    environment = ray_compat.TRAIN_ENVIRONMENT | dict(os.environ)
    # Ray Train insists on a folder of its own, which stays empty: rayrec writes the checkpoints.
    with tempfile.TemporaryDirectory() as scratch, environment_variables(environment):
        trainer = build_trainer(job, plan, allocation, coordinator, scratch, private)
        fitting = in_background(trainer.fit)
        try:
            outcome = _RunWatcher(fitting, coordinator, plan, allocation, driver).wait_for_outcome()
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


def _start_coordinator(plan: Plan, allocation: Allocation) -> Any:
    """Start the coordinator on this node and, if it is known what the workers will read first, that reading too."""
    fewest, most = plan.config.cluster.worker_range
    calls_at_once = (3 + len(plan.ratios)) * most + 8
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    readers = ReaderPool(allocation.reader_rule, plan.config.data.block_bytes)
    actor_class = ray.remote(Coordinator).options(
        num_cpus=0, max_concurrency=calls_at_once, scheduling_strategy=this_node
    )
    coordinator = actor_class.remote(plan.sources, readers)
    start = expected_start(plan.config)
    if start and fewest == most and allocation.fits_now:
        nodes = [rank // allocation.workers_per_node for rank in range(most)]
        coordinator.prefetch.remote(plan.main, start, placement_of(nodes))
    return coordinator


def _wind_down(fitting: Future, coordinator: Any, private: bool) -> None:
    """End Ray Train and the coordinator. On a cluster that lives on, Ray Train first gives back what it reserved."""
    with suppress(ray.exceptions.RayError):
        if not fitting.done() and (controller := ray.get(coordinator.finish.remote(), timeout=_WIND_DOWN_SECONDS)):
            if private:
                ray.kill(controller)
            else:
                ray_compat.abort_training(controller)
    wait([fitting], _WIND_DOWN_SECONDS)
    ray.kill(coordinator)


class _RunWatcher:
    """Polls the coordinator while `fitting`, the call of `TorchTrainer.fit`, runs, and passes events to the driver."""

    def __init__(self, fitting: Future, coordinator: Any, plan: Plan, allocation: Allocation, driver: Driver) -> None:
        self._fitting = fitting
        self._coordinator = coordinator
        self._config = plan.config
        self._allocation = allocation
        self._driver = driver
        self._watchdog = Watchdog(driver.note)
        self._request = describe_workers(plan.config.cluster.worker_range[0], allocation.per_worker)
        self._stop_deadline: StopDeadline | None = None
        self._attempt: str | None = None
        self._told_of_waiting_at = time.monotonic()

    def wait_for_outcome(self) -> Any:
        """The result or the exception that a worker reports. Raises if the run ends without either."""
        if not self._allocation.fits_now:
            self._driver.note(f"Waiting for the autoscaler to add nodes for {self._request}.")
        poll: Future | None = None
        while True:
            stopping = self._driver.stop_requested()
            if stopping:
                self._check_stop_deadline()
            if poll is None:
                # Looked at before the poll, so that an outcome reported just before the end is not missed.
                fit_has_ended = bool(wait([self._fitting], timeout=0.3).done)
                poll = self._coordinator.poll.remote(stopping).future()
            if not wait([poll], timeout=1).done:  # the coordinator can freeze too
                continue
            status: RunStatus = poll.result()
            poll = None
            self._watchdog.record(status.heartbeats)
            for event in status.events:
                self._driver.emit(event)
            if status.outcome is not None:
                return status.outcome
            self._check_workers(stopping, fit_has_ended)
            self._follow_placement(status, stopping)

    def _check_stop_deadline(self) -> None:
        if self._stop_deadline is None:
            checkpoints = RunFolder.of(self._config).checkpoint(0).parent if self._driver.has_folder else None
            self._stop_deadline = StopDeadline(checkpoints)
        if self._stop_deadline.has_passed():
            raise Interrupted("Stopped without saving: the workers made no progress with a checkpoint.")

    def _check_workers(self, stopping: bool, fit_has_ended: bool) -> None:
        """Raise if workers are lost that will not be replaced."""
        killed_frozen_worker = self._watchdog.check(stopping)
        if stopping and (killed_frozen_worker or fit_has_ended):
            raise Interrupted("Stopped without saving: a worker was lost.")
        if fit_has_ended:
            raise WorkersLost(
                f"Ray Train gave up, with cluster.max_failures={self._config.cluster.max_failures}. Repeat the command "
                f"to resume. The last failure: {self._fitting.exception()}"
            )

    def _follow_placement(self, status: RunStatus, stopping: bool) -> None:
        """Tell the user of new workers and of a long wait for room. A run without workers stops at once."""
        if self._attempt is not None and status.attempt != self._attempt:
            self._driver.note("Ray Train has started new workers: one was lost, or the cluster changed size.")
        self._attempt = status.attempt
        waiting = status.silent_seconds > _QUIET_SECONDS and not self._watchdog.knows_workers
        if stopping and (self._attempt is None or waiting):
            raise Interrupted("Stopped while waiting for workers.")
        if waiting and time.monotonic() - self._told_of_waiting_at > _QUIET_SECONDS:
            available = ray.available_resources()
            free = describe({name: available.get(name, 0) for name in self._allocation.per_worker})
            self._driver.note(f"Waiting for room for {self._request}. Free now: {free}.")
            self._told_of_waiting_at = time.monotonic()
