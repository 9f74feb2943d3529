"""Compiling the kernels of a run's step while its private cluster starts.

After an install, a worker would spend most of its start on compiling. So another process meanwhile makes one step of
the same model on small tables and rows of zeros, and the worker finds those kernels in numba's cache. Nothing depends
on that process: whatever it has not compiled, the worker does.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rayrec.cluster import fork_server
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.formats.synthetic import generate
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.training.progress import telling_of_compilation
from rayrec.training.step import TrainStep

_MAX_BATCH_SIZE = 2048


@contextmanager
def rehearsing(config: Config) -> Iterator[None]:
    """Start the rehearsal when this process first compiles a kernel, which shows that the cache is cold."""
    is_due = fork_server.is_running()

    def start_once(_: str) -> None:
        nonlocal is_due
        if is_due:
            is_due = False
            stack.enter_context(fork_server.forked([__file__, json.dumps(step_settings(config))]))

    with ExitStack() as stack, telling_of_compilation(start_once):
        yield


def step_settings(config: Config) -> dict[str, Any]:
    """The settings that decide which kernels a step calls."""
    settings = config.as_dict()
    return {
        "model": settings["model"],
        "optimizer": settings["optimizer"],
        "embeddings.dim": config.embeddings.dim,
        "embeddings.optimizer": settings["embeddings"]["optimizer"],
        "train.precision": config.train.precision,
        "train.kernels": config.train.kernels,
        "train.batch_size": min(config.train.batch_size, _MAX_BATCH_SIZE),
    }


def rehearse(settings: dict[str, Any]) -> None:
    """Make one step with these settings on the default features. Raises UserError for a model that needs others."""
    config = load_config({"features.sparse.rows": 101}, settings)
    encoder = config.build_task().inputs.encoder()
    # Encoding real rows would compile the readers' kernels, which the driver is doing already.
    no_rows, _ = encoder.encode(generate(encoder.columns, 0, (0,)))
    rows = {name: np.zeros((config.train.batch_size, *empty.shape[1:]), empty.dtype) for name, empty in no_rows.items()}
    with computing(1, config.train.kernels):
        TrainStep.fresh(config, ProcessGroup()).step(rows, 0)


if __name__ == "__main__":
    rehearse(json.loads(sys.argv[1]))
