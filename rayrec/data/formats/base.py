"""The contract of a format: a `Reader` cuts a file into splits, and reads a split as chunks of bounded size.

A split can be read without reading those before it. A place says where a row is in its file, as a byte offset or a row
number: each reader chooses, and `Reader.line_numbers` translates.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.rows import BadRow, Columns
from rayrec.errors import UserError, did_you_mean

NOMINAL_ROW_BYTES = 256  # the least that a row counts for, in formats whose rows have no size as text
MAX_DEPTH = 32  # of nested values, counting the row
MAX_KEYS = 2**14  # the different columns that rows may name
SEARCHED_BYTES = 2**25  # how far into a file a column is looked for, where each row names its own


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
        """The size of the rows: `nbytes`, unless that is nominal and they turn out to be far larger."""
        return self.nbytes

    @abstractmethod
    def table(self) -> pa.Table | None:
        """The rows by the quickest way, or None if they need `inspect`."""

    @abstractmethod
    def inspect(self) -> Inspection:
        """Parse the rows with care, to tell the readable from the unreadable and give the place of each."""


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
    """Rows that `decode` parses on demand. It gives them all, or raises if any is damaged."""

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
    def chunks(self, split: int) -> Iterator[Chunk]:
        """The rows of one split, in the file's order."""

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        """Translate ascending places into the line, row or record numbers, from 1, that messages show."""
        return [place + 1 for place in places]


def even_split_sizes(total_bytes: int, split_bytes: int) -> list[int]:
    """The sizes of the splits when a range is cut every `split_bytes`. The last may be shorter."""
    num_whole, rest = divmod(total_bytes, split_bytes)
    sizes = [split_bytes] * num_whole
    if rest:
        sizes.append(rest)
    return sizes


def fold(name: str) -> str:
    """A column's name without letter case or surrounding spaces, which is how names are compared."""
    return name.strip().casefold()


def numbered_slots(count: int) -> list[str]:
    """The default names of slots, in formats that give them by position only."""
    return [f"slot{number}" for number in range(count)]


def find_columns(wanted: Columns | Iterable[str], present: Sequence[str], source: str) -> dict[str, int]:
    """The index in `present` of each wanted column. Letter case and surrounding spaces only break a tie."""
    by_folded: dict[str, list[int]] = {}
    for index, name in enumerate(present):
        by_folded.setdefault(fold(name), []).append(index)
    positions = {}
    for name in wanted:
        near = by_folded.get(fold(name), [])
        matches = [index for index in near if present[index] == name] or near
        if not matches:
            raise UserError(_no_column(name, present, source))
        if len(matches) > 1:
            raise UserError(f"{source} has {len(matches)} columns named {name}.")
        positions[name] = matches[0]
    return positions


def _no_column(name: str, present: Sequence[str], source: str) -> str:
    listed = ", ".join(present[:50]) + (", ..." if len(present) > 50 else "")
    return f"{source} has no column {name}.{did_you_mean(name, present)} Its columns: {listed}"


def find_unless_optional(
    wanted: Columns | Iterable[str], present: Sequence[str], source: str, optional: Collection[str]
) -> dict[str, int]:
    """`find_columns`, except that those of the `optional` columns that are not present are left out."""
    folded = set(map(fold, present))
    may_be_absent = set(map(fold, optional))
    names = list(wanted)
    positions = find_columns([name for name in names if fold(name) in folded], present, source)
    for name in names:
        if name not in positions and fold(name) not in may_be_absent:
            raise UserError(f"{_no_column(name, present, source).removesuffix('.')}. {optional_advice(name)}")
    return positions


def find_stored_names(
    wanted: Columns, present: Sequence[str], source: str, optional: Collection[str]
) -> dict[str, str]:
    """The file's own name for each wanted column, less the `optional` ones that it lacks. It must have at least one."""
    positions = find_unless_optional(wanted, present, source, optional) or find_columns(wanted, present, source)
    return {name: present[at] for name, at in positions.items()}


def optional_advice(name: str) -> str:
    """What to do about a column that only some of the files have."""
    return f"If only some of the data has {name}, name it in data.optional_columns to read it as empty in the rest."


def with_empty_columns(table: pa.Table, wanted: Iterable[str]) -> pa.Table:
    """The table with a column of missing values for each wanted one that it lacks."""
    present = set(table.column_names)
    for name in wanted:
        if name not in present:
            table = table.append_column(name, pa.nulls(len(table)))
    return table
