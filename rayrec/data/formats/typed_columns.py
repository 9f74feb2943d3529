"""Finding the wanted columns in an input that has an Arrow schema: a Parquet file, a table's file or a frame."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa

from rayrec.data.formats.base import fold
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.nested import NestedColumns, column_names
from rayrec.data.rows import Columns
from rayrec.data.tables.part import TablePart
from rayrec.errors import UserError

_MOST_NAMES_SHOWN = 50


class TypedColumns:
    """Says what must be read for the wanted columns, and makes a table of them from what was read.

    The stored names count, unless `data.columns` renames them by position or the file's `table` has renamed them.
    """

    top_level: list[str]
    """The stored columns that hold the wanted ones."""
    constants: dict[str, pa.Scalar]
    """The wanted columns whose value comes from the table, and not from the file."""

    def __init__(
        self, stored: pa.Schema, wanted: Columns, config: ReadingConfig, source: str, table: TablePart | None = None
    ) -> None:
        self._wanted = list(wanted)
        self._source = source
        self._table = table
        self._new_names: dict[str, str] = {}
        self.constants = {}
        optional = list(config.optional_columns)
        if table:
            self._schema = table.schema.renamed(stored)
            self._find_in_table(table, optional)
        else:
            self._schema = stored
            self._find_in_file(config)
        self._stored_names = dict(zip(self._schema.names, stored.names, strict=True))
        self.top_level = [self._stored_names[name] for name in self._nested.top_level]
        self.leaves = self._nested.leaves

    def _find_in_file(self, config: ReadingConfig) -> None:
        names = self._schema.names
        if config.columns and _can_rename(config.columns, names) and not _has(self._schema, self._wanted):
            if len(set(names)) < len(names):
                raise UserError(f"{self._source} has two columns of one name, so data.columns cannot rename them.")
            self._new_names = dict(zip(names, config.columns, strict=True))
            self._schema = pa.schema([field.with_name(self._new_names[field.name]) for field in self._schema])
        try:
            self._nested = NestedColumns(self._schema, self._wanted, self._source, config.optional_columns)
        except UserError as error:
            advice = "" if self._new_names else _advice_on_renaming(names, self._wanted, config)
            raise UserError(f"{error}\n{advice}".strip()) from None

    def _find_in_table(self, table: TablePart, optional: list[str]) -> None:
        """The table's schema decides which columns there are. One that the file lacks was added after it."""
        NestedColumns(table.schema.arrow, self._wanted, self._source, optional)
        absent = [] if _has(self._schema, self._wanted) else [n for n in self._wanted if not _has(self._schema, [n])]
        defaults = {fold(name): value for name, value in table.schema.defaults.items()}
        partition = {fold(name): value for name, value in table.partition.items()}
        self.constants = {name: defaults[fold(name)] for name in absent if fold(name) in defaults}
        self.constants |= {name: partition[fold(name)] for name in self._wanted if fold(name) in partition}
        in_file = [name for name in self._wanted if name not in self.constants]
        self._nested = NestedColumns(self._schema, in_file, self._source, [*optional, *absent])

    def listed(self, whole_batches: Iterator[pa.RecordBatch]) -> list[str]:
        """The names of all columns. If none is wanted, the first batch is read for the keys of any maps."""
        schema = self._table.schema.arrow if self._table else self._schema
        if self._wanted or "map<" not in schema.to_string(truncate_metadata=True, element_size_limit=2**20):
            return column_names(schema)
        names = []
        samples = [self._renamed(batch) for batch in islice(whole_batches, 1)]
        for field in schema:
            if samples and samples[0].schema.names.count(field.name) == 1:
                sample = samples[0].select([field.name])
                names += [name for name in column_names(sample.schema, sample) if "\0" not in name]
            else:
                names += column_names(pa.schema([field]))
        return names

    def leaf_of(self, name: str) -> int | None:
        """The number of the one Parquet column that holds a wanted column, or None if there is no such one."""
        if name not in self._wanted or name in self.constants:
            return None
        leaves = NestedColumns(self._schema, [name], self._source, [name]).leaves
        return leaves[0] if len(leaves) == 1 else None

    def check_map_keys(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Refuse a wanted key that no map in the first rows has. The batches are read only if a key is wanted."""
        self._nested.check_map_keys(map(self._renamed, batches))

    def extract(self, batch: pa.RecordBatch) -> pa.Table:
        """The wanted columns of a batch that holds `top_level`, or just `leaves`."""
        table = self._nested.extract(self._renamed(batch))
        if not self.constants:
            return table
        constants = {name: pa.repeat(value, len(batch)) for name, value in self.constants.items()}
        return pa.table({name: constants[name] if name in constants else table[name] for name in self._wanted})

    def _renamed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self._new_names:
            return batch.rename_columns([self._new_names[name] for name in batch.schema.names])
        if self._table is None or not batch.num_columns:
            return batch
        schema = self._table.schema.renamed(batch.schema)
        columns = [
            column if column.type == field.type else column.view(field.type)
            for column, field in zip(batch.columns, schema, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=schema)


def _has(schema: pa.Schema, names: Collection[str]) -> bool:
    """Whether a schema has all these columns."""
    try:
        NestedColumns(schema, names, "")
    except UserError:
        return False
    return True


def _moved(new_names: Sequence[str], stored_names: Sequence[str]) -> list[str]:
    """The stored columns whose names are among the new ones, but at another place."""
    folded = list(map(fold, new_names))
    return [old for old, new in zip(stored_names, folded, strict=True) if fold(old) != new and fold(old) in folded]


def _can_rename(new_names: Sequence[str], stored_names: Sequence[str]) -> bool:
    """Whether columns can be renamed by position: there are as many names, and none is in use at another place."""
    return len(new_names) == len(stored_names) and not _moved(new_names, stored_names)


def _advice_on_renaming(stored_names: Sequence[str], wanted: Sequence[str], config: ReadingConfig) -> str:
    """Why `data.columns` did not rename a file's columns or, if it is not set, a value of it that would."""
    if config.columns and len(config.columns) != len(stored_names):
        return f"data.columns does not rename them, as it has {len(config.columns)} names for {len(stored_names)}."
    if config.columns and (moved := _moved(config.columns, stored_names)):
        pairs = zip(stored_names, config.columns, strict=True)
        changes = [f"{old} for {new}" for old, new in pairs if fold(old) != fold(new)]
        return (
            f"data.columns does not rename them by position, as it has {', '.join(moved[:_MOST_NAMES_SHOWN])} at other "
            "places than the file has, which may be a mistake. If the positions are right, use the file's own names "
            f"in `features`: {', '.join(changes[:_MOST_NAMES_SHOWN])}."
        )
    names = config.usual_columns or wanted
    if config.columns or not _can_rename(names, stored_names):
        return ""
    example = ",".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        example += ",..."
    return f"To rename all {len(names)} by position, list their new names in order, as in data.columns=[{example}]."
