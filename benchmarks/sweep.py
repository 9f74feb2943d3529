"""Trials an hour of `criteo-sweep`, start-up included, against Tune with a TorchTrainer for each trial."""

import json
import sys

from benchmarks.common import criteo_files, report, run_command, scratch_folder, seconds


def compare(rows: int, valid_rows: int, batch: int, trials: int) -> None:
    """One run of each, with an empty cache. The recipe is given the very values that rayrec tried."""
    data = {"train": str(criteo_files(rows)), "valid": str(criteo_files(valid_rows, seed=1))}
    with scratch_folder() as scratch:
        settings = [f"data.{name}={folder}" for name, folder in data.items()]
        settings += [f"train.batch_size={batch}", f"tune.trials={trials}", f"schedule.decay_steps={rows // batch}"]
        settings += [f"run.dir={scratch / 'sweep'}", f"cache.dir={scratch / 'cache'}"]
        ours = seconds(lambda: print(run_command(["-m", "rayrec", "tune", "criteo-sweep", *settings]), file=sys.stderr))

        own = {
            "optimizer.lr": 0.003,
            "embeddings.optimizer.lr": 0.15,
            "model.bottom_mlp": [128, 16],
            "model.top_mlp": [256],
        }
        tried = [
            own | json.loads(file.read_text())["values"] for file in sorted(scratch.glob("sweep/trials/*/trial.json"))
        ]
        spec = data | {"steps": -(-rows // batch), "batch": batch, "table_rows": [20011] * 26, "trials": tried}
        (scratch / "spec.json").write_text(json.dumps(spec))
        recipe = ["-m", "benchmarks.peers.tune_recipe", scratch / "spec.json"]
        theirs = seconds(lambda: print(run_command(recipe).partition("RESULT")[2], file=sys.stderr))
    what = f"Sweep of {trials} trials on {rows:,} rows, batch {batch:,}"
    report(what, 3600 * trials / ours, "usual Tune recipe", 3600 * trials / theirs, "trials/h")


def main(rounds: int) -> None:
    compare(27_000, 6_446, batch=64, trials=24)
    compare(2_000_000, 50_000, batch=2048, trials=4)
