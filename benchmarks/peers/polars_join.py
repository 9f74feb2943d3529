"""Joining impressions to a table of items, and encoding them, with Polars and polars-hash."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import polars_hash as plh


def _hashed(name: str, table_rows: int) -> pl.Expr:
    return (plh.col(name).cast(pl.String).fill_null("").nchash.xxhash32() % table_rows).cast(pl.Int32)


def join_and_encode(
    rows: Path | pl.DataFrame,
    items: Path,
    numbers: Sequence[str],
    ids: Sequence[str],
    table_rows: int,
    encode_first: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Labels, dense values and ids, row by row. With `encode_first`, each item is encoded once, before the join."""
    encoded = [
        *(pl.col(name).fill_null(0).log1p().cast(pl.Float32) for name in numbers),
        *(_hashed(name, table_rows) for name in ids),
    ]
    side = pl.scan_parquet(items)
    events = pl.scan_parquet(rows) if isinstance(rows, Path) else rows.lazy()
    if encode_first:
        joined = events.join(side.with_columns(encoded), "item", "left", maintain_order="left")
        joined = joined.with_columns(pl.col(*numbers, *ids).fill_null(0))
    else:
        joined = events.join(side, "item", "left", maintain_order="left").with_columns(encoded)
    frame = joined.with_columns(_hashed("user", table_rows), _hashed("item", table_rows)).collect()
    dense = frame.select(numbers).to_numpy(order="c")
    return frame["label"].to_numpy(), dense, frame.select("user", "item", *ids).to_numpy(order="c")
