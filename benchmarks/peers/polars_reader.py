"""Raw Criteo text to arrays with Polars and polars-hash."""

from pathlib import Path

import numpy as np
import polars as pl
import polars_hash as plh

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]
SCHEMA = {"label": pl.Int8} | dict.fromkeys(DENSE, pl.Float32) | dict.fromkeys(SPARSE, pl.String)


def read(file: Path, table_rows: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    frame = (
        pl.scan_csv(file, separator="\t", has_header=False, schema=SCHEMA, quote_char=None)
        .with_columns(
            *(pl.col(name).fill_null(0).clip(lower_bound=0).log1p() for name in DENSE),
            *(
                (plh.col(name).fill_null("").nchash.xxhash32() % rows).cast(pl.Int32)
                for name, rows in zip(SPARSE, table_rows, strict=True)
            ),
        )
        .collect()
    )
    return frame["label"].to_numpy(), frame.select(DENSE).to_numpy(), frame.select(SPARSE).to_numpy()


def read_shuffled(file: Path, table_rows: list[int]) -> list[np.ndarray]:
    arrays = read(file, table_rows)
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [array.take(order, axis=0) for array in arrays]
