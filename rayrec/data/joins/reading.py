"""Reading a side table from its files, and finding where in them one of its rows is."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from rayrec.data.blocks import encode_chunk
from rayrec.data.columns import cells
from rayrec.data.config import DataConfig, JoinConfig
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.joins.names import columns_in
from rayrec.data.passes import PendingChunk, chunks_of
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Problem, Rows
from rayrec.data.source import Source
from rayrec.errors import UserError

MAX_BYTES = 2**31
"""The most memory that the used columns of a side table may take, with its index."""
INDEX_BYTES_PER_ROW = 64
_READING_KEYS = {*ReadingConfig.model_fields, "where"}
_ADVISED_KEY = re.compile(rf"(?<![\w/.])data\.({'|'.join(_READING_KEYS)})\b")


@dataclass(frozen=True)
class _NumberParser:
    """The encoder of a side table's source. It parses the columns of numbers, and leaves the others as they are."""

    columns: Columns

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        parsed: Rows = {}
        problems: list[Problem] = []
        for name, kind in self.columns.items():
            if kind == "number" and not pa.types.is_nested(table[name].type):
                parsed[name], column_problems = cells.numbers(table[name], name)
                problems += column_problems
        return parsed, problems


@dataclass(frozen=True)
class SideFiles:
    """The files of the entry `name` of `data.joins`."""

    name: str
    config: JoinConfig

    def present(self) -> list[str]:
        """The names of the table's columns."""
        with self._advising_its_own_keys():
            return columns_in(self.config.path, self._data)

    def open(self, columns: Columns) -> Source:
        with self._advising_its_own_keys():
            return Source(self.config.path, _NumberParser(columns), self._data)

    def read(self, source: Source) -> pa.Table:
        """All the rows of the source that `open` gave, with each column in one piece. A bad row is refused."""
        rejects = Rejects([source], None)
        parts: dict[str, list[pa.Array]] = {name: [] for name in source.encoder.columns}
        table_bytes = input_bytes = 0
        with self._advising_its_own_keys():
            for pending in _all_chunks(source):
                encoded = encode_chunk(pending.chunk, pending.file, source.encoder)
                rejects.add(encoded.bad_rows)
                for name, arrays in parts.items():
                    arrays.append(
                        pa.array(encoded.rows[name]) if name in encoded.rows else cells.plain(encoded.table[name])
                    )
                    table_bytes += arrays[-1].nbytes
                table_bytes += INDEX_BYTES_PER_ROW * len(encoded.table)
                input_bytes += pending.chunk.nbytes
                self._check_size(table_bytes, share_read=input_bytes / source.nbytes)
        if not table_bytes:
            raise UserError(f"data.joins.{self.name}: {source.name} holds no rows.")
        return pa.table({name: self._in_one_piece(name, parts.pop(name)) for name in list(parts)})

    def places(self, columns: Columns, rows: Sequence[int]) -> list[str]:
        """The file and line of some ascending rows of the table that was read with `columns`. It reads them again."""
        source = self.open(columns)
        readers = source.readers
        places: list[str] = []
        rows_before = 0
        for pending in _all_chunks(source):
            reader = readers[pending.place[0]]
            num_rows = len(pending.encode().table)
            for row in rows:
                if 0 <= row - rows_before < num_rows:
                    (line,) = reader.line_numbers([pending.chunk.inspect().places[row - rows_before]])
                    places.append(f"{reader.name}, {reader.unit} {line}")
            if len(places) == len(rows):
                return places
            rows_before += num_rows
        raise UserError(f"{source.name} changed while it was being read.")

    @property
    def _data(self) -> DataConfig:
        return DataConfig(**self.config.model_dump(include=_READING_KEYS))

    @contextmanager
    def _advising_its_own_keys(self) -> Iterator[None]:
        """Make a reader's advice, such as to set `data.separator`, name the key that this table is read by."""
        try:
            yield
        except UserError as error:
            raise type(error)(_ADVISED_KEY.sub(rf"data.joins.{self.name}.\1", str(error))) from None

    def _check_size(self, table_bytes: int, share_read: float) -> None:
        """Refuse a table past the limit, and sooner one whose beginning shows that it will be far past it."""
        will_be_far_past = table_bytes > MAX_BYTES / 16 and table_bytes > 4 * MAX_BYTES * share_read
        if table_bytes > MAX_BYTES or (will_be_far_past and not self.config.where):
            raise UserError(
                f"data.joins.{self.name} is too large: a side table may take {MAX_BYTES / 2**30:g} GiB of memory, "
                f"counting its used columns and {INDEX_BYTES_PER_ROW} bytes for each row. Use fewer of its columns, "
                "or join it in Ray Data, with Dataset.join, and train on the result."
            )

    def _in_one_piece(self, name: str, arrays: list[pa.Array]) -> pa.Array:
        """The parts of a column as one array. Single values that files hold in different types become text."""
        types = {array.type for array in arrays} - {pa.null()}
        if len(types) > 1 and not any(map(pa.types.is_nested, types)):
            arrays = [cells.id_text(array, name) for array in arrays]
        try:
            table = pa.concat_tables([pa.table({name: array}) for array in arrays], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            listed = " and as ".join(sorted(map(str, types)))
            raise UserError(f"data.joins.{self.name}: its files hold column {name} as {listed}.") from None
        return table[name].combine_chunks()


def _all_chunks(source: Source) -> Iterator[PendingChunk]:
    for group in source.groups(0):
        yield from chunks_of(group)
