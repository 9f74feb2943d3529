"""How many rows a second the feed deals to 64 ranks on eight nodes, with stand-ins for the parsing and the training.

These are real: Ray, on this machine; the coordinator; a source of Criteo's shape at default settings, and its split
groups; Ray Data and its reading tasks; the parcels in the object store; and each rank's process with its `RayLoader`.

These are stood in for, since one small machine cannot do the work of eight large ones:

- A reader parses and shuffles nothing. Its blocks have the true number of rows, of one byte where Criteo has about 170.
- The pool is sized for eight nodes with 8 GPUs, 96 CPUs and Ray's largest default object store, so a task reads as many
  blocks as it would there. Only a few readers run at once, each with the part of the store that it would have there.
- A rank counts the rows of its shards and trains on nothing. No byte crosses a network.

The first row of the result is the rate by the clock, with the coordinator, the readers and all 64 ranks sharing this
machine's cores. The second is the rate at which the coordinator's process, with Ray's threads in it, would fill a core.
"""

import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import ray

from rayrec.cluster.connection import connected
from rayrec.cluster.coordinator import Coordinator
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.nodes import Resources
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.ray_loader import RayLoader
from rayrec.cluster.reader_sizing import BesideWorkers, PoolSize
from rayrec.data.batches import Position
from rayrec.data.blocks import Block, BlockShard
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import NOMINAL_ROW_BYTES
from rayrec.data.rows import Rows, count_rows
from rayrec.data.source import Source, SplitGroup

PLACEMENT = (8,) * 8
RANKS = sum(PLACEMENT)
NODE = {"CPU": 96, "GPU": 8, "object_store_memory": 200e9}
PER_WORKER = {"CPU": 3, "GPU": 1}
READERS = 8
BLOCK_ROWS = DataConfig().block_bytes // NOMINAL_ROW_BYTES
EPOCH_BLOCKS = {"warm-up": 512, "timed": 8192}


class Rates(NamedTuple):
    """Rows for each second of the clock, and for each second of the coordinator's CPU time."""

    sustained: float
    ceiling: float


class UnreadBlock(Block):
    """A block whose rows are made when they are asked for."""

    def rows_of(self, ranks: range, num_ranks: int) -> Rows:
        count = sum(len(range(rank, self.header.block_rows, num_ranks)) for rank in ranks)
        return {"row": np.zeros(count, np.uint8)}


def read_nothing(group: SplitGroup, first_block: int) -> Iterator[Block]:
    header = BlockShard(group.epoch, group.number, 0, group.nbytes // NOMINAL_ROW_BYTES, group.epoch_span, [], {})
    yield UnreadBlock(header, {}, np.zeros(0))


def few_readers(nodes: list[Resources]) -> PoolSize:
    there = BesideWorkers(PER_WORKER, (RANKS, RANKS))([NODE] * len(PLACEMENT))
    return PoolSize(READERS, 0.1, there.store_bytes * READERS / there.readers)


class TimedCoordinator(Coordinator):
    def cpu_seconds(self) -> float:
        return time.process_time()


class Rank:
    def __init__(self, coordinator: Any, rank: int) -> None:
        self._loader = RayLoader(coordinator, "benchmark", rank, PLACEMENT)

    def count_epoch(self, name: str) -> int:
        return sum(count_rows(shard.rows) for shard in self._loader.shards(name, Position()))


def feed_one_epoch(coordinator: Any, ranks: list[Any], name: str) -> Rates:
    cpu_before = ray.get(coordinator.cpu_seconds.remote())
    start = time.perf_counter()
    rows = sum(ray.get([rank.count_epoch.remote(name) for rank in ranks]))
    seconds = time.perf_counter() - start
    assert rows == EPOCH_BLOCKS[name] * BLOCK_ROWS, rows
    return Rates(rows / seconds, rows / (ray.get(coordinator.cpu_seconds.remote()) - cpu_before))


def main(rounds: int) -> None:
    # Imported here, so that the 64 processes of the ranks start sooner.
    from rayrec.tasks.features.encoder import ClickEncoder, ClickFeatures

    config = DataConfig()
    encoder = ClickEncoder(ClickFeatures())
    sources = {
        name: Source([f"synthetic:{blocks * BLOCK_ROWS}"], encoder, config, 0) for name, blocks in EPOCH_BLOCKS.items()
    }
    # Ray ends idle processes beyond one for each core, and would spend the benchmark starting new ones.
    with environment_variables({"RAY_idle_worker_killing_time_threshold_ms": "600000"}), connected("local"):
        actor_class = ray.remote(num_cpus=0, max_concurrency=4 * RANKS + 8)(TimedCoordinator)
        coordinator = actor_class.remote(sources, ReaderPool(few_readers, config.block_bytes), read_nothing)
        ray.get(coordinator.begin_attempt.remote("benchmark"))
        rank_class = ray.remote(num_cpus=0)(Rank)
        ranks = [rank_class.remote(coordinator, rank) for rank in range(RANKS)]
        feed_one_epoch(coordinator, ranks, "warm-up")
        epochs = [feed_one_epoch(coordinator, ranks, "timed") for _ in range(rounds)]
    for what, rates in (
        (f"The feed to {RANKS} stand-in ranks, sustained on this machine", [each.sustained for each in epochs]),
        ("The same, as far as the coordinator's CPU time allows", [each.ceiling for each in epochs]),
    ):
        print(f"| {what} | {statistics.median(rates):,.0f} rows/s | | |", flush=True)
