"""Trials an hour of `criteo-sweep`, start-up included, against a hand-made sweep on Ray Tune."""

import json
import sys
from functools import partial

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, seconds
from benchmarks.plain_ray import on_loopback

PEER = "Tune with ASHA, reused actors, data encoded once by Polars, and TorchRec (fused, oneDNN)"
UNTUNED = {
    "optimizer.lr": 0.003,
    "embeddings.optimizer.lr": 0.15,
    "model.bottom_mlp": [128, 16],
    "model.top_mlp": [256],
}


def one_round(rows: int, valid_rows: int, batch: int, trials: int) -> dict[str, float]:
    """The seconds of each side, with an empty cache. The recipe is given the very values that rayrec tried."""
    data = {"train": str(criteo_files(rows)), "valid": str(criteo_files(valid_rows, seed=1))}
    with scratch_folder() as scratch, on_loopback() as variables:
        settings = [f"data.{name}={folder}" for name, folder in data.items()]
        settings += [f"train.batch_size={batch}", f"tune.trials={trials}", f"schedule.decay_steps={rows // batch}"]
        settings += [f"run.dir={scratch / 'sweep'}", f"cache.dir={scratch / 'cache'}"]
        ours = seconds(lambda: print(run_command(["-m", "rayrec", "tune", "criteo-sweep", *settings]), file=sys.stderr))

        records = sorted(scratch.glob("sweep/trials/*/trial.json"))
        tried = [UNTUNED | json.loads(record.read_text())["values"] for record in records]
        spec = data | {"batch": batch, "table_rows": [20011] * 26, "trials": tried}
        (scratch / "spec.json").write_text(json.dumps(spec))
        recipe = ["-m", "benchmarks.peers.tune_recipe", scratch / "spec.json"]
        theirs = seconds(lambda: print(run_command(recipe, **variables).partition("RESULT")[2], file=sys.stderr))
    return {"rayrec": ours, "recipe": theirs}


def compare(rounds: int, rows: int, valid_rows: int, batch: int, trials: int) -> None:
    times = medians({"seconds": partial(one_round, rows, valid_rows, batch, trials)}, rounds)["seconds"]
    what = f"Sweep of {trials} trials on {rows:,} rows, batch {batch:,}, start-up included"
    report(what, 3600 * trials / times["rayrec"], PEER, 3600 * trials / times["recipe"], "trials/h")


def main(rounds: int) -> None:
    compare(rounds, 27_000, 6_446, batch=64, trials=12)
    compare(rounds, 500_000, 50_000, batch=2048, trials=4)
