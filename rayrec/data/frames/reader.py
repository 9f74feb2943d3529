"""Reading one part of a stored frame. A split is a few of its batches."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Chunk, Reader, TableChunk, even_split_sizes
from rayrec.data.formats.typed_columns import TypedColumns
from rayrec.data.frames.layout import BATCH_ROWS, RowRange, regrouped
from rayrec.data.rows import Columns
from rayrec.errors import UserError

_SPLIT_BATCHES = 8


class FrameReader(Reader):
    """Reads the wanted columns of a part. A place is a row's number in the whole frame."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.chunk_bytes = config.chunk_bytes
        with self._open([]) as part:
            schema = part.schema
            self.rows = RowRange.of(schema)
            self.num_batches = part.num_record_batches
            self.columns = TypedColumns(schema, columns, config, self.name)
            self.present = self.columns.listed(map(part.get_batch, range(self.num_batches)))
        self.fields = [number for number, name in enumerate(schema.names) if name in self.columns.top_level]
        self.row_bytes = NOMINAL_ROW_BYTES
        if columns:
            self.columns.check_map_keys(self._batches(range(self.num_batches)))
            for batch in self._batches(range(1)):
                self.row_bytes = max(NOMINAL_ROW_BYTES, self.columns.extract(batch).nbytes // len(batch))

    def split_sizes(self) -> list[int]:
        return [rows * self.row_bytes for rows in even_split_sizes(self.rows.num_rows, _SPLIT_BATCHES * BATCH_ROWS)]

    def chunks(self, split: int) -> Iterator[Chunk]:
        numbers = range(self.num_batches)[split * _SPLIT_BATCHES : (split + 1) * _SPLIT_BATCHES]
        first_row = self.rows.first_row + numbers.start * BATCH_ROWS
        tables = map(self.columns.extract, self._batches(numbers))
        for pieces in regrouped(tables, max(1, self.chunk_bytes // self.row_bytes)):
            table = pa.concat_tables(pieces).combine_chunks()
            yield TableChunk(table, first_row, self.row_bytes)
            first_row += len(table)

    def _batches(self, numbers: range) -> Iterator[pa.RecordBatch]:
        with self._open(self.fields) as part:
            yield from map(part.get_batch, numbers)

    @contextmanager
    def _open(self, fields: list[int]) -> Iterator[pa.RecordBatchFileReader]:
        """Open the file for the columns with these numbers, or for all if there are none."""
        with self.file.open() as file:
            try:
                yield pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
            except (pa.ArrowInvalid, OSError) as error:
                raise UserError(f"{self.file.location}, the stored copy of {self.name}, is damaged: {error}") from None
