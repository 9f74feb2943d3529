"""Retrieval on Gowalla: how soon it reaches the best validation score of a tuned ALS, and its score on the test file.

RAYREC_DATA names a folder that holds gowalla/train.csv.gz and gowalla/test.csv.gz, which are LightGCN's split with the
columns user and item. The project ships no data. RAYREC_PEERS_PYTHON names a Python that has `implicit`, if this one
does not.

    python -m benchmarks retrieval          the race with ALS, which never reads the test file
    python -m benchmarks.retrieval 0 1 2    `gowalla-retrieval` with these seeds, scored on the test file
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pyarrow import csv

from benchmarks.common import medians, report, run_command, scratch_folder, train

HELD_OUT = 0.03
ALS = {"factors": 512, "regularization": 60, "alpha": 60}
"""The best of six settings on this validation split, with at most 512 factors."""
ALS_ITERATIONS = [4, 6, 8]
QUICK = [
    "model={init: cooccurrence, negatives: 12288, popular_negatives: 0.5, history_share: 0.5, scale: 12.5}",
    "embeddings.optimizer.lr=0.05",
    "train.batch_size=512",
]
"""How `gowalla-retrieval` is changed for a short run."""
QUICK_EPOCHS = [4, 5, 7, 9]


def split(log: Path, folder: Path) -> tuple[Path, Path]:
    """Write the training and the validation rows that both sides use."""
    rows = csv.read_csv(log)
    is_held_out = np.random.default_rng(0).random(len(rows)) < HELD_OUT
    files = folder / "train.csv", folder / "valid.csv"
    for file, is_kept in zip(files, (~is_held_out, is_held_out), strict=True):
        csv.write_csv(rows.filter(is_kept), file)
    return files


def als(files: tuple[Path, Path], iterations: Sequence[int]) -> dict[str, float]:
    """ALS's best recall after any of these `iterations`, and the seconds until then, from the start of its process."""
    python = os.environ.get("RAYREC_PEERS_PYTHON", sys.executable)
    options = [f"--{name}={value}" for name, value in ALS.items()]
    command = [python, Path(__file__).parent / "peers" / "implicit_als.py", *files, *options, "--at", *iterations]
    launched = time.time()
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    best = max(map(json.loads, output.splitlines()), key=lambda line: line["recall"])
    return {"recall": best["recall"], "iterations": best["iterations"], "seconds": best["time"] - launched}


def quick_run(files: tuple[Path, Path], epochs: int) -> dict[str, float]:
    """The recall of a short run, and the seconds of its whole command less those of validation."""
    length = [f"train.epochs={epochs}", f"schedule.decay_epochs={epochs}"]
    data = [f"data.train={files[0]}", f"data.valid={files[1]}", "cache.use=false", "run.tensorboard=false"]
    with scratch_folder() as run:
        result = train(run, "gowalla-retrieval", *QUICK, *length, *data, "--local")
    seconds = result["wall"] - result["timings"]["phases"]["evaluation"]
    return {"recall": result["metrics"]["recall@20"], "seconds": seconds}


def main(rounds: int) -> None:
    if not (data := os.environ.get("RAYREC_DATA")):
        return print("| Retrieval | skipped: RAYREC_DATA is not set | | |")
    with scratch_folder() as scratch:
        files = split(Path(data, "gowalla", "train.csv.gz"), scratch)
        best = als(files, ALS_ITERATIONS)
        epochs = next((n for n in QUICK_EPOCHS if quick_run(files, n)["recall"] >= best["recall"]), None)
        if epochs is None:
            return print(
                f"| Gowalla | {QUICK_EPOCHS[-1]} epochs fall short of ALS's Recall@20 {best['recall']:.4f} | | |"
            )
        contenders = {"rayrec": lambda: quick_run(files, epochs), "ALS": lambda: als(files, [int(best["iterations"])])}
        ours, theirs = medians(contenders, rounds).values()
    what = f"Gowalla, until ALS's best Recall@20 of {theirs['recall']:.4f} ({ours['recall']:.4f} in {epochs} epochs)"
    report(what, ours["seconds"], "implicit", theirs["seconds"], "s")


def score_seeds(seeds: Sequence[int]) -> None:
    """Train the shipped config on the whole training file, as the published runs do, and score the test file once."""
    folder = Path(os.environ["RAYREC_DATA"], "gowalla")
    lines = []
    print("| Seed | Recall@20 | NDCG@20 | Coverage@20 | Seconds to train |\n" + "|---" * 5 + "|")
    for seed in seeds:
        with scratch_folder() as run:
            data = [f"data.train={folder / 'train.csv.gz'}", "data.valid=null"]
            result = train(run, "gowalla-retrieval", *data, f"seed={seed}", "--local")
            tested = json.loads(run_command(["-m", "rayrec", "eval", run, folder / "test.csv.gz", "--json"]))["metrics"]
        scores = [tested[name] for name in ("recall@20", "ndcg@20", "coverage@20")]
        lines.append([*scores, result["wall"]])
        _print_line(seed, lines[-1])
    _print_line("Mean", list(map(statistics.mean, zip(*lines, strict=True))))


def _print_line(title: object, values: Sequence[float]) -> None:
    *scores, seconds = values
    print(f"| {title} | {' | '.join(f'{score:.4f}' for score in scores)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    score_seeds(list(map(int, sys.argv[1:])) or range(3))
