"""The generated inputs of `interfaces.py`. Each is made once."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks import joins
from benchmarks.common import DATA, criteo_files


def made_once(name: str, write: Callable[[Path], None]) -> Path:
    folder = DATA / name
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft)
        draft.rename(folder)
    return folder


def delta_table(rows: int) -> Path:
    """Criteo-shaped rows, in partitions for ten days."""

    def write(folder: Path) -> None:
        from deltalake import write_deltalake

        table = pq.read_table(criteo_files(rows, "parquet"))
        write_deltalake(
            folder, table.append_column("day", pa.array(np.arange(rows) * 10 // rows)), partition_by=["day"]
        )

    return made_once(f"delta-{rows}", write)


def impressions_and_items(rows: int) -> Path:
    """A folder with impressions, a tenth as many items, and the config.yaml that joins them."""
    folder = made_once(f"joined-{rows}", partial(joins.write_tables, num_rows=rows, num_items=rows // 10))
    items = {"path": str(folder / "items.parquet"), "key": "item"}
    features = {"dense": {"columns": joins.NUMBERS}, "sparse": {"columns": ["user", "item", *joins.DISTINCT_IDS]}}
    config = {"data": {"train": str(folder / "rows.parquet"), "joins": {"item": items}}, "features": features}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def events(rows: int) -> Path:
    """A log in the order of time, with 20 events for each user on average, and 10,000 items of unequal popularity."""

    def write(folder: Path) -> None:
        random = np.random.default_rng(0)
        log = {
            "user": random.integers(rows // 20, size=rows),
            "item": (10_000 * random.random(rows) ** 3).astype(np.int64),
            "timestamp": 1_700_000_000 + np.arange(rows),
        }
        pq.write_table(pa.table(log), folder / "events.parquet")

    return made_once(f"events-{rows}", write)
