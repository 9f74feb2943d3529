"""The input columns that `predict --keep` copies from files, with one type for each throughout the output."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.columns import cells
from rayrec.data.formats import nested, vectors
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.partitions import partition_values
from rayrec.data.formats.text import TextReader
from rayrec.data.frames.reader import FrameReader
from rayrec.data.passes import PendingChunk
from rayrec.data.source import OpenedInput, Source, SplitGroup
from rayrec.errors import UserError
from rayrec.inference.record_columns import file_reader

_FOOTER_THREADS = 16


class InputColumns(NamedTuple):
    """All the columns of one input."""

    names: tuple[str, ...]
    schema: pa.Schema | None
    """The types that it stores, if it is Parquet or a frame. Those of a table's file are the table's."""
    file_schema: pa.Schema | None
    """The file's own schema, which in a table may be an older one."""


def columns_of_inputs(source: Source) -> list[InputColumns]:
    """The columns of each input of a source, those of its `key=value` folders last."""

    def columns_of(opened: OpenedInput) -> InputColumns:
        reader = file_reader(opened.reader)
        schema = file_schema = None
        if isinstance(reader, ParquetReader | FrameReader):
            with reader.file.open() as file:
                is_parquet = isinstance(reader, ParquetReader)
                schema = file_schema = pq.read_schema(file) if is_parquet else pa.ipc.open_file(file).schema
            if reader.file.table:
                schema = reader.file.table.schema.arrow
            elif source.config.columns and list(reader.present) != nested.column_names(schema):
                schema = pa.schema(map(pa.Field.with_name, schema, source.config.columns))
            names = schema.names
        elif isinstance(reader, TextReader) and not reader.present:
            names = [name.strip() for name in reader.layout.names] if reader.layout else []
        else:
            names = list(reader.present or source.encoder.columns)
        in_file = set(map(fold, names))
        folders = [key for file in opened.files[:1] for key in partition_values(file) if fold(key) not in in_file]
        return InputColumns((*names, *folders), schema, file_schema)

    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        return list(pool.map(columns_of, source.opened))


def all_names(source: Source, inputs: Sequence[InputColumns], of_records: Sequence[pa.Field]) -> list[str]:
    """The columns that any input has, in the order in which they are first met, and then the later keys of records."""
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
            spellings.setdefault(fold(name), name)
    for field in of_records:
        spellings.setdefault(fold(field.name), field.name)
    return list(spellings.values())


@dataclass(frozen=True)
class KeptColumns:
    """Takes the kept columns from each chunk, as they are to be written."""

    columns: Mapping[str, str]
    """For each kept column, its name in the chunks."""
    number_types: Mapping[str, pa.DataType]
    """The columns of the chunks that are written as numbers even if they were read as text."""
    stored: frozenset[str]
    """The columns that come from Parquet or frames alone, so that bytes are no text and NaN is no empty cell."""
    schema: pa.Schema | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        inputs: Sequence[InputColumns],
        columns: Mapping[str, str],
        number_types: Mapping[str, pa.DataType],
        of_records: Sequence[pa.Field] = (),
    ) -> "KeptColumns":
        """Settle the types before any task writes, from the first rows of one input of each kind and `of_records`."""
        kinds: dict[InputColumns, list[Reader]] = {}
        for reader, kind in zip(source.readers, inputs, strict=True):
            kinds.setdefault(kind, []).append(reader)
        typed = {fold(name) for kind in kinds if kind.schema for name in kind.schema.names}
        for kind in kinds:
            typed -= set(map(fold, kind.names)) - set(map(fold, kind.schema.names if kind.schema else ()))
        kept = cls(columns, number_types, frozenset(name for name in columns if fold(name) in typed))
        types = dict.fromkeys(columns, pa.null())
        group = source.groups(0)[0]
        for kind, readers in kinds.items():
            if (rows := _first_rows(readers, group)) is not None:
                for field in kept.take(rows[:0]).schema:
                    types[field.name] = _common_type(types[field.name], _as_declared(field, kind))
        not_the_models = {fold(name): name for name in columns if columns[name] not in source.encoder.columns}
        for field in of_records:
            if name := not_the_models.get(fold(field.name)):
                written = _from_text(pa.chunked_array([], field.type), name, number_types.get(columns[name]))
                types[name] = _common_type(types[name], pa.field(name, written.type))
        # A column of records may get its first value in a later chunk, and text can hold any.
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


def _first_rows(readers: Sequence[Reader], group: SplitGroup) -> pa.Table | None:
    """The first chunk of any of the readers, as a task of the same source would get it."""
    for reader in readers:
        for split in range(len(reader.split_sizes())):
            for chunk in reader.chunks(split):
                return PendingChunk(chunk, reader.name, (0, split, 0), group).encode().table
    return None


def _as_declared(field: pa.Field, kind: InputColumns) -> pa.Field:
    """A column as its table declares it now, which a file from before a change of the schema does not show."""
    if kind.schema is None or kind.schema is kind.file_schema or kind.schema.names.count(field.name) != 1:
        return field
    declared = kind.schema.field(field.name).type
    return field if vectors.is_vector(declared) else field.with_type(declared)  # a vector is read as a list


def _common_type(earlier: pa.DataType, field: pa.Field) -> pa.DataType:
    """The type that holds a column's values from all files: the wider one, or text if one file has text."""
    if earlier in (field.type, pa.null()):
        return field.type
    if pa.types.is_list(earlier) != pa.types.is_list(field.type) and pa.null() != field.type:
        lists, single = (earlier, field.type) if pa.types.is_list(earlier) else (field.type, earlier)
        if not pa.types.is_nested(single):  # records give a list of one value as that value
            return pa.list_(_common_type(lists.value_type, field.with_type(single)))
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
    if pa.types.is_list(field.type) and not pa.types.is_nested(values.type):
        single = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        values = pa.ListArray.from_arrays(np.arange(len(single) + 1, dtype=np.int32), single, mask=single.is_null())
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
        values = cells.numbers(column, name, cells.LABEL_WORDS)[0]
        fits = np.isfinite(values)
        if pa.types.is_integer(kind):  # a cast would make a valid label of 0.7
            fits &= (values == np.floor(values)) & (np.abs(values) < 2**63)
        return pa.array(values, mask=~fits).cast(kind, safe=False)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} cannot be kept: it is not UTF-8 text.") from None
