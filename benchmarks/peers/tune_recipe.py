"""The usual sweep: Ray Tune with ASHA, and a TorchTrainer for each trial that reads and hashes the data again.

python -m benchmarks.peers.tune_recipe SPEC.json, where SPEC has train, valid, steps, batch, table_rows and trials.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray
import torch
from ray import train, tune
from ray.train.torch import TorchTrainer, prepare_model
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler
from sklearn.metrics import roc_auc_score

from benchmarks.peers.ray_recipe import DLRM, make_step, read


def train_loop(config: dict[str, Any]) -> None:
    torch.set_flush_denormal(True)
    model = prepare_model(DLRM(config["table_rows"], config["model.bottom_mlp"], config["model.top_mlp"]))
    step = make_step(model, config["optimizer.lr"], config["embeddings.optimizer.lr"])
    quarters_by_step = {-(-config["steps"] * quarters // 4): quarters for quarters in (1, 2, 4)}
    for number, batch in enumerate(train.get_dataset_shard("train").iter_torch_batches(batch_size=config["batch"]), 1):
        step(batch)
        if number in quarters_by_step:
            with torch.no_grad():
                batches = list(train.get_dataset_shard("valid").iter_torch_batches(batch_size=4096))
                scores = torch.cat([model(each["dense"], each["ids"]) for each in batches])
            auc = roc_auc_score(torch.cat([each["label"] for each in batches]), scores)
            train.report({"auc": auc, "quarters": quarters_by_step[number]})


def run_trial(config: dict[str, Any]) -> None:
    config = config["spec"] | config["values"]
    TorchTrainer(
        train_loop,
        train_loop_config=config,
        datasets={name: read(config[name], config["table_rows"]) for name in ("train", "valid")},
        scaling_config=train.ScalingConfig(num_workers=1),
        run_config=train.RunConfig(
            name=tune.get_context().get_trial_id(), storage_path=config["scratch"], callbacks=[TuneReportCallback()]
        ),
    ).fit()


if __name__ == "__main__":
    spec = json.loads(Path(sys.argv[1]).read_text())
    ray.init()
    with tempfile.TemporaryDirectory() as scratch:
        results = tune.Tuner(
            tune.with_resources(run_trial, {"CPU": 0, "memory": 2**20}),  # on two cores, any CPU here starves Ray Data
            param_space={"values": tune.grid_search(spec.pop("trials")), "spec": spec | {"scratch": scratch}},
            tune_config=tune.TuneConfig(
                scheduler=ASHAScheduler("quarters", "auc", "max", max_t=4, grace_period=1, reduction_factor=2),
                # More would hold every CPU, and Ray Data would never run.
                max_concurrent_trials=max(1, int(ray.cluster_resources()["CPU"]) // 2),
            ),
            run_config=tune.RunConfig(storage_path=scratch),
        ).fit()
        if results.errors:
            raise results.errors[0]
        print("RESULT", [result.metrics["quarters"] for result in results])
