"""Parquet, alone or as a file of a table. A split is a row group."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Chunk, Inspection, Reader, TableChunk
from rayrec.data.formats.parquet_sizes import row_sizes
from rayrec.data.formats.typed_columns import TypedColumns
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.remote_files import RemoteFile

_FIRST_LOOK_ROWS = 4096


class ParquetReader(Reader):
    """Reads the wanted columns of a row group in batches. A place is a row's number."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.chunk_bytes = config.chunk_bytes
        with self._open() as parquet:
            groups = range(parquet.num_row_groups)
            self.group_rows = [parquet.metadata.row_group(group).num_rows for group in groups]
            self.columns = TypedColumns(parquet.schema_arrow, columns, config, self.name, file.table)
            self.paths = list(dict.fromkeys(parquet.schema.column(leaf).path for leaf in self.columns.leaves))
            self.present = self.columns.listed(_batches(parquet, _FIRST_LOOK_ROWS, groups, None))
            self.columns.check_map_keys(_batches(parquet, _FIRST_LOOK_ROWS, groups, self.paths))
            if config.order == "even":
                self.row_bytes = row_sizes(parquet, file, self.columns.leaves)
            else:
                self.row_bytes = [NOMINAL_ROW_BYTES] * len(self.group_rows)
        self.first_rows = [0, *accumulate(self.group_rows)]

    def split_sizes(self) -> list[int]:
        return [rows * size for rows, size in zip(self.group_rows, self.row_bytes, strict=True)]

    def chunks(self, split: int) -> Iterator[Chunk]:
        first_row = self.first_rows[split]
        row_bytes = self.row_bytes[split]
        chunk_rows = max(1, self.chunk_bytes // row_bytes)
        deleted = self.file.table.deleted_rows() if self.file.table else np.zeros(0, np.int64)
        with self._open(split) as parquet:
            for batch in _batches(parquet, chunk_rows, [split], self.paths):
                chunk = TableChunk(self.columns.extract(batch), first_row, row_bytes)
                start, stop = np.searchsorted(deleted, [first_row, first_row + len(batch)])
                yield _ChunkWithDeletes(chunk, deleted[start:stop]) if stop > start else chunk
                first_row += len(batch)

    def metadata(self) -> pq.FileMetaData:
        """The file's footer. It is read again, as it is too large to travel with the reader."""
        with self._open() as parquet:
            return parquet.metadata

    @contextmanager
    def _open(self, group: int | None = None) -> Iterator[pq.ParquetFile]:
        """Open the file. Of an object, the wanted columns of the row group `group` are fetched ahead."""
        with self.file.open() as file:
            try:
                # A buffer keeps a huge row group from being read whole.
                parquet = pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True)
                if group is not None and isinstance(file, RemoteFile):
                    file.will_read(_column_ranges(parquet, group, self.columns.leaves))
                yield parquet
            except (pa.ArrowInvalid, OSError) as error:
                raise UserError(f"{self.name} cannot be read as Parquet: {error}") from None


class _ChunkWithDeletes(Chunk):
    """A chunk without the rows that its table has deleted. The others keep their places."""

    def __init__(self, chunk: TableChunk, deleted: np.ndarray) -> None:
        self.chunk = chunk
        self.nbytes = chunk.nbytes
        self.kept = np.delete(np.arange(len(chunk.rows)), deleted - chunk.first_row)

    def true_bytes(self) -> int:
        return self.chunk.true_bytes()

    def table(self) -> pa.Table:
        return self.chunk.rows.take(self.kept)

    def inspect(self) -> Inspection:
        return Inspection(self.table(), (self.kept + self.chunk.first_row).tolist())


def _batches(
    parquet: pq.ParquetFile, num_rows: int, groups: Iterable[int], paths: list[str] | None
) -> Iterator[pa.RecordBatch]:
    """The columns with these paths, or else all, of some row groups. Nothing is read before a batch is asked for."""
    for group in groups:
        yield from parquet.iter_batches(num_rows, [group], paths, use_threads=False)


def _column_ranges(parquet: pq.ParquetFile, group: int, leaves: Iterable[int]) -> list[range]:
    """Where the pages of some columns of a row group lie in the file."""
    ranges = []
    for column in map(parquet.metadata.row_group(group).column, leaves):
        start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
        ranges.append(range(start, start + column.total_compressed_size))
    return ranges
