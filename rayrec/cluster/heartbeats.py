"""Noticing frozen or hung worker processes and killing them, after which Ray replaces them like any lost ones.

Silence alone proves nothing, since a healthy worker sends no heartbeat while a long call holds Python's lock. So a
task on the silent worker's node looks at its process, and kills it only if that does not run at all.

Hung workers go on beating, but all of them report that they wait (see `rayrec.runtime.waiting`).
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster.background import in_background

BEAT_SECONDS = 2.0
SILENT_SECONDS = 20.0  # after which a worker's process is examined
SILENT_SECONDS_WHEN_STOPPING = 5.0
STUCK_SECONDS = 600.0  # after which a silent process is killed even though it runs
HUNG_SECONDS = 300.0  # for which all workers of a run must have waited at once
_TELL_USER_SECONDS = 90.0  # after which the user hears of a silent process that runs
_EXAMINE_SECONDS = 3.0

Finding = Literal["running", "killed", "gone"]
"""What came of examining a silent process."""


@dataclass(frozen=True)
class WorkerProcess:
    """A process on some node of the cluster."""

    node_id: str
    host: str
    pid: int
    created: float  # tells it from a later process with the same pid

    @classmethod
    def current(cls) -> "WorkerProcess":
        node_id = ray.get_runtime_context().get_node_id()
        return cls(node_id, ray.util.get_node_ip_address(), os.getpid(), psutil.Process().create_time())


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life from a process."""

    name: str  # as the user knows it: "Worker 1", "Trial 007"
    process: WorkerProcess
    waited_seconds: float = 0  # for its peers or its GPU, without a break


class HeartbeatSender:
    """A thread that sends heartbeats for the rest of the process's life, or until `stop`."""

    def __init__(
        self, name: str, send: Callable[[Heartbeat], ray.ObjectRef], waited_seconds: Callable[[], float] = lambda: 0
    ) -> None:
        self._name = name
        self._process = WorkerProcess.current()
        self._waited_seconds = waited_seconds
        self._send = send
        self._stopped = threading.Event()
        in_background(self._keep_beating)

    def stop(self) -> None:
        self._stopped.set()

    def _keep_beating(self) -> None:
        with suppress(ray.exceptions.RayError):  # the listener ends with its run
            while not self._stopped.is_set():
                ray.get(self._send(Heartbeat(self._name, self._process, self._waited_seconds())))
                self._stopped.wait(BEAT_SECONDS)


class HeartbeatInbox:
    """An actor that collects heartbeats, for processes that have no other way to their driver."""

    def __init__(self) -> None:
        self._beats: list[Heartbeat] = []

    def put(self, beat: Heartbeat) -> None:
        self._beats.append(beat)

    def take(self) -> list[Heartbeat]:
        beats, self._beats = self._beats, []
        return beats


def kill_if_frozen(worker: WorkerProcess, even_if_running: bool) -> Finding:
    """Kill the worker's process if none of its threads runs. This must be called on the worker's node."""
    try:
        process = psutil.Process(worker.pid)
        # The time of creation is derived from the time of boot, which moves when the clock is set.
        if abs(process.create_time() - worker.created) > 2 or process.status() == psutil.STATUS_ZOMBIE:
            return "gone"
        if not even_if_running and _shows_life(process):
            return "running"
        process.kill()
    except psutil.NoSuchProcess:
        return "gone"
    return "killed"


def _shows_life(process: psutil.Process) -> bool:
    """Whether any thread runs, or on a crowded machine waits for its turn. Ray's own do, unless all are frozen."""
    threads = []
    for thread in process.threads():
        with suppress(psutil.Error):  # only Linux lets a thread be looked at like a process
            threads.append(psutil.Process(thread.id))

    def progress() -> tuple[object, ...]:
        """Counters that grow while the process runs. CPU time alone is too coarse for an idle one."""
        return process.cpu_times(), *(thread.num_ctx_switches() for thread in threads)

    with suppress(psutil.NoSuchProcess):  # a thread that ends has run
        before = progress()
        time.sleep(_EXAMINE_SECONDS)
        return progress() != before or any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
    return True


def _examine_on_its_node(worker: WorkerProcess, even_if_running: bool) -> Future:
    its_node = NodeAffinitySchedulingStrategy(worker.node_id, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=its_node)(kill_if_frozen)
    return task.remote(worker, even_if_running).future()


@dataclass
class _WatchedProcess:
    name: str
    last_heartbeat_at: float
    waited_seconds: float
    examined_at: float = 0
    examination: Future | None = None
    user_was_told: bool = False


class Watchdog:
    """Keeps the time of each process's last heartbeat, on the driver, and has the silent ones examined.

    `one_run` says that the processes are the workers of one run, which may wait for each other, rather than trials.
    """

    def __init__(
        self,
        note: Callable[[str], None],
        examine: Callable[[WorkerProcess, bool], Future] = _examine_on_its_node,
        clock: Callable[[], float] = time.monotonic,
        one_run: bool = True,
    ) -> None:
        self._one_run = one_run
        self._note = note
        self._examine = examine
        self._clock = clock
        self._watched: dict[WorkerProcess, _WatchedProcess] = {}
        self._killed_as_hung: dict[WorkerProcess, Future] = {}

    @property
    def knows_workers(self) -> bool:
        return bool(self._watched)

    def record(self, beats: Iterable[Heartbeat]) -> None:
        for beat in beats:
            if beat.process not in self._killed_as_hung:  # whose last heartbeats may still be on their way
                self._watched[beat.process] = _WatchedProcess(beat.name, self._clock(), beat.waited_seconds)

    def check(self, stopping: bool = False) -> bool:
        """Examine the silent processes, without waiting for the findings. Returns whether one has been killed."""
        now = self._clock()
        killed = self._kill_hung()
        allowed = SILENT_SECONDS_WHEN_STOPPING if stopping else SILENT_SECONDS
        for process, watched in list(self._watched.items()):
            if watched.examination is None:
                if now - max(watched.last_heartbeat_at, watched.examined_at) > allowed:
                    # Only after an earlier examination: the driver itself may have been suspended for that long.
                    stuck = watched.examined_at - watched.last_heartbeat_at > STUCK_SECONDS and watched.user_was_told
                    watched.examination = self._examine(process, stuck)
            elif watched.examination.done():
                # An examination fails if the node is gone, which Ray notices by itself.
                finding: Finding = "gone" if watched.examination.exception() else watched.examination.result()
                self._conclude(process, finding)
                killed |= finding == "killed"
        return killed

    def _kill_hung(self) -> bool:
        """Have the processes killed that wait with nobody left to end their wait. Returns whether there are any."""
        hung = [process for process, watched in self._watched.items() if watched.waited_seconds > HUNG_SECONDS]
        if not hung or (self._one_run and len(hung) < len(self._watched)):
            return False
        names = [self._watched.pop(process).name for process in hung]
        for process in hung:
            self._killed_as_hung[process] = self._examine(process, True)
        who = "Every worker" if self._one_run else ", ".join(names)
        self._note(
            f"{who} has waited {HUNG_SECONDS / 60:.0f} minutes for a collective or a GPU that hangs, and is killed. "
            "That counts against cluster.max_failures."
        )
        return True

    def _conclude(self, process: WorkerProcess, finding: Finding) -> None:
        """Act on a finished examination: forget a process that has ended, and tell the user what matters."""
        watched = self._watched[process]
        watched.examination = None
        watched.examined_at = self._clock()
        seconds = watched.examined_at - watched.last_heartbeat_at
        silence = f"{watched.name} (process {process.pid} on {process.host}) has been silent for {seconds:.0f} s"
        if finding != "running":
            del self._watched[process]
        if finding == "killed":
            self._note(f"{silence} and is frozen. It was killed, and counts against cluster.max_failures.")
        elif finding == "running" and seconds > _TELL_USER_SECONDS and not watched.user_was_told:
            watched.user_was_told = True
            self._note(f"{silence}, but still runs. It is replaced after {STUCK_SECONDS / 60:.0f} silent minutes.")
