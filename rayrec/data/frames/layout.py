"""How a frame is stored: a folder NAME.frame of Arrow IPC files, its parts, which all hold the same number of rows.

Where the parts and their batches are cut depends on the numbers of the rows alone, and not on the pieces in which the
rows arrived. The splits of a source follow these cuts, so they are the same on any cluster.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, Self, TypeVar

import pyarrow as pa

from rayrec.data.columns.layouts import without_dictionaries
from rayrec.errors import UserError
from rayrec.storage import Location

PART_ROWS = 2**18
BATCH_ROWS = 2**13
_PART = re.compile(r".*/(?P<name>[^/]+)\.frame/part-\d+\.arrow")
_FOLDER = re.compile(r".*/(?P<name>[^/]+)\.frame(\?.*)?")


class Sliceable(Protocol):
    """Some consecutive rows."""

    def __len__(self) -> int: ...

    def slice(self, offset: int, length: int) -> Self: ...


Piece = TypeVar("Piece", bound=Sliceable)


class RowRange(NamedTuple):
    """Which rows of its frame a part holds. It is stored in the metadata of the part's schema."""

    first_row: int
    num_rows: int

    @classmethod
    def of(cls, schema: pa.Schema) -> "RowRange":
        return cls(*(int(schema.metadata[name.encode()]) for name in cls._fields))


def frame_folder(parent: Location, name: str) -> Location:
    """Where the frame that messages call `name` is stored."""
    return parent / f"{name}.frame"


def frame_name(file: Location) -> str | None:
    """What messages call the frame that `file` is a part of, such as `data.train`. None if it is another file."""
    match = _PART.fullmatch(file.path)
    return match["name"] if match else None


def shown_name(name: str) -> str:
    """The name of an input as the user knows it: that of its frame, if it is the folder of one."""
    match = _FOLDER.fullmatch(name)
    return match["name"] if match else name


def parts_in(folder: Location) -> list[Location]:
    """The files of a stored frame, in the order of their rows."""
    return [file for file in folder.children() if frame_name(file)]


def regrouped(pieces: Iterable[Piece], num_rows: int) -> Iterator[list[Piece]]:
    """The same rows in groups of `num_rows`, of which the last may be shorter. Nothing is copied."""
    group: list[Piece] = []
    room = num_rows
    for piece in pieces:
        start = 0
        while start < len(piece):
            length = min(room, len(piece) - start)
            group.append(piece.slice(start, length))
            start += length
            room -= length
            if not room:
                yield group
                group, room = [], num_rows
    if group:
        yield group


def write_part(folder: Location, number: int, tables: list[pa.Table]) -> None:
    """Write the rows of `tables` as the part `number` of the frame in `folder`."""
    name = shown_name(folder.path)
    try:
        table = pa.concat_tables(map(_in_plain_layouts, tables), promote_options="permissive")
        rows = RowRange(number * PART_ROWS, len(table))
        schema = table.schema.with_metadata({field: str(value) for field, value in rows._asdict().items()})
        with (folder / f"part-{number:06}.arrow").create() as file, pa.ipc.new_file(file, schema) as writer:
            for start in range(0, len(table), BATCH_ROWS):
                writer.write_table(table.slice(start, BATCH_ROWS).combine_chunks())
    except pa.ArrowException as error:
        raise UserError(f"{name} cannot be stored as one table: {error}") from None
    except OSError as error:
        raise UserError(f"{name} cannot be stored in {folder}: {error}") from None


def _in_plain_layouts(table: pa.Table) -> pa.Table:
    return pa.Table.from_arrays(list(map(without_dictionaries, table.columns)), table.column_names)
