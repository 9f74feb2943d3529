"""What runs in each TorchTrainer worker."""

import os
import socket
import traceback
from collections import deque
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any
from uuid import uuid4

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from rayrec.cluster.background import in_background
from rayrec.cluster.dealing import placement_of
from rayrec.cluster.heartbeats import HeartbeatSender
from rayrec.cluster.ray_loader import RayLoader
from rayrec.cluster.resources import Allocation
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Interrupted, PeerLost, RunFailed, StorageOutage, UserError, with_outage_named
from rayrec.retries import stopping_on
from rayrec.runtime.cuda import require_cuda
from rayrec.runtime.gpu_faults import GpuFault, recognizing_gpu_faults
from rayrec.runtime.process import computing
from rayrec.runtime.waiting import WaitMeter
from rayrec.training.events import Event, NoteEvent
from rayrec.training.launch import WorkerJob
from rayrec.training.plan import Plan

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
# A peer may be decompressing its way to the position, or writing a table. The watchdog ends a hang much sooner.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)


class _BufferedReporter:
    """A worker's reporter on Ray. The loop only touches memory; another thread talks to the coordinator."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self.emit = self._events.append
        self.stopping = False

    def stop_requested(self) -> bool:
        return self.stopping

    def take(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]


def run_worker(job: WorkerJob, plan: Plan, allocation: Allocation, coordinator: Any) -> None:
    """Join the other workers, run `job`, and report its events and its outcome to the coordinator.

    Ray Train retries whatever this raises, so only a storage outage or a lost peer is raised, or a fault of the GPU.
    """
    context = ray.train.get_context()
    reporter = _BufferedReporter()
    rank, size = context.get_world_rank(), context.get_world_size()
    waits = WaitMeter()
    HeartbeatSender(f"Worker {rank}", coordinator.add_heartbeat.remote, waits.seconds)
    attempt, store = _rendezvous(coordinator, rank, size)

    @recognizing_gpu_faults()
    def work() -> Any:
        device = _device(allocation)
        waits.watch_this_thread(device)
        if store:
            _init_process_group(store, rank, size, device)
        group = ProcessGroup(rank, size, device, allocation.one_machine and context.get_local_world_size() == size)
        group.timeout = _COLLECTIVE_TIMEOUT
        placement = placement_of(group.all_gather(ray.get_runtime_context().get_node_id()))
        with computing(allocation.threads, plan.config.train.kernels):
            return job(plan, group, RayLoader(coordinator, attempt, rank, placement), reporter)

    # The loop gets a thread of its own, so that this one can leave it waiting for a peer that has failed.
    running = in_background(work)
    with stopping_on(reporter.stop_requested):
        while not wait([running], timeout=0.3 if rank == 0 else 1).done:
            instructions = ray.get(coordinator.report.remote(reporter.take()))
            reporter.stopping = instructions.save_and_stop
            if instructions.run_is_over:
                return
    if isinstance(outage := running.exception(), StorageOutage) and not reporter.stopping:
        if not ray.get(coordinator.report.remote(reporter.take())).run_is_over:
            raise outage
        return
    error = running.exception()
    if isinstance(error, GpuFault):
        reporter.emit(NoteEvent(kind="note", text=f"Worker {rank} on {ray.util.get_node_ip_address()}: {error}"))
    instructions = ray.get(coordinator.report.remote(reporter.take(), _outcome(running, rank)))
    if isinstance(error, PeerLost | GpuFault) and not instructions.run_is_over:
        raise error


def _outcome(finished: Future, rank: int) -> Any:
    """The result or exception with which this worker's job ends the run, or None if that is for another to say."""
    error = finished.exception()
    if error is None or isinstance(error, Interrupted):
        return (error or finished.result()) if rank == 0 else None
    if isinstance(error, Exception) and isinstance(named := with_outage_named(error), UserError):
        return named
    if isinstance(error, PeerLost | GpuFault):
        return None
    return RunFailed(f"Worker {rank} failed:\n{''.join(traceback.format_exception(error))}")


def _device(allocation: Allocation) -> torch.device:
    if not allocation.on_gpu:
        return torch.device("cpu")
    require_cuda(f"Ray gave a worker GPU {ray.get_gpu_ids()[0]} of {ray.util.get_node_ip_address()}, but its torch")
    from ray.train.torch import get_device

    torch.cuda.set_device(device := get_device())
    return device


def _rendezvous(coordinator: Any, rank: int, size: int) -> tuple[str, Any]:
    """Agree on a name for this set of workers, and open the store through which they find each other.

    The store listens on the node's own address alone. A single worker needs none.
    """
    attempt = uuid4().hex
    host = ray.util.get_node_ip_address()
    port = 0
    store = None
    if rank == 0:
        ray.get(coordinator.begin_attempt.remote(attempt))
    if size == 1:
        return attempt, None
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, size, True, _RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    attempt, host, port = broadcast_from_rank_zero((attempt, host, port))
    return attempt, store or dist.TCPStore(host, port, size, False, _RENDEZVOUS_TIMEOUT)


def _init_process_group(store: Any, rank: int, size: int, device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # Left alone, gloo goes by the host name, which often leads to an address that other nodes cannot reach.
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == ray.util.get_node_ip_address() for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    except RuntimeError as error:
        raise PeerLost(str(error)) from error
