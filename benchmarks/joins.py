"""Joining impressions to a million items and encoding them on one thread, against Polars with polars-hash.

Reading the items from Parquet, and indexing and encoding them, always counts. The impressions are once in memory, and
once read from Parquet too. Polars is timed as a plain join, and with each item encoded before the join.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.common import medians, report, scratch_folder, seconds
from rayrec.config.loading import load_config
from rayrec.data.formats.base import NOMINAL_ROW_BYTES
from rayrec.data.passes import chunks_of
from rayrec.data.rows import count_rows
from rayrec.kernels.allocator import keep_freed_memory

ROWS = 10_000_000
ITEMS = 1_000_000
TABLE_ROWS = 1_000_003
NUMBERS = ["price", "rating", "reviews", "age"]
DISTINCT_IDS = {"brand": 50_000, "seller": 200_000, "category": 3_000, "department": 40, "colour": 100, "origin": 200}


def write_tables(folder: Path, num_rows: int, num_items: int) -> None:
    """Items in random order, and impressions that name any of them equally often. One in twenty names none."""
    random = np.random.default_rng(0)
    keys = random.choice(2**40, num_items + num_items // 19, replace=False)
    items = {"item": keys[:num_items]} | {name: random.exponential(20, num_items).round(2) for name in NUMBERS}
    for name, count in DISTINCT_IDS.items():
        numbers = pa.array(random.integers(count, size=num_items)).cast(pa.string())
        items[name] = pc.binary_join_element_wise(name, numbers, "-")
    pq.write_table(pa.table(items), folder / "items.parquet")
    rows = {
        "label": random.integers(2, size=num_rows, dtype=np.int8),
        "user": random.integers(10**7, size=num_rows),
        "item": random.choice(keys, num_rows),
    }
    pq.write_table(pa.table(rows), folder / "rows.parquet")


def join_and_encode(folder: Path, rows: pa.Table | None = None) -> int:
    """Encode the `rows`, or else those of the folder's file, in the chunks that a run has."""
    config = load_config(
        {
            "features": {
                "dense": {"columns": NUMBERS},
                "sparse": {"columns": ["user", "item", *DISTINCT_IDS], "rows": TABLE_ROWS},
            },
            "data.train": str(folder / "rows.parquet"),
            "data.joins.item": {"path": str(folder / "items.parquet"), "key": "item"},
            "data.shuffle": False,
        }
    )
    source = config.build_task().inputs.open_all(config.data, config.seed)["train"]
    if rows is None:
        return sum(count_rows(chunk.encode().rows) for group in source.groups(0) for chunk in chunks_of(group))
    batches = rows.to_batches(config.data.chunk_bytes // NOMINAL_ROW_BYTES)
    return sum(count_rows(source.encoder.encode(pa.table(batch))[0]) for batch in batches)


def main(rounds: int) -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    import polars

    from benchmarks.peers import polars_join

    pa.set_cpu_count(1)
    keep_freed_memory()  # as every reading task does

    def times(folder: Path, in_memory: bool, rounds: int) -> dict[str, float]:
        file = folder / "rows.parquet"
        rows = polars.read_parquet(file) if in_memory else file
        theirs = partial(
            polars_join.join_and_encode, rows, folder / "items.parquet", NUMBERS, [*DISTINCT_IDS], TABLE_ROWS
        )
        contenders = {
            "rayrec": partial(join_and_encode, folder, pq.read_table(file).combine_chunks() if in_memory else None),
            "Polars with polars-hash": partial(theirs, encode_first=False),
            "The same, items encoded first": partial(theirs, encode_first=True),
        }
        return medians({name: partial(seconds, work) for name, work in contenders.items()}, rounds)

    with scratch_folder() as folder:
        write_tables(folder, 1000, 100)
        times(folder, in_memory=False, rounds=1)  # loads the kernels
        write_tables(folder, ROWS, ITEMS)
        for what, in_memory in ("Join and encode", True), ("Read Parquet, join and encode", False):
            peers = times(folder, in_memory, rounds)
            ours = peers.pop("rayrec")
            for peer, theirs in peers.items():
                report(f"{what}, one thread", ROWS / ours, peer, ROWS / theirs, "rows/s")
