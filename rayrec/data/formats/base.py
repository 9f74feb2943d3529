"""What a format provides: a file is cut into splits, and a split is read as chunks of bounded size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.rows import BadRow, Columns
from rayrec.errors import UserError, did_you_mean

NOMINAL_ROW_BYTES = 256  # the least that a row counts for, in formats whose rows have no size as text


@dataclass
class Inspection:
    """A chunk's readable rows with the place of each, and its unreadable ones."""

    table: pa.Table
    places: Sequence[int]
    bad_rows: list[BadRow] = field(default_factory=list)


class Chunk(ABC):
    """Rows that have been fetched. Parsing is left until they are asked for, so skipping is cheap."""

    nbytes: int

    def true_bytes(self) -> int:
        """`nbytes`, unless that is a nominal size and the rows turn out to be far larger."""
        return self.nbytes

    @abstractmethod
    def table(self) -> pa.Table | None:
        """The rows by the quickest way, or None if they need `inspect`."""

    @abstractmethod
    def inspect(self) -> Inspection: ...


@dataclass
class TableChunk(Chunk):
    """Rows that are in Arrow already."""

    rows: pa.Table
    first_row: int
    row_bytes: int = NOMINAL_ROW_BYTES

    def __post_init__(self) -> None:
        self.nbytes = len(self.rows) * self.row_bytes

    def true_bytes(self) -> int:
        decoded = sum(_decoded_bytes(array) for column in self.rows.columns for array in column.chunks)
        return decoded if decoded > 2 * self.nbytes else self.nbytes

    def table(self) -> pa.Table:
        return self.rows

    def inspect(self) -> Inspection:
        return Inspection(self.rows, range(self.first_row, self.first_row + len(self.rows)))


def _decoded_bytes(array: pa.Array) -> int:
    """The size of an array once each index into a dictionary of texts is replaced by its text."""
    if not pa.types.is_dictionary(array.type):
        return array.nbytes
    if array.type.value_type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return 8 * len(array)
    return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0


@dataclass
class LazyChunk(Chunk):
    """Rows that are either all readable or damaged."""

    decode: Callable[[], pa.Table]
    places: Sequence[int]
    nbytes: int

    def table(self) -> pa.Table:
        return self.decode()

    def inspect(self) -> Inspection:
        return Inspection(self.decode(), self.places)


class Reader(ABC):
    """One input, examined once on the driver and then sent to whoever reads a part of it."""

    name: str
    unit = "row"
    """What `line_numbers` counts."""
    present: Sequence[str] = ()
    """All the columns that the file was found to have, wanted or not."""
    codec: str | None = None
    """How the file is compressed as a whole. If it is, `split_sizes` are guesses, and training measures them."""

    @abstractmethod
    def split_sizes(self) -> Sequence[int]:
        """The approximate bytes in each split."""

    @abstractmethod
    def chunks(self, split: int) -> Iterator[Chunk]: ...

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        """Ascending places as the numbers, from 1, that a person would look for."""
        return [place + 1 for place in places]


def fold(name: str) -> str:
    return name.strip().casefold()


def numbered_slots(count: int) -> list[str]:
    return [f"slot{number}" for number in range(count)]


def find_columns(wanted: Columns | Iterable[str], present: Sequence[str], source: str) -> dict[str, int]:
    """Where each wanted column is. Letter case and surrounding spaces count only to break a tie."""
    by_folded: dict[str, list[int]] = {}
    for index, name in enumerate(present):
        by_folded.setdefault(fold(name), []).append(index)
    found = {}
    for name in wanted:
        near = by_folded.get(fold(name), [])
        matches = [index for index in near if present[index] == name] or near
        if not matches:
            listed = ", ".join(present[:50]) + (", ..." if len(present) > 50 else "")
            raise UserError(f"{source} has no column {name}.{did_you_mean(name, present)} Its columns: {listed}")
        if len(matches) > 1:
            raise UserError(f"{source} has {len(matches)} columns named {name}.")
        found[name] = matches[0]
    return found
