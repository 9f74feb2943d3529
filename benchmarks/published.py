"""Shipped examples against published AUCs: MovieLens-1M as clicks, and MMoE on census-income, over three seeds.

RAYREC_MOVIELENS names a folder with ratings.csv (user, movie, rating), users.dat and movies.dat, and RAYREC_DATA one
that holds census-income/. The project ships no data. The examples' settings were chosen on validation rows.
"""

import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import csv

from benchmarks.common import scratch_folder, train

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = range(3)


def split_ratings(ratings: Path, folder: Path) -> None:
    """Write the ratings, at random and 8:1:1, to train.csv, valid.csv and test.csv."""
    table = csv.read_csv(ratings)
    tenths = np.random.default_rng(0).permutation(len(table)) % 10
    for role, rows in {"train": tenths < 8, "valid": tenths == 8, "test": tenths == 9}.items():
        csv.write_csv(table.filter(rows), folder / f"{role}.csv")


def report_test_metrics(example: str, inputs: dict[str, Any], published: dict[str, float]) -> None:
    """Train an example with each seed, and print the mean of its test metrics beside the published ones."""
    settings = [f"{key}={value}" for key, value in inputs.items()]
    with scratch_folder() as scratch:
        runs = [train(scratch / str(seed), EXAMPLES / example, *settings, f"seed={seed}", "--local") for seed in SEEDS]
    seconds = statistics.mean(run["wall"] for run in runs)
    for metric, figure in published.items():
        values = [run["test_metrics"][metric] for run in runs]
        ours = f"{statistics.mean(values):.4f} ± {statistics.stdev(values):.4f}"
        print(f"| `{example}`, test {metric} | {ours} | published: {figure} | {seconds:.0f} s a run |", flush=True)


def main(rounds: int) -> None:
    if movielens := os.environ.get("RAYREC_MOVIELENS"):
        with scratch_folder() as scratch:
            split_ratings(Path(movielens, "ratings.csv"), scratch)
            inputs = {f"data.{role}": scratch / f"{role}.csv" for role in ("train", "valid", "test")}
            inputs |= {f"data.joins.{name}.path": Path(movielens, f"{name}.dat") for name in ("users", "movies")}
            report_test_metrics("movielens-1m-clicks.yaml", inputs, {"auc": 0.9007})
    else:
        print("| MovieLens-1M | skipped: RAYREC_MOVIELENS is not set | | |")
    if data := os.environ.get("RAYREC_DATA"):
        inputs = {f"data.{role}": Path(data, "census-income", f"{role}.csv.gz") for role in ("train", "test")}
        report_test_metrics("census-mmoe.yaml", inputs, {"auc": 0.9447, "auc/marital_stat==Never married": 0.9932})
    else:
        print("| census-income | skipped: RAYREC_DATA is not set | | |")
