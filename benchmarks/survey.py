"""Shapes and inputs that nothing was tuned on, each against a peer, a floor or the plain case."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks import step
from benchmarks.common import criteo_table, medians, report, scratch_folder, seconds
from benchmarks.peers import polars_reader
from benchmarks.peers.set_ups import PRECISIONS
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.blocks import read_group
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.runtime.process import computing
from rayrec.storage import Location
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare

SHAPES = {
    "width 8": {"embeddings.dim": 8, "model.bottom_mlp": [64, 8]},
    "width 128": {"embeddings.dim": 128, "model.bottom_mlp": [64, 128], "features.sparse.rows": 100_003},
    "batch 256": {"train.batch_size": 256},
    "batch 16,384": {"train.batch_size": 16_384},
    "4 fields": {"features.sparse": {"columns": "C1..C4", "rows": 100_003}},
    "100 fields": {"features.sparse": {"columns": "C1..C100", "rows": 100_003}},
}
MODELS = ("dnn", "wide_deep", "deepfm", "dcn_v2", "mmoe", "din")
LONGEST_HISTORY = 39  # for `din`, whose histories have any length up to this
HISTORY = {"features.fields.seen": {"holds": "history", "table": "C3"}}
FIELDS = {
    "vocabularies": {"columns": "C1..C26", "ids": "vocabulary"},
    "quantile buckets": {"columns": "I1..I13", "ids": "buckets", "quantiles": 32},
    "a cross": {"cross": ["C1", "C2", "C3"]},
    "a history of 100 ids": {"columns": "seen", "holds": "history", "separator": "^"},
}


def write_text(table: pa.Table, file: Path, header: bool = False) -> Path:
    file.parent.mkdir(exist_ok=True)
    csv.write_csv(table, file, csv.WriteOptions(include_header=header, delimiter="\t", quoting_style="none"))
    return file


def compare(what: str, ours: Callable[[], float], peer: str, theirs: Callable[[], float], rounds: int) -> None:
    found = medians({"rayrec": ours, peer: theirs}, rounds)
    report(what, found["rayrec"], peer, found[peer], "rows/s")


def with_histories(config: Config) -> Iterator[Rows]:
    """`criteo-light`'s batches with a history of the items in C3, drawn from the batch's own."""
    random = np.random.default_rng(0)
    for rows in step.fresh_batches(load_config("criteo-light")):
        lengths = random.integers(1, LONGEST_HISTORY + 1, config.train.batch_size)
        ids = random.choice(rows["ids"][:, 2], lengths.sum())
        weights = np.repeat(1 / lengths, lengths).astype(np.float32)
        yield rows | {"ids/seen": Ragged.of_lengths(lengths, ids), "weights/seen": Ragged.of_lengths(lengths, weights)}


def shapes(rounds: int) -> None:
    for name, changes in SHAPES.items():
        config = load_config("criteo-light", changes)
        count = max(3, 50_000 // config.train.batch_size)
        mine = step.ours(config, count, PRECISIONS[-1])
        compare(f"Step, {name}, {PRECISIONS[-1]}", mine, *step.torchrec(config, count), rounds)


def models(rounds: int) -> None:
    for name in MODELS:
        changes, batches = (HISTORY, with_histories) if name == "din" else ({}, step.fresh_batches)
        config = load_config("criteo-light", {"model": {"name": name}} | changes)
        for precision in PRECISIONS:
            mine = step.ours(config, 20, precision, batches)
            products = step.products_alone(config, 5, precision, history_length=(1 + LONGEST_HISTORY) / 2)
            compare(f"Step, `{name}`, {precision}", mine, f"its {precision} products alone", products, rounds)


def reading(rounds: int, rows: int = 100_000) -> None:
    def ours(settings: dict, files: Path) -> Callable[[], float]:
        config = load_config(settings, {"data.train": files})
        task = prepare(Plan.of(config), run_here, Location.of(scratch / "prepared")).task

        def read() -> None:
            for group in task.inputs.open_all(config.data, 0)["train"].groups(0):
                deque(read_group(group, 1), 0)

        return lambda: rows / seconds(read)

    def polars(files: Path) -> float:
        return rows / seconds(lambda: [polars_reader.read(file, [100_003] * 26) for file in files.iterdir()])

    table = criteo_table(rows, 0)
    long_ids = {
        name: pc.binary_repeat(table[name], 8) if name[0] == "C" else table[name] for name in table.column_names
    }
    seen = pc.binary_join_element_wise(*(table[f"C{1 + at % 26}"] for at in range(100)), "^")
    with scratch_folder() as scratch:
        write_text(pa.table(long_ids), scratch / "long" / "0.tsv")
        for number, part in enumerate(np.array_split(np.arange(rows), 1000)):
            write_text(table.take(part), scratch / "many" / f"{number}.tsv")
        for name, files in {"ids of 64 bytes": scratch / "long", "a thousand small files": scratch / "many"}.items():
            compare(f"Read and shuffle, {name}", ours({}, files), "Polars, all cores", partial(polars, files), rounds)
        plain = ours({}, write_text(table, scratch / "plain.tsv"))
        for name, field in FIELDS.items():
            own = table.append_column("seen", seen) if "holds" in field else table
            features = {
                "dense.columns": "I1..I13",
                "sparse.columns": [] if "vocab" in name else "C1..C26",
                "fields.x": field,
            }
            if "buckets" in name:
                features["dense.columns"] = []
            columns = {"features": features, "data.columns": own.column_names}
            compare(
                f"Read, with {name}",
                ours(columns, write_text(own, scratch / f"{name}.tsv")),
                "hashed ids",
                plain,
                rounds,
            )


def main(rounds: int) -> None:
    with computing():
        shapes(rounds)
        models(rounds)
    reading(rounds)
