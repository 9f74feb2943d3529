"""A hand-made sweep: Polars encodes the data once, and Ray Tune with ASHA trains TorchRec's DLRM in reused actors.

python -m benchmarks.peers.tune_recipe SPEC.json, where SPEC has train, valid, batch, table_rows and trials. Each trial
has one core. None is compiled, since that would take longer for each new shape than the trial does.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from benchmarks.peers.polars_reader import read_shuffled


def encoded(folder: str, table_rows: list[int]) -> list[np.ndarray]:
    parts = [read_shuffled(file, table_rows) for file in sorted(Path(folder).iterdir())]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def run_trial(config: dict[str, Any], spec: dict[str, Any], train: list[np.ndarray], valid: list[np.ndarray]) -> None:
    import torch
    from sklearn.metrics import roc_auc_score

    from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

    torch.set_flush_denormal(True)
    values, size = config["values"], spec["batch"]
    peer = TorchRecDLRM(spec["table_rows"], 16, values["model.bottom_mlp"], values["model.top_mlp"], sgd=False)
    peer.optimizer.param_groups[0]["lr"] = values["optimizer.lr"]
    for tables in peer.model.sparse_arch.embedding_bag_collection._emb_modules:
        tables._emb_module.set_learning_rate(values["embeddings.optimizer.lr"])
    starts = range(0, len(train[0]), size)
    quarters_by_step = {-(-len(starts) * quarters // 4): quarters for quarters in (1, 2, 4)}
    for number, start in enumerate(starts, 1):
        peer.step(*peer.prepare(*(array[start : start + size] for array in train)))
        if number in quarters_by_step:
            labels, dense, sparse = peer.prepare(*valid)
            with torch.no_grad():
                auc = roc_auc_score(labels, peer.model(dense, sparse).squeeze(1))
            tune.report({"auc": auc, "quarters": quarters_by_step[number]})


if __name__ == "__main__":
    spec = json.loads(Path(sys.argv[1]).read_text())
    data = {name: encoded(spec[name], spec["table_rows"]) for name in ("train", "valid")}
    ray.init(address="local", include_dashboard=False)
    with tempfile.TemporaryDirectory() as scratch:
        results = tune.Tuner(
            tune.with_parameters(run_trial, spec=spec, **data),
            param_space={"values": tune.grid_search(spec["trials"])},
            tune_config=tune.TuneConfig(
                scheduler=ASHAScheduler("quarters", "auc", "max", max_t=4, grace_period=1, reduction_factor=2),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        print("RESULT", [result.metrics["quarters"] for result in results])
