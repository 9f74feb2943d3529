"""The usual Ray recipe: read_csv, map_batches with one xxhash call a cell, and 26 sparse nn.Embeddings.

python -m benchmarks.peers.ray_recipe FOLDER STEPS THREADS TABLE_ROWS... prints when its first step ended, and its
rows/s from step 20 on.
"""

import json
import os
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import torch
import xxhash
from pyarrow import csv
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]
BATCH, WARM_UP = 2048, 20


def encode(batch: dict[str, np.ndarray], table_rows: list[int]) -> dict[str, np.ndarray]:
    dense = np.stack([np.log1p(np.nan_to_num(batch[name]).clip(0)) for name in DENSE], axis=1)
    ids = [
        [xxhash.xxh32_intdigest(cell.encode()) % rows for cell in batch[name]]
        for name, rows in zip(SPARSE, table_rows, strict=True)
    ]
    return {"label": batch["label"], "dense": dense, "ids": np.array(ids, np.int64).T}


def read(folder: str, table_rows: list[int]) -> ray.data.Dataset:
    types = dict.fromkeys(["label", *DENSE], pa.float32()) | dict.fromkeys(SPARSE, pa.string())
    return ray.data.read_csv(
        folder,
        file_extensions=None,
        read_options=csv.ReadOptions(column_names=list(types)),
        parse_options=csv.ParseOptions(delimiter="\t"),
        convert_options=csv.ConvertOptions(column_types=types),
    ).map_batches(encode, batch_size=8192, fn_kwargs={"table_rows": table_rows})


def mlp(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    def __init__(self, table_rows: list[int], bottom: list[int], top: list[int]) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, bottom[-1], sparse=True) for rows in table_rows)
        for table in self.tables:
            nn.init.uniform_(table.weight, -0.05, 0.05)
        self.pairs = torch.tril_indices(27, 27, -1)
        self.bottom = mlp([len(DENSE), *bottom])
        self.top = nn.Sequential(mlp([bottom[-1] + self.pairs.shape[1], *top]), nn.Linear(top[-1], 1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        x = self.bottom(dense)
        vectors = torch.stack([x, *(table(ids[:, field]) for field, table in enumerate(self.tables))], dim=1)
        return self.top(torch.cat([x, (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]], dim=1)).squeeze(1)


def make_step(model: nn.Module, lr: float, table_lr: float) -> Any:
    dense = [value for name, value in model.named_parameters() if "tables" not in name]
    tables = [value for name, value in model.named_parameters() if "tables" in name]
    optimizers = [torch.optim.Adam(dense, lr), torch.optim.Adagrad(tables, table_lr)]

    def step(batch: dict[str, torch.Tensor]) -> None:
        nn.functional.binary_cross_entropy_with_logits(model(batch["dense"], batch["ids"]), batch["label"]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def train_loop(config: dict[str, Any]) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(config["threads"])
    step = make_step(prepare_model(DLRM(config["table_rows"], [64, 16], [128, 64])), 0.001, 0.02)
    times = []
    for batch in islice(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=BATCH), config["steps"]):
        step(batch)
        times.append(time.time())
    steady = (len(times) - WARM_UP - 1) * BATCH / (times[-1] - times[WARM_UP])
    Path(config["out"]).write_text(json.dumps({"first_step_at": times[0], "steady": steady}))


if __name__ == "__main__":
    folder, steps, threads, *sizes = sys.argv[1:]
    ray.init()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(map(int, sizes))
        config = {"table_rows": rows, "steps": int(steps), "threads": int(threads), "out": os.path.join(scratch, "out")}
        TorchTrainer(
            train_loop,
            train_loop_config=config,
            datasets={"train": read(folder, rows)},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=scratch),
        ).fit()
        print("RESULT", Path(config["out"]).read_text())
