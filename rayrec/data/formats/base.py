"""What a format provides: a file is cut into splits, and a split is read as chunks of bounded size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from rayrec.data.rows import BadRow, Columns
from rayrec.errors import UserError, did_you_mean

NOMINAL_ROW_BYTES = 256  # sizes chunks and blocks for formats whose rows have no size as text


@dataclass
class Inspection:
    """A chunk's readable rows with the place of each, and its unreadable ones."""

    table: pa.Table
    places: Sequence[int]
    bad_rows: list[BadRow] = field(default_factory=list)


class Chunk(ABC):
    """Rows that have been fetched. Parsing is left until they are asked for, so skipping is cheap."""

    nbytes: int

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

    def __post_init__(self) -> None:
        self.nbytes = len(self.rows) * NOMINAL_ROW_BYTES

    def table(self) -> pa.Table:
        return self.rows

    def inspect(self) -> Inspection:
        return Inspection(self.rows, range(self.first_row, self.first_row + len(self.rows)))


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
