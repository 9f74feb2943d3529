"""The actor between a run's driver and its workers. It deals out the data, and carries events and the stop flag.

It lives on the driver's node, so it outlives any worker, and it never imports torch. It stands in for Ray Data's
`streaming_split`, which deals blocks by arrival, so that a batch would depend on timing and on the number of workers.
"""

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ray

from rayrec.cluster.dealing import Dealer, Placement, ReadBlocks, Rounds, reading_work
from rayrec.cluster.heartbeats import Heartbeat
from rayrec.cluster.pipeline import ReaderPool
from rayrec.data.batches import Position
from rayrec.data.blocks import read_blocks
from rayrec.data.loader import remaining_groups
from rayrec.data.source import Source
from rayrec.errors import Interrupted, PeerLost


class StreamKey(NamedTuple):
    """Names one pass over a source, in the same way on every rank."""

    attempt: str  # names one set of workers; Ray Train starts another after a failure or a resize
    name: str  # of the source
    serial: int  # how many times this attempt has opened the source before
    start: Position
    placement: Placement


class RunStatus(NamedTuple):
    """What the driver learns each time it polls."""

    events: list[Any]  # the loop's, since the last poll
    heartbeats: list[Heartbeat]
    outcome: Any  # a result or an exception, once there is one
    attempt: str | None
    silent_seconds: float  # since a worker last reported; live ones do so every second


class Instructions(NamedTuple):
    """What a worker learns each time it reports."""

    save_and_stop: bool
    run_is_over: bool


class Coordinator:
    """The actor's state. Its methods run in several threads at once."""

    def __init__(self, sources: Mapping[str, Source], readers: ReaderPool, read: ReadBlocks = read_blocks) -> None:
        self._sources = sources
        self._readers = readers
        self._read = read
        self._lock = threading.Lock()
        self._streams: dict[StreamKey, Dealer] = {}
        self._prefetched: dict[tuple[str, Position, Placement], Dealer] = {}
        self._events: list[Any] = []
        self._heartbeats: list[Heartbeat] = []
        self._outcome: Any = None
        self._has_outcome = threading.Event()
        self._attempt: str | None = None
        self._controller: Any = None
        self._stopping = False
        self._last_report_at = time.monotonic()

    def prefetch(self, name: str, start: Position, placement: Placement) -> None:
        """Start reading what the workers are expected to ask for, while they are still starting."""
        with self._lock:
            stream = self._prefetched[name, start, placement] = self._open(name, start, placement)
        stream.wait_for_parcel(rank=0)

    def begin_attempt(self, attempt: str) -> None:
        """Serve a new set of workers from now on, and close the streams of the set before."""
        with self._lock:
            self._attempt = attempt
            stale, self._streams = self._streams, {}
        _close_later(stale.values())

    def next_parcels(self, key: StreamKey, rank: int) -> list[ray.ObjectRef]:
        """References to the rank's next parcels, or none at the end of the epoch."""
        with self._lock:
            if key.attempt != self._attempt:
                raise PeerLost("Newer workers have taken over.")
            if key not in self._streams:
                wanted = (key.name, key.start, key.placement)
                prefetched = self._prefetched.pop(wanted, None)
                self._streams[key] = prefetched or self._open(*wanted)
                _close_later(self._prefetched.values())
                self._prefetched = {}
            stream = self._streams[key]
        try:
            return stream.next(rank)
        except Interrupted:
            raise PeerLost("Newer workers have taken over.") from None

    def close_stream(self, key: StreamKey, rank: int) -> None:
        """Note that a rank has left a stream. Its execution ends when the last one has."""
        with self._lock:
            if (stream := self._streams.get(key)) is None:
                return
            stream.open_ranks.discard(rank)
            if stream.open_ranks:
                return
            del self._streams[key]
        stream.close()

    def report(self, events: list[Any], outcome: Any = None) -> Instructions:
        """Take a worker's events and, if it has one, the run's outcome. The first outcome stands."""
        with self._lock:
            self._events += events
            self._last_report_at = time.monotonic()
            if self._outcome is None and outcome is not None:
                self._outcome = outcome
                self._has_outcome.set()
            return Instructions(self._stopping, run_is_over=self._outcome is not None)

    def add_heartbeat(self, heartbeat: Heartbeat) -> None:
        with self._lock:
            self._heartbeats.append(heartbeat)
            self._last_report_at = time.monotonic()

    def poll(self, stopping: bool, seconds: float = 0) -> RunStatus:
        """Take the driver's wish to stop. After `seconds`, or at the outcome, give it what has been reported."""
        self._stopping = stopping
        self._has_outcome.wait(seconds)
        with self._lock:
            events, self._events = self._events, []
            heartbeats, self._heartbeats = self._heartbeats, []
            silent_seconds = time.monotonic() - self._last_report_at
            return RunStatus(events, heartbeats, self._outcome, self._attempt, silent_seconds)

    def set_controller(self, controller: Any) -> None:
        """Keep the handle of Ray Train's controller, so that the driver can end a run that still waits for workers."""
        self._controller = controller

    def finish(self) -> Any:
        """Tell the workers that the run is over. Returns Ray Train's controller, if it has started."""
        self.report([], Interrupted())
        return self._controller

    def _open(self, name: str, start: Position, placement: Placement) -> Dealer:
        groups = remaining_groups(self._sources[name], start)
        input_bytes = sum(group.nbytes for group, _ in groups)
        rounds = Rounds.of(sum(placement), self._readers.size(), self._readers.block_bytes, input_bytes)
        work = reading_work(groups, placement, rounds.blocks, self._read)
        return Dealer(self._readers.run(work, rounds.blocks, len(placement)), placement, rounds.per_call)


def _close_later(streams: Iterable[Dealer]) -> None:
    """Close streams without waiting, since each has its tasks to end."""
    for stream in streams:
        threading.Thread(target=stream.close, daemon=True).start()
