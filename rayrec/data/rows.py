"""Encoded rows, and what is known of rows that could not be encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from rayrec.data.ragged import Ragged

Rows = dict[str, Any]
"""Arrays whose first axis is the row, and Ragged ones."""

LENGTH = "length"
"""If an encoder gives this array, training batches hold rows of about one length."""
ORIGIN = "origin"
"""Where a row of input gives several encoded rows, the input row of each."""

Purpose = Literal["train", "evaluate", "predict"]
Kind = Literal["label", "number", "id", "numbers", "ids", "text", "list", "extra"]
"""`numbers` and `ids` are several in a cell: a list, or text with separators. A `list` is a whole session."""
Columns = dict[str, Kind]
"""The columns to read, in the order that a file without a header is taken to have them."""


class Problem(NamedTuple):
    """A cell that an encoder cannot use."""

    row: int
    column: str
    reason: str


@dataclass(frozen=True, order=True)
class BadRow:
    file: str
    place: int  # in the format's own unit; see Reader.line_numbers
    column: str
    reason: str
    text: str


class Encoder(Protocol):
    """Turns Arrow columns into arrays, the same way for training and for scoring."""

    @property
    def columns(self) -> Columns: ...

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        """For prediction, one encoded row for each row of `table`. If there are problems, the rows are arbitrary."""


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def rows_bytes(rows: Rows) -> int:
    return sum(array.nbytes for array in rows.values())


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    return {name: array[start:stop] for name, array in rows.items()}


def take_rows(rows: Rows, index: np.ndarray) -> Rows:
    return {name: array.take(index, axis=0) for name, array in rows.items()}


def concat_rows(parts: Sequence[Rows]) -> Rows:
    """Always a fresh, writable copy."""
    join: dict[str, Any] = {
        name: Ragged.concat if isinstance(array, Ragged) else np.concatenate for name, array in parts[0].items()
    }
    return {name: join[name]([part[name] for part in parts]) for name in parts[0]}


def as_plain_arrays(rows: Rows) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, array in rows.items():
        arrays |= {name: array.values, f"{name}/offsets": array.offsets} if isinstance(array, Ragged) else {name: array}
    return arrays


def from_plain_arrays(arrays: dict[str, np.ndarray]) -> Rows:
    return {
        name: Ragged(arrays[f"{name}/offsets"], array) if f"{name}/offsets" in arrays else array
        for name, array in arrays.items()
        if not name.endswith("/offsets")
    }
