"""Every click model on real Criteo rows, and DIN with and without a history on MovieLens, over five seeds.

RAYREC_DATA names a folder that holds criteo/train, criteo/valid and movielens/ratings.csv. The project ships no data.
Criteo's settings were chosen by cross-validation within criteo/train, and MovieLens' on its validation part.
"""

import io
import os
import statistics
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import rayrec
from benchmarks.common import run_command, scratch_folder

SEEDS = range(5)
EXAMPLES = Path(__file__).parents[1] / "examples"


def on_criteo(model: dict, dim: int, tables: tuple, dense: tuple, epochs: int, more: dict | None = None) -> dict:
    """`tables` are the first values' range, the rate, eps and the weight decay; `dense` the rate and the decay."""
    optimizer = dict(zip(("lr", "eps", "weight_decay"), tables[1:], strict=True))
    return {
        "extends": "criteo-sample-best",
        "model": model,
        "embeddings": {"dim": dim, "init_range": tables[0], "optimizer": optimizer},
        "optimizer": {"lr": dense[0], "weight_decay": dense[1]},
        "train.epochs": epochs,
        "schedule.decay_epochs": epochs,
    } | (more or {})


SEEN_TWICE = {"features.fields.ids.min_count": 2}
CRITEO = {
    "logistic": on_criteo({"name": "logistic"}, 1, (0.003, 0.064, 0.0033, 7e-4), (0.0072, 1e-4), 4),
    "wide_deep": {"extends": "criteo-sample-best"},
    "deepfm": on_criteo(
        {"name": "deepfm", "mlp": 64, "dropout": 0.2}, 4, (0.0014, 0.048, 0.012, 9e-5), (0.0076, 4e-5), 3, SEEN_TWICE
    ),
    "dcn_v2": on_criteo(
        {"name": "dcn_v2", "mlp": 64, "cross_layers": 1, "rank": 16}, 8, (0.0028, 0.33, 0.0088, 5e-4), (9e-4, 0.002), 3
    ),
    "dnn": on_criteo(
        {"name": "dnn", "mlp": [64, 32], "dropout": 0.2},
        8,
        (0.0011, 0.082, 0.0018, 2e-5),
        (7.5e-4, 0.001),
        4,
        SEEN_TWICE,
    ),
    "dlrm": {"extends": "criteo-sample"},
}
MOVIELENS = {name: {"extends": str(EXAMPLES / f"movielens-{name}.yaml")} for name in ("plain", "din", "mmoe")}


def table(configs: dict[str, dict], data: dict[str, Path | None], scored: Path, scratch: Path) -> None:
    """Each seed of a model is compared with the same seed of the first."""
    first = next(iter(configs))
    for name, config in configs.items():
        found = []
        for seed in SEEDS:
            own = scratch / f"{name}-{seed}"
            with redirect_stderr(io.StringIO()):
                rayrec.train(config, data | {"seed": seed, "run.dir": own, "run.tensorboard": False}, local=True)
            found.append(rayrec.compare(scratch / f"{first}-{seed}", own, scored)["metrics"])
        cells = []
        for metric in filter(found[0].__contains__, ("auc", "gauc", "logloss")):
            values = [each[metric]["b"] for each in found]
            verdicts = ", ".join(f"{n} {how}" for how, n in Counter(each[metric]["verdict"] for each in found).items())
            cells.append(f"{metric} {statistics.mean(values):.4f} ± {statistics.stdev(values):.4f} ({verdicts})")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def main(rounds: int) -> None:
    if not (folder := os.environ.get("RAYREC_DATA")):
        return print("| Quality | skipped: RAYREC_DATA is not set | | |")
    criteo = Path(folder, "criteo")
    with scratch_folder() as scratch:
        table(CRITEO, {"data.train": criteo / "train", "data.valid": None}, criteo / "valid", scratch)
        run_command([EXAMPLES / "movielens.py", Path(folder, "movielens", "ratings.csv"), scratch])
        parts = {f"data.{role}": scratch / f"{role}.parquet" for role in ("train", "valid")}
        table(MOVIELENS, parts, scratch / "test.parquet", scratch)
