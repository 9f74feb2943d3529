"""Parquet. A split is a row group."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Chunk, Reader, TableChunk, find_columns, fold
from rayrec.data.formats.parquet_sizes import row_sizes, wanted_leaves
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.remote_files import RemoteFile


class ParquetReader(Reader):
    """Reads the wanted columns of a row group in batches. A place is a row's number."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.chunk_bytes = config.chunk_bytes
        with self._open() as parquet:
            self.present = parquet.schema_arrow.names
            self.group_rows = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            self.stored_names = self._find_columns(columns, config)
            if config.order == "even":
                self.row_bytes = row_sizes(parquet, file, set(self.stored_names.values()))
            else:
                self.row_bytes = [NOMINAL_ROW_BYTES] * len(self.group_rows)
        self.first_rows = [0, *accumulate(self.group_rows)]

    def _find_columns(self, columns: Columns, config: DataConfig) -> dict[str, str]:
        """The file's own name for each wanted column."""
        present = self.present
        names = config.columns if config.columns and _renames(config.columns, present, columns) else present
        try:
            return {name: present[at] for name, at in find_columns(columns, names, self.name).items()}
        except UserError as error:
            advice = f"To read all {len(present)} by position, rename them, as in data.columns=[label,I1..I13,C1..C26]."
            raise UserError(f"{error}\n{advice}") from None

    def split_sizes(self) -> list[int]:
        return [rows * size for rows, size in zip(self.group_rows, self.row_bytes, strict=True)]

    def chunks(self, split: int) -> Iterator[Chunk]:
        first_row = self.first_rows[split]
        row_bytes = self.row_bytes[split]
        chunk_rows = max(1, self.chunk_bytes // row_bytes)
        stored = list(dict.fromkeys(self.stored_names.values()))
        with self._open(split) as parquet:
            for batch in parquet.iter_batches(chunk_rows, [split], stored, use_threads=False):
                table = pa.table({name: batch[at] for name, at in self.stored_names.items()})
                yield TableChunk(table, first_row, row_bytes)
                first_row += len(batch)

    @contextmanager
    def _open(self, group: int | None = None) -> Iterator[pq.ParquetFile]:
        """Open the file. Of an object, the wanted columns of the row group `group` are fetched ahead."""
        with self.file.open() as file:
            try:
                # A buffer keeps a huge row group from being read whole.
                parquet = pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True)
                if group is not None and isinstance(file, RemoteFile):
                    file.will_read(_column_ranges(parquet, group, set(self.stored_names.values())))
                yield parquet
            except (pa.ArrowInvalid, OSError) as error:
                raise UserError(f"{self.name} cannot be read as Parquet: {error}") from None


def _column_ranges(parquet: pq.ParquetFile, group: int, columns: Collection[str]) -> list[range]:
    """Where the pages of some columns of a row group lie in the file."""
    ranges = []
    for column in map(parquet.metadata.row_group(group).column, wanted_leaves(parquet, columns)):
        start = min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset)
        ranges.append(range(start, start + column.total_compressed_size))
    return ranges


def _renames(configured: Sequence[str], present: Sequence[str], wanted: Columns) -> bool:
    """Whether `data.columns` names a file's columns by position.

    It does if the file lacks a wanted name, has as many columns, and has none of those names in another position.
    """
    new_names = list(map(fold, configured))
    file_names = list(map(fold, present))
    if len(new_names) != len(file_names) or set(map(fold, wanted)) <= set(file_names):
        return False
    return all(old == new or old not in new_names for old, new in zip(file_names, new_names, strict=True))
