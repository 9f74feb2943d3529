"""Encoded rows, and what is known of rows that could not be encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

Rows = dict[str, np.ndarray]
"""Arrays whose first axis is the row."""

Kind = Literal["label", "number", "id", "extra"]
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
        """One encoded row for each row of `table`. Rows with a problem hold arbitrary values."""


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def slice_rows(rows: Rows, start: int, stop: int) -> Rows:
    return {name: array[start:stop] for name, array in rows.items()}


def take_rows(rows: Rows, index: np.ndarray) -> Rows:
    return {name: array.take(index, axis=0) for name, array in rows.items()}


def concat_rows(parts: Sequence[Rows]) -> Rows:
    """Always a fresh, writable copy."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
