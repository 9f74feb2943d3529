"""Trials an hour of `criteo-sweep`, start-up included, against a hand-made sweep on Ray Tune."""

import json
import sys

from benchmarks.common import criteo_files, medians, report, run_command, scratch_folder, seconds
from benchmarks.plain_ray import on_loopback

ROWS, VALID_ROWS, BATCH, TRIALS = 1_000_000, 50_000, 2048, 6
PEER = "Tune with ASHA, reused actors, data encoded once by Polars, and TorchRec (fused, not compiled)"
UNTUNED = {
    "optimizer.lr": 0.003,
    "embeddings.optimizer.lr": 0.15,
    "model.bottom_mlp": [128, 16],
    "model.top_mlp": [256],
}


def one_round() -> dict[str, float]:
    """The seconds of each side, with an empty cache. The recipe is given the very values that rayrec tried."""
    data = {"train": str(criteo_files(ROWS)), "valid": str(criteo_files(VALID_ROWS, seed=1))}
    with scratch_folder() as scratch, on_loopback() as variables:
        settings = [f"data.{name}={folder}" for name, folder in data.items()]
        settings += [f"train.batch_size={BATCH}", f"tune.trials={TRIALS}", f"schedule.decay_steps={ROWS // BATCH}"]
        settings += [f"run.dir={scratch / 'sweep'}", f"cache.dir={scratch / 'cache'}"]
        ours = seconds(lambda: print(run_command(["-m", "rayrec", "tune", "criteo-sweep", *settings]), file=sys.stderr))

        records = sorted(scratch.glob("sweep/trials/*/trial.json"))
        tried = [UNTUNED | json.loads(record.read_text())["values"] for record in records]
        spec = data | {"batch": BATCH, "table_rows": [20011] * 26, "trials": tried}
        (scratch / "spec.json").write_text(json.dumps(spec))
        recipe = ["-m", "benchmarks.peers.tune_recipe", scratch / "spec.json"]
        theirs = seconds(lambda: print(run_command(recipe, **variables).partition("RESULT")[2], file=sys.stderr))
    return {"rayrec": ours, "recipe": theirs}


def main(rounds: int) -> None:
    times = medians({"seconds": one_round}, rounds)["seconds"]
    what = f"Sweep of {TRIALS} trials on {ROWS:,} rows, start-up included"
    report(what, 3600 * TRIALS / times["rayrec"], PEER, 3600 * TRIALS / times["recipe"], "trials/h")
