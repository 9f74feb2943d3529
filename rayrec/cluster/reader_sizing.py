"""How many reading tasks run at once and what each reserves, as rules that are applied again as the cluster changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rayrec.cluster.nodes import Resources, capacity, reservable, total

_READERS_PER_WORKER = 8
_STORE_FRACTION = 0.5  # of the object store, for the waiting results of all pools together


class PoolSize(NamedTuple):
    """What one pool of reading tasks may use."""

    readers: int
    """How many tasks run at once."""
    cpus: float
    """What each reserves."""
    store_bytes: float
    """How much of the object store may hold results that were read ahead of their turn."""
    cpus_to_ask_for: int = 0
    """If the readers cannot keep up, an autoscaler is asked for this many CPUs beside those of the workers."""


SizingRule = Callable[[list[Resources]], PoolSize]
"""Gives the size of a pool on these nodes."""


@dataclass(frozen=True)
class FixedReaders:
    """The rule that keeps the number of readers whatever the cluster does."""

    readers: int
    cpus: float

    def __call__(self, nodes: list[Resources]) -> PoolSize:
        return PoolSize(self.readers, self.cpus, _store_bytes(nodes, pools=2))


@dataclass(frozen=True)
class WholeCluster:
    """The rule for preparing and scoring: a reader for each CPU, or for as many CPUs as come with `memory` bytes."""

    memory: int = 0

    def __call__(self, nodes: list[Resources]) -> PoolSize:
        cpus_for_memory = math.ceil(total(nodes, "CPU") * self.memory / (total(nodes, "memory") or math.inf))
        largest_node = max((int(node.get("CPU", 0)) for node in nodes), default=0)
        cpus = max(1, min(cpus_for_memory, largest_node))
        # Even where none fits there is one, since a task that waits makes an autoscaler add a node.
        return PoolSize(max(1, capacity(nodes, {"CPU": cpus})), cpus, _store_bytes(nodes, pools=2))


@dataclass(frozen=True)
class BesideWorkers:
    """The rule for each source of a run: its readers get the CPUs that the workers leave, up to 8 for each worker."""

    per_worker: Resources
    worker_range: tuple[int, int]
    """The fewest and the most workers, of all runs together."""
    streams: int = 1
    """The number of sources that a run trains on."""
    readers: int | None = None
    """The user's `cluster.readers`."""
    growing: bool = False
    """Whether the cluster autoscales."""
    runs: int = 1
    """How many runs share the cluster, as the trials of a sweep do."""

    def __call__(self, nodes: list[Resources]) -> PoolSize:
        fewest, most = self.worker_range
        workers = min(most, capacity(nodes, self.per_worker))
        if workers < fewest:  # the nodes that they wait for are of unknown size, and readers must leave them room
            spare_cpus: float = most
        else:
            spare_cpus = max(0, total(nodes, "CPU") - self.per_worker["CPU"] * workers)
        most_readers = self.readers or _READERS_PER_WORKER * most // self.runs
        readers = self.readers or max(1, min(int(spare_cpus) // self.runs, most_readers))
        # Training's readers hold their CPUs while they wait for it, so validation's must fit beside them.
        pools = (self.streams + 1) * self.runs
        cpus = reservable(min(1, spare_cpus / (pools * readers + 1)))
        cpus_to_ask_for = 0
        if self.growing and spare_cpus < most_readers * self.runs:
            # At most twice as many, since an autoscaler drops a request that it cannot meet whole.
            cpus_to_ask_for = min(most_readers, max(2, math.ceil(2 * spare_cpus / self.runs)))
        return PoolSize(readers, cpus, _store_bytes(nodes, pools), cpus_to_ask_for)


def _store_bytes(nodes: list[Resources], pools: int) -> float:
    """One pool's part of the object stores of the nodes that can read."""
    return _STORE_FRACTION * total([node for node in nodes if node.get("CPU")], "object_store_memory") / pools
