"""A session model's step at ten million generated items against one at 100,000, and what each of two workers holds.

The model is that of `diginetica-fast` with the default mix of negatives, at a width of 32 so that the larger table and
its optimizer's state take 3.8 GB. Clicks follow Zipf's law.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import torch.distributed as dist

from benchmarks.common import medians, report, scratch_folder, seconds
from rayrec.config.loading import load_config
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.training.step import TrainStep

SMALL, LARGE = 100_000, 10_000_000
BATCH, STEPS = 512, 20


def generated_step(num_items: int, group: ProcessGroup) -> tuple[TrainStep, Callable[[], Rows]]:
    """A step over `num_items`, and a function that makes a rank's rows of a fresh batch."""
    random = np.random.default_rng(0)
    by_popularity = random.permutation(num_items).astype(np.int32)
    clicks = np.empty(num_items, np.int64)
    clicks[by_popularity] = num_items // np.arange(1, num_items + 1)
    vocabulary = Vocabulary(pa.array(np.arange(num_items)).cast(pa.string()), clicks, True)
    config = load_config("diginetica-fast", {"model.dim": 32, "model.popular_negatives": 0.5})
    random = np.random.default_rng(group.rank)

    def rows() -> Rows:
        lengths = random.integers(1, 8, BATCH // group.size)
        drawn = by_popularity[(num_items ** random.random((2, lengths.sum()))).astype(np.int64) - 1]
        return {"clicks": Ragged.of_lengths(lengths, drawn[0]), "targets": Ragged.of_lengths(lengths, drawn[1])}

    return TrainStep.fresh(config, group, config.build_task(vocabulary.to_arrays())), rows


def step_timer(num_items: int) -> Callable[[], float]:
    """A function that gives the milliseconds of a step."""
    (train_step, rows), numbers = generated_step(num_items, ProcessGroup()), count()

    def measure() -> float:
        batches = [rows() for _ in range(STEPS)]
        return 1000 / STEPS * seconds(lambda: [train_step.step(batch, next(numbers))() for batch in batches])

    measure()
    return measure


def worker_memory(rank: int, size: int, rendezvous: Path) -> dict[str, float]:
    """The megabytes of a worker's rows with their state, and of all that it holds for the catalogue after a step."""
    dist.init_process_group("gloo", f"file://{rendezvous}", world_size=size, rank=rank)
    group = ProcessGroup(rank, size)
    resident = []
    with computing(1):
        for num_items in (SMALL, LARGE):  # the first loads the code and the kernels
            train_step, rows = generated_step(num_items, group)
            arrays = train_step.network.tables.collections["items"].shard.store.arrays.values()
            for array in arrays:
                array.mul_(1)  # the system gives a page only when it is written, as a long run would do
            train_step.step(rows(), 0)()
            resident.append(psutil.Process().memory_info().rss)
    dist.destroy_process_group()
    return {"table": sum(array.nbytes for array in arrays) / 1e6, "all": (resident[1] - resident[0]) / 1e6}


def largest_worker(size: int) -> dict[str, float]:
    with scratch_folder() as scratch, ProcessPoolExecutor(size, multiprocessing.get_context("spawn")) as pool:
        held = list(pool.map(worker_memory, range(size), [size] * size, [scratch / "meet"] * size))
    return {name: max(worker[name] for worker in held) for name in held[0]}


def main(rounds: int) -> None:
    alone, shared = medians({"one": lambda: largest_worker(1), "two": lambda: largest_worker(2)}, rounds).values()
    report("Table of 10M items, in each of two workers", shared["table"], "one worker", alone["table"], "MB")
    report("All memory for 10M items, in each of two workers", shared["all"], "one worker", alone["all"], "MB")
    with computing():
        times = medians({"large": step_timer(LARGE), "small": step_timer(SMALL)}, rounds)
    report("Session step at 10M items", times["large"], "at 100,000", times["small"], "ms")
