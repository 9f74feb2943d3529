"""What the GPU benchmark trains: every task at a realistic shape, on generated data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.config.loading import load_config
from rayrec.config.schema import Config

Settings = dict[str, Any]


class Case(NamedTuple):
    """A model to check and to time."""

    shipped: str | None
    """The shipped config that it starts from."""
    batch_size: int
    settings: Callable[[Path, int], Settings]
    """Writes a number of rows into a folder, and gives the settings that read them."""

    def config(self, folder: Path, num_rows: int) -> Config:
        settings = self.settings(folder, num_rows)
        return load_config(self.shipped or {}, settings | {"data.valid": None, "run.dir": str(folder / "run")})


def _criteo(folder: Path, num_rows: int) -> Settings:
    return {"data.train": f"synthetic:{num_rows}"}


def _criteo_hashed(folder: Path, num_rows: int) -> Settings:
    rows = load_config("criteo-light").as_dict()["features"]["sparse"]["rows"]
    return _criteo(folder, num_rows) | {"features.sparse": {"ids": "hashed", "rows": rows}, "embeddings.max_rows": None}


def _id_lists(random: np.random.Generator, count: int, mean_length: int, num_ids: int) -> pa.Array:
    """Lists of at least two ids. Small ids are the more frequent."""
    lengths = np.minimum(1 + random.geometric(1 / (mean_length - 1), count), 4 * mean_length)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, 1 + (num_ids * random.random(offsets[-1]) ** 3).astype(np.int64))


def _write_parquet(folder: Path, columns: dict[str, Any]) -> str:
    pq.write_table(pa.table(columns), folder / "train.parquet", row_group_size=2**15)
    return str(folder / "train.parquet")


def _bags_and_histories(folder: Path, num_rows: int) -> Settings:
    random = np.random.default_rng(0)
    item = (100_000 * random.random(num_rows) ** 3).astype(np.int64)
    columns = {
        "label": (random.random(num_rows) < np.where(item % 2, 0.4, 0.1)).astype(np.int8),
        "price": random.exponential(10, num_rows),
        "item": item,
        "user": random.integers(100_000, size=num_rows),
        "tags": _id_lists(random, num_rows, 4, 1000),
        "seen": _id_lists(random, num_rows, 20, 100_000),
    }
    fields = {
        "item": {"rows": 100_003},
        "user": {"rows": 100_003},
        "tags": {"holds": "bag", "rows": 1009},
        "seen": {"holds": "history", "table": "item", "max_length": 50},
    }
    return {
        "data.train": _write_parquet(folder, columns),
        "features": {"dense.columns": "price", "fields": fields},
        "model.name": "din",
        "embeddings.dim": 32,
    }


def _sessions(folder: Path, num_rows: int) -> Settings:
    """Sessions of Diginetica's length, over as many items."""
    return {"data.train": _write_parquet(folder, {"items": _id_lists(np.random.default_rng(0), num_rows, 5, 43_000)})}


def _sentences(folder: Path, num_rows: int) -> Settings:
    """Pairs of Multi30k's length, whose target is the source backwards."""
    sentences = _id_lists(np.random.default_rng(0), num_rows, 13, 5000).to_pylist()
    for language, direction in (("en", 1), ("de", -1)):
        lines = (" ".join(f"w{word}" for word in words[::direction]) + "\n" for words in sentences)
        (folder / f"train.{language}").write_text("".join(lines))
    return {"data.train": str(folder / "train"), "features.vocabulary.kind": "words"}


CASES = {
    "criteo-terabyte": Case("criteo-terabyte", 65_536, _criteo),
    "criteo-terabyte-hashed": Case("criteo-terabyte", 65_536, _criteo_hashed),
    "din": Case(None, 8192, _bags_and_histories),
    "diginetica-fast": Case("diginetica-fast", 2048, _sessions),
    "diginetica-srgnn": Case("diginetica-srgnn", 2048, _sessions),
    "multi30k": Case("multi30k", 512, _sentences),
}
