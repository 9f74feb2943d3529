"""The actor between a run's driver and its workers. It deals out the data, and carries events and the stop flag.

It lives on the driver's node, so it outlives any worker, and it never imports torch.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import ray

from rayrec.cluster.pipeline import ReaderPool
from rayrec.data.batches import Position
from rayrec.data.blocks import read_group
from rayrec.data.loader import remaining_groups
from rayrec.data.source import Source
from rayrec.errors import Interrupted, PeerLost


class StreamKey(NamedTuple):
    attempt: str
    name: str
    serial: int  # how many times this attempt has opened the source before
    start: Position
    num_ranks: int


class News(NamedTuple):
    events: list[dict[str, Any]]
    outcome: Any  # a result or an exception, once there is one
    attempt: str | None
    silent_seconds: float  # since a worker last reported; live ones do so every second


class _Stream:
    """One Ray Data execution. It yields each block's pieces rank by rank, and only references pass through here."""

    def __init__(self, references: Generator[ray.ObjectRef, None, None], num_ranks: int) -> None:
        self._references, self._lock = references, threading.Lock()
        self._queues: list[deque[ray.ObjectRef]] = [deque() for _ in range(num_ranks)]
        self._error: Exception | None = None
        self.open_ranks = set(range(num_ranks))

    def next(self, rank: int) -> list[ray.ObjectRef]:
        if not self._queues[rank]:
            with self._lock:
                if not self._queues[rank]:
                    self._deal()
        return [self._queues[rank].popleft()] if self._queues[rank] else []

    def read_ahead(self) -> None:
        with self._lock, suppress(Exception):  # an error is kept for the ranks
            if not any(self._queues):
                self._deal()

    def close(self) -> None:
        with self._lock:
            self._references.close()

    def _deal(self) -> None:
        if self._error:  # every rank must meet it, and none mistake it for the end of the data
            raise self._error
        try:
            shards = list(islice(self._references, len(self._queues)))
        except Exception as error:
            self._error = error
            raise
        for queue, shard in zip(self._queues, shards, strict=False):
            queue.append(shard)


class Coordinator:
    def __init__(self, sources: Mapping[str, Source], readers: ReaderPool) -> None:
        self._sources, self._readers = sources, readers
        self._lock = threading.Lock()
        self._streams: dict[StreamKey, _Stream] = {}
        self._prepared: dict[tuple[str, Position, int], _Stream] = {}
        self._events: list[dict[str, Any]] = []
        self._outcome: Any = None
        self._attempt: str | None = None
        self._controller: Any = None
        self._stopping = False
        self._heard_at = time.monotonic()

    def prepare(self, name: str, start: Position, num_ranks: int) -> None:
        """Start reading what the workers are expected to ask for, while they are still starting."""
        with self._lock:
            stream = self._prepared[name, start, num_ranks] = self._open(name, start, num_ranks)
        stream.read_ahead()

    def begin_attempt(self, attempt: str) -> None:
        with self._lock:
            self._attempt, stale, self._streams = attempt, self._streams, {}
        _close_later(stale.values())

    def next_shard(self, key: StreamKey, rank: int) -> list[ray.ObjectRef]:
        """One reference, or none at the end of the epoch."""
        with self._lock:
            if key.attempt != self._attempt:
                raise PeerLost("Newer workers have taken over.")
            if key not in self._streams:
                wanted = (key.name, key.start, key.num_ranks)
                self._streams[key] = self._prepared.pop(wanted) if wanted in self._prepared else self._open(*wanted)
                _close_later(self._prepared.values())
                self._prepared = {}
            stream = self._streams[key]
        return stream.next(rank)

    def close_stream(self, key: StreamKey, rank: int) -> None:
        with self._lock:
            if (stream := self._streams.get(key)) is None:
                return
            stream.open_ranks.discard(rank)
            if stream.open_ranks:
                return
            del self._streams[key]
        stream.close()

    def report(self, events: list[dict[str, Any]], outcome: Any = None) -> tuple[bool, bool]:
        """For workers. Returns whether to save and stop, and whether the run is over. The first outcome stands."""
        with self._lock:
            self._events += events
            self._heard_at = time.monotonic()
            self._outcome = outcome if self._outcome is None else self._outcome
            return self._stopping, self._outcome is not None

    def news(self, stopping: bool) -> News:
        """For the driver."""
        with self._lock:
            self._stopping = stopping
            events, self._events = self._events, []
            return News(events, self._outcome, self._attempt, time.monotonic() - self._heard_at)

    def set_controller(self, controller: Any) -> None:
        self._controller = controller

    def finish(self) -> Any:
        """Tell the workers that the run is over. Returns Ray Train's controller, if it has started."""
        self.report([], Interrupted())
        return self._controller

    def _open(self, name: str, start: Position, num_ranks: int) -> _Stream:
        groups = remaining_groups(self._sources[name], start)
        work = [partial(read_group, group, num_ranks, first_block) for group, first_block in groups]
        return _Stream(self._readers.run(work), num_ranks)


def _close_later(streams: Iterable[_Stream]) -> None:
    for stream in streams:
        threading.Thread(target=stream.close, daemon=True).start()
