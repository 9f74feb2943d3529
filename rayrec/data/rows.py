"""Encoded rows, and what is known of rows that could not be encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from rayrec.data.ragged import Ragged

Rows = dict[str, Any]
"""Encoded rows, as named arrays: NumPy ones whose first axis is the row, and Ragged ones."""

# An encoder names its arrays freely. These names, if it uses them, mean something to the code that reads and batches.
LABEL = "label"
"""Binary labels, with further ones as `label/NAME`. Their rates show whether an input is sorted."""
WEIGHT = "weight"
"""How much each row counts in the loss and the metrics."""
TIME = "time"
"""Each row's time in seconds, which decides its side of a hold-out by time."""
LENGTH = "length"
"""Each row's length. Training batches then hold rows of about one length."""
ORIGIN = "origin"
"""For each encoded row, the input row that it came from, where one input row gives several."""

Purpose = Literal["train", "evaluate", "predict"]
"""What rows are encoded for. Prediction reads no labels."""
Kind = Literal["label", "number", "id", "numbers", "ids", "text", "list", "extra"]
"""What a column holds, which tells a reader how to parse it.

`numbers` and `ids` are several in a cell: a list, or text with separators. A `list` is a whole session. An `extra`
column is only passed through, as `predict --keep` asks.
"""
Columns = dict[str, Kind]
"""The columns to read, in the order that a file without a header is taken to have them."""


class Problem(NamedTuple):
    """A cell that an encoder cannot use."""

    row: int
    column: str
    reason: str


@dataclass(frozen=True, order=True)
class BadRow:
    """A row of input that could not be parsed or encoded: where it is, why, and its text."""

    file: str
    place: int  # in the format's own unit; see Reader.line_numbers
    column: str
    reason: str
    text: str


class Encoder(Protocol):
    """Turns Arrow columns into arrays, the same way for training and for scoring."""

    @property
    def columns(self) -> Columns:
        """The columns that `encode` needs."""

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        """The arrays for `table`, and the cells that could not be used.

        If there are such problems, the arrays may hold anything. For prediction, there must be one encoded row for each
        row of `table`.
        """


@runtime_checkable
class CacheableEncoder(Protocol):
    """An encoder whose rows may be kept on disk for later epochs and runs. Others encode their input every time."""

    def cache_key(self) -> str:
        """A text that changes whenever the same table would give other rows. For a dataclass, `digest(self)` does."""


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def rows_bytes(rows: Rows) -> int:
    return sum(array.nbytes for array in rows.values())


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    return {name: array[start:stop] for name, array in rows.items()}


def take_rows(rows: Rows, index: np.ndarray) -> Rows:
    return {name: array.take(index, axis=0) for name, array in rows.items()}


def concat_rows(parts: Sequence[Rows]) -> Rows:
    """The parts one after another, always as a fresh, writable copy."""
    joined: Rows = {}
    for name, first in parts[0].items():
        arrays = [part[name] for part in parts]
        joined[name] = Ragged.concat(arrays) if isinstance(first, Ragged) else np.concatenate(arrays)
    return joined


def as_plain_arrays(rows: Rows) -> dict[str, np.ndarray]:
    """The rows as NumPy arrays only, for storing or sending: a Ragged one becomes `NAME` and `NAME/offsets`."""
    arrays: dict[str, np.ndarray] = {}
    for name, array in rows.items():
        if isinstance(array, Ragged):
            arrays[name] = array.values
            arrays[f"{name}/offsets"] = array.offsets
        else:
            arrays[name] = array
    return arrays


def from_plain_arrays(arrays: dict[str, np.ndarray]) -> Rows:
    """The inverse of `as_plain_arrays`."""
    return {
        name: Ragged(arrays[f"{name}/offsets"], array) if f"{name}/offsets" in arrays else array
        for name, array in arrays.items()
        if not name.endswith("/offsets")
    }
