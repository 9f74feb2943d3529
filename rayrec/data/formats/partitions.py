"""Hive partitions: a folder named `key=value` gives that column to the files below it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote, unquote_to_bytes

import pyarrow as pa

from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, Inspection, Reader
from rayrec.data.frames.layout import frame_name

Constants = Mapping[str, bytes | None]
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(file: InputFile) -> Constants:
    """The columns that the folders above a file give it, with the value of each."""
    if file.table or frame_name(file.location):  # these have all their columns, wherever they are stored
        return {}
    values = {}
    for folder in file.location.parent.path.split("/"):
        key, equals, text = folder.partition("=")
        if key and equals:
            values[unquote(key)] = None if text == _NULL else unquote_to_bytes(text)
    return values


def with_constants(table: pa.Table, constants: Constants) -> pa.Table:
    """The table with a further column for each constant."""
    for name, value in constants.items():
        table = table.append_column(name, pa.repeat(pa.scalar(value, pa.binary()), len(table)))
    return table


class PartitionReader(Reader):
    """Wraps a reader, and adds the partition columns to each of its chunks."""

    def __init__(self, reader: Reader, constants: Constants) -> None:
        self.reader = reader
        self.constants = constants
        self.name = reader.name
        self.unit = reader.unit
        self.codec = reader.codec

    def split_sizes(self) -> Sequence[int]:
        return self.reader.split_sizes()

    def chunks(self, split: int) -> Iterator[Chunk]:
        return (_PartitionChunk(chunk, self.constants, chunk.nbytes) for chunk in self.reader.chunks(split))

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        return self.reader.line_numbers(places)


@dataclass
class _PartitionChunk(Chunk):
    chunk: Chunk
    constants: Constants
    nbytes: int

    def true_bytes(self) -> int:
        return self.chunk.true_bytes()

    def table(self) -> pa.Table | None:
        table = self.chunk.table()
        return None if table is None else with_constants(table, self.constants)

    def inspect(self) -> Inspection:
        inspection = self.chunk.inspect()
        return replace(inspection, table=with_constants(inspection.table, self.constants))
