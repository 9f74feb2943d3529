"""Joining impressions to a million items and encoding them on one thread, against Polars with polars-hash.

Both sides start from Parquet files, so reading, indexing and encoding the items counts too.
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


def join_and_encode(folder: Path) -> int:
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
    return sum(count_rows(chunk.encode().rows) for group in source.groups(0) for chunk in chunks_of(group))


def main(rounds: int) -> None:
    os.environ["POLARS_MAX_THREADS"] = "1"
    from benchmarks.peers import polars_join

    pa.set_cpu_count(1)
    keep_freed_memory()  # as every reading task does

    def contenders(folder: Path) -> dict[str, partial]:
        files = folder / "rows.parquet", folder / "items.parquet"
        polars = partial(polars_join.join_and_encode, *files, NUMBERS, list(DISTINCT_IDS), TABLE_ROWS)
        return {
            "rayrec": partial(join_and_encode, folder),
            "Polars with polars-hash": partial(polars, encode_first=False),
            "Polars with polars-hash, items encoded first": partial(polars, encode_first=True),
        }

    with scratch_folder() as folder:
        write_tables(folder, 1000, 100)
        for warm_up in contenders(folder).values():
            warm_up()
        write_tables(folder, ROWS, ITEMS)
        times = medians({name: partial(seconds, work) for name, work in contenders(folder).items()}, rounds)
    ours = ROWS / times.pop("rayrec")
    for peer, theirs in times.items():
        report("Join to a million items and encode, one thread", ours, peer, ROWS / theirs, "rows/s")
