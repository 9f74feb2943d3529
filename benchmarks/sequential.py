"""The published next-item protocol on a shipped config: python -m benchmarks.sequential CONFIG LOG [KEY=VALUE ...]

Each user's last item tests, and the one before it validates. Neither is trained on. All items are ranked, those that
the user has seen are left out, and ties in time keep the order of the file. A test item that training lacks is a miss.
LOG is a CSV file with the columns `user`, `item` and perhaps `time`, or a `.txt` file of `user item` lines, as SASRec's
authors published MovieLens-1M. The project ships no data.
"""

import argparse
import json
import statistics
from pathlib import Path

import pandas as pd

from benchmarks.common import run_command, scratch_folder, train

METRICS = ("hr@10", "ndcg@10")


def write_split(log: Path, folder: Path) -> tuple[Path, Path]:
    """Write the log without each user's last event, and the whole log."""
    events = pd.read_csv(log, sep=" ", names=["user", "item"]) if log.suffix == ".txt" else pd.read_csv(log)
    if "time" in events:
        events = events.sort_values("time", kind="stable")
    is_last = events.groupby("user").cumcount(ascending=False) == 0
    events[~is_last].to_csv(folder / "train.csv", index=False)
    events.to_csv(folder / "whole.csv", index=False)
    return folder / "train.csv", folder / "whole.csv"


def run_protocol(config: str, log: Path, seeds: list[int], overrides: list[str], tests: bool) -> None:
    """Print a row for each seed, and one of their means."""
    names = [f"{part} {metric}" for part in (["valid", "test"] if tests else ["valid"]) for metric in METRICS]
    print(f"| Seed | {' | '.join(names)} | Seconds to train |\n|{'---|' * (len(names) + 2)}", flush=True)

    def print_row(title: object, values: list[float]) -> None:
        print(f"| {title} | {' | '.join(f'{value:.4f}' for value in values[:-1])} | {values[-1]:.0f} |", flush=True)

    rows = []
    with scratch_folder() as scratch:
        training, whole = write_split(log, scratch)
        for seed in seeds:
            run = scratch / f"seed-{seed}"
            result = train(run, config, f"data.train={training}", f"seed={seed}", *overrides, "--local")
            values = [result["metrics"][metric] for metric in METRICS]
            if tests:
                tested = json.loads(run_command(["-m", "rayrec", "eval", run, whole, "--json"]))["metrics"]
                values += [tested[metric] for metric in METRICS]
            rows.append([*values, result["wall"]])
            print_row(seed, rows[-1])
    print_row("Mean", list(map(statistics.mean, zip(*rows, strict=True))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="amazon-sequential or movielens-sequential")
    parser.add_argument("log", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--items", type=Path, help="a table with the columns `item` and `attributes`, to use as inputs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--valid-only", action="store_true", help="leave the test items alone, as for tuning")
    given = parser.parse_args()
    if given.items:
        given.overrides += [f"data.joins.item={{path: {given.items}, key: item}}", "features.item_features=attributes"]
    run_protocol(given.config, given.log, given.seeds, given.overrides, not given.valid_only)
