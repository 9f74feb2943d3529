"""The input columns that `predict --keep` copies from files, with one type for each throughout the output."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.columns import cells
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.partitions import partition_values
from rayrec.data.formats.text import TextReader
from rayrec.data.source import OpenedInput, Source
from rayrec.errors import UserError

_FOOTER_THREADS = 16


class InputColumns(NamedTuple):
    """All the columns of one input."""

    names: tuple[str, ...]
    schema: pa.Schema | None
    """The types that the file stores, if it is Parquet."""


def columns_of_inputs(source: Source) -> list[InputColumns]:
    """The columns of each input of a source, those of its `key=value` folders last."""

    def columns_of(opened: OpenedInput) -> InputColumns:
        reader = opened.reader
        while isinstance(inner := getattr(reader, "reader", None), Reader):
            reader = inner
        schema = None
        if isinstance(reader, ParquetReader):
            with reader.file.open() as file:
                schema = pq.read_schema(file)
            is_renamed = not set(map(fold, reader.present)) & set(map(fold, source.encoder.columns))
            names = source.config.columns if is_renamed and source.config.columns else schema.names
        elif isinstance(reader, TextReader) and not reader.present:
            names = [name.strip() for name in reader.layout.names] if reader.layout else []
        else:
            names = list(reader.present or source.encoder.columns)
        in_file = set(map(fold, names))
        folders = [key for file in opened.files[:1] for key in partition_values(file) if fold(key) not in in_file]
        return InputColumns((*names, *folders), schema)

    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        return list(pool.map(columns_of, source.opened))


def all_names(source: Source, inputs: Sequence[InputColumns]) -> list[str]:
    """The columns that any input has, in the order in which they are first met."""
    spellings: dict[str, str] = {}
    for reader, columns in zip(source.readers, inputs, strict=True):
        seen: dict[str, str] = {}
        for name in columns.names:
            if fold(name) in seen:
                raise UserError(
                    f"{reader.name} has columns named {seen[fold(name)]!r} and {name!r}, which count as one name. "
                    "Rename one, or list the columns to keep."
                )
            seen[fold(name)] = name
        spellings = spellings | {key: name for key, name in seen.items() if key not in spellings}
    return list(spellings.values())


@dataclass(frozen=True)
class KeptColumns:
    """Takes the kept columns from each chunk, as they are to be written."""

    columns: Mapping[str, str]
    """For each kept column, its name in the chunks."""
    number_types: Mapping[str, pa.DataType]
    """The columns of the chunks that are written as numbers even if they were read as text."""
    stored: frozenset[str]
    """The columns that come from Parquet alone, so that bytes are no text and NaN is no empty cell."""
    schema: pa.Schema | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        inputs: Sequence[InputColumns],
        columns: Mapping[str, str],
        number_types: Mapping[str, pa.DataType],
    ) -> "KeptColumns":
        """Settle the types, from the first rows of one input of each kind. Parts are written without a second look."""
        kinds: dict[InputColumns, list[Reader]] = {}
        for reader, kind in zip(source.readers, inputs, strict=True):
            kinds.setdefault(kind, []).append(reader)
        typed = {fold(name) for kind in kinds if kind.schema for name in kind.schema.names}
        for kind in kinds:
            typed -= set(map(fold, kind.names)) - set(map(fold, kind.schema.names if kind.schema else ()))
        kept = cls(columns, number_types, frozenset(name for name in columns if fold(name) in typed))
        types = dict.fromkeys(columns, pa.null())
        for readers in kinds.values():
            if (rows := _first_rows(readers)) is not None:
                types = {field.name: _common_type(types[field.name], field) for field in kept.take(rows[:0]).schema}
        # Records may give a column its first value in a later chunk, and they give it as text.
        unknown = {name for name, kind in types.items() if kind == pa.null()} - kept.stored
        return replace(kept, schema=pa.schema(types | dict.fromkeys(unknown, pa.string())))

    def take(self, chunk: pa.Table) -> pa.Table:
        arrays = {}
        for name, column in self.columns.items():
            values = chunk[column]
            if name not in self.stored:
                values = _from_text(values, column, self.number_types.get(column))
            arrays[name] = _cast(values, self.schema.field(name)) if self.schema else values
        return pa.table(arrays)


def _first_rows(readers: Sequence[Reader]) -> pa.Table | None:
    for reader in readers:
        for split in range(len(reader.split_sizes())):
            for chunk in reader.chunks(split):
                table = chunk.table()
                return chunk.inspect().table if table is None else table
    return None


def _common_type(earlier: pa.DataType, field: pa.Field) -> pa.DataType:
    """The type that holds a column's values from all files: the wider one, or text if one file has text."""
    if earlier in (field.type, pa.null()):
        return field.type
    both = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (earlier, field.type)]
    try:
        schemas = [pa.schema({field.name: kind}) for kind in both]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        if {pa.string(), pa.large_string()} & set(both) and not any(map(pa.types.is_nested, both)):
            return pa.string()
        raise UserError(
            f"Column {field.name} cannot be kept: it is {earlier} in some files and {field.type} in others."
        ) from None


def _cast(values: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray | pa.Array:
    if values.type == field.type:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), field.type)
    try:
        return values.cast(field.type)
    except pa.ArrowException as error:
        raise UserError(f"Column {field.name} cannot be kept: its type differs within the input ({error}).") from None


def _from_text(column: pa.ChunkedArray, name: str, kind: pa.DataType | None) -> pa.ChunkedArray | pa.Array:
    """A kept column as it is written. Text stays text, so that ids keep their zeros, unless it has a number `kind`."""
    if column.type == pa.list_(pa.binary()):
        return column.cast(pa.list_(pa.string()))
    if column.type != pa.binary():
        return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
    if kind is not None:
        values = pa.array(cells.numbers(column, name)[0], from_pandas=True)
        return pc.if_else(pc.is_finite(values), values, None).cast(kind, safe=False)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} cannot be kept: it is not UTF-8 text.") from None
