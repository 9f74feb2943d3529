"""How long a checkpoint to S3 holds training up, against a copy of as many bytes in memory.

It needs `minio` on the PATH, and free memory of a little over three times the checkpoint's size.
`python -m benchmarks.saving 200` takes a checkpoint of 200 MB instead of 4 GB.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks.common import report
from benchmarks.s3_server import s3_server
from rayrec.checkpoints import lock
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.saver import Saver
from rayrec.checkpoints.state import RunState
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.blocks import read_group
from rayrec.data.source import Source
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.training.step import TrainStep

_TABLES = 8
_DIM = 64
_BATCH_SIZE = 1024
_STORED_ROW_BYTES = 2 * (8 + 4 * _DIM)  # the weights and Adagrad's squares, each with the key


class Save(NamedTuple):
    """The times of one save, in seconds."""

    stall: float
    """Spent in the saver's calls, when no step can run."""
    in_flight: float
    mean_step: float
    """Of the steps that ran beside the upload."""


def config_for(megabytes: int, run_dir: str) -> Config:
    rows = megabytes * 10**6 // _STORED_ROW_BYTES // _TABLES
    return load_config(
        {
            "features.dense.columns": "I1..I13",
            "features.sparse": {"columns": f"C1..C{_TABLES}", "rows": rows},
            "embeddings": {"dim": _DIM, "optimizer.name": "adagrad"},
            "model": {"bottom_mlp": [128, _DIM], "top_mlp": [256, 128]},
            "train.batch_size": _BATCH_SIZE,
            "checkpoint.keep": 1,
            "run.dir": run_dir,
        }
    )


def seconds_of(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def save_while_training(saver: Saver, number: int, step: Callable[[], object]) -> Save:
    """Take a checkpoint and make steps until it is committed, with the calls that the training loop makes."""
    state = RunState(step=number).model_dump(mode="json")
    began = time.perf_counter()
    stall = seconds_of(lambda: saver.save(state, may_overlap=True))
    if not saver.in_flight:
        raise SystemExit("The copy does not fit in half of the free memory, so the checkpoint was written at once.")
    steps = []
    while saver.in_flight:
        steps.append(seconds_of(step))
        if saver.can_advance:
            stall += seconds_of(saver.advance)
    return Save(stall, time.perf_counter() - began, statistics.mean(steps))


def copy_seconds(num_bytes: int) -> float:
    """The time that NumPy takes to copy an array into new memory."""
    source = np.ones(num_bytes, np.uint8)
    copies = []  # so that freeing the copy is not timed
    return seconds_of(lambda: copies.append(source.copy()))


def main(rounds: int, megabytes: int = 4000) -> None:
    """`rounds` is the number of saves, of at most three, since each uploads the whole checkpoint."""
    with s3_server(delay=0.025) as server, computing(1, load_config("demo").train.kernels):
        config = config_for(megabytes, server.uri("run"))
        run = RunFolder.of(config)
        train_step = TrainStep.fresh(config, ProcessGroup())
        for tables in train_step.network.tables.collections.values():
            for array in tables.shard.store.arrays.values():
                array.add_(0)  # as after long training, every page is in memory
        source = Source([f"synthetic:{_BATCH_SIZE}"], train_step.task.inputs.encoder(), config.data, None)
        rows = next(iter(read_group(source.groups(0)[0], 1))).rows
        numbers = count()

        def step() -> None:
            train_step.step(rows, next(numbers))

        step_alone = statistics.median(seconds_of(step) for _ in range(50))
        with lock.hold(run.root, lambda: None), closing(Saver(train_step, 0, lambda: None)) as saver:
            copies, saves = [], []
            for number in range(min(rounds, 3)):
                # In turn, since a virtual machine's memory is several times slower if it was not in use just before.
                copies += [copy_seconds(megabytes * 10**6) for _ in range(3)]
                saves.append(save_while_training(saver, number + 1, step))
                print(f"  copies: {copies[-3:]}, stall: {saves[-1].stall}", file=sys.stderr)
            stored = sum(info.size or 0 for info in run.checkpoint(len(saves)).children().values())

    stall, in_flight, mean_step = map(statistics.median, zip(*saves, strict=True))
    copying = statistics.median(copies)
    what = f"{stored / 1e6:,.0f} MB checkpoint to S3"
    report(f"Stall for a {what}", 1000 * stall, "a copy in memory", 1000 * copying, "ms")
    report(f"Step during the {in_flight:.1f} s of a {what}", 1000 * mean_step, "no save", 1000 * step_alone, "ms")


if __name__ == "__main__":
    main(1, *map(int, sys.argv[1:]))
