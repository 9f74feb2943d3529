"""A hand-made Ray script: Ray Data tasks read and hash with Polars, and a TorchTrainer trains TorchRec's DLRM.

python -m benchmarks.peers.ray_recipe FOLDER STEPS THREADS TABLE_ROWS... prints when its first step ended, its rows/s
after the warm-up, and its set-up. The first step is not compiled, which would delay it, and the others are.
"""

import json
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

BATCH, WARM_UP = 2048, 20
ARRAYS = ("label", "dense", "ids")


def read_file(batch: dict[str, np.ndarray], table_rows: list[int]) -> dict[str, np.ndarray]:
    from benchmarks.peers.polars_reader import read_shuffled
    from rayrec.kernels.allocator import keep_freed_memory

    keep_freed_memory()
    return dict(zip(ARRAYS, read_shuffled(Path(batch["item"][0]), table_rows), strict=True))


def train_loop(config: dict[str, Any]) -> None:
    batches = iter(ray.train.get_dataset_shard("train").iter_batches(batch_size=BATCH, prefetch_batches=4))
    import torch

    from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

    torch.set_flush_denormal(True)
    torch.set_num_threads(config["threads"])
    peer = TorchRecDLRM(config["table_rows"], 16, [64, 16], [128, 64], sgd=False)
    times = []
    for batch in islice(batches, config["steps"]):
        peer.step(*peer.prepare(*(batch[name] for name in ARRAYS)))
        times.append(time.time())
        peer.set_up = peer.set_up._replace(compiled=True)
    steady = (len(times) - WARM_UP - 1) * BATCH / (times[-1] - times[WARM_UP])
    Path(config["out"]).write_text(
        json.dumps({"first_step_at": times[0], "steady": steady, "set_up": str(peer.set_up)})
    )


if __name__ == "__main__":
    folder, steps, threads, *sizes = sys.argv[1:]
    os.environ["POLARS_MAX_THREADS"] = "1"  # a task has one CPU
    ray.init(address="local", include_dashboard=False)
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(map(int, sizes))
        files = sorted(map(str, Path(folder).iterdir()))
        names = ray.data.from_items(files, override_num_blocks=len(files))
        config = {"table_rows": rows, "steps": int(steps), "threads": int(threads), "out": os.path.join(scratch, "out")}
        TorchTrainer(
            train_loop,
            train_loop_config=config,
            datasets={"train": names.map_batches(read_file, batch_size=1, fn_kwargs={"table_rows": rows})},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=scratch),
        ).fit()
        print("RESULT", Path(config["out"]).read_text())
