"""Deciding which table a column's name stands for: the rows, or one of the side tables.

It is decided once, before training, and stored with the model. Columns that a table gains later change nothing.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rayrec.data.config import OWN_ROWS, SYNTHETIC, DataConfig, JoinConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import fold
from rayrec.data.formats.partitions import partition_values
from rayrec.data.formats.registry import format_of, open_for_listing
from rayrec.data.source import Source
from rayrec.errors import UserError, did_you_mean


class Origin(NamedTuple):
    """Where a column comes from: the name of a side table, or OWN_ROWS, and its name there."""

    table: str
    column: str


def resolve(
    names: Iterable[str], configs: Mapping[str, JoinConfig], present: Mapping[str, Sequence[str]]
) -> dict[str, Origin]:
    """The origin of those `names` that are not simply columns of the rows. `present` has each side table's columns."""
    keys = {fold(config.key) for config in configs.values()}
    offered = {}
    for table, config in configs.items():
        offered[table] = set(map(fold, present[table]))
        if not has_column(offered[table], config.key_in_table):
            raise UserError(
                f"data.joins.{table}: the side table has no column {config.key_in_table}."
                f"{did_you_mean(config.key_in_table, present[table])} Its columns: {', '.join(present[table][:50])}. "
                f"Name its key in data.joins.{table}.side_key or, if it has no header, its columns in "
                f"data.joins.{table}.columns."
            )

    besides_key = {table: offered[table] - {fold(config.key_in_table)} for table, config in configs.items()}

    def tables_with(name: str) -> list[str]:
        return [table for table in configs if has_column(besides_key[table], name)]

    origins = {}
    for name in names:
        if fold(name) in keys:
            continue
        table, _, column = name.partition(".")
        if table in configs and has_column(offered[table], column):
            origins[name] = Origin(table, column)
        elif table == OWN_ROWS and (tables_with(column) or column.partition(".")[0] in configs):
            origins[name] = Origin(OWN_ROWS, column)
        elif len(tables := tables_with(name)) > 1:
            raise UserError(
                f"The side tables {tables[0]} and {tables[1]} both have a column {name}. In the features, write "
                f"{tables[0]}.{name} or {tables[1]}.{name}."
            )
        elif tables:
            origins[name] = Origin(tables[0], name)
    return origins


def check_is_unambiguous(origins: Mapping[str, Origin], source: Source) -> None:
    """Refuse rows that have a column whose name the features use for that of a side table."""
    own = set(map(fold, columns_of(source)))
    for name, origin in origins.items():
        if origin.table != OWN_ROWS and (fold(name) in own or (name == origin.column and has_column(own, name))):
            theirs = f"{origin.table}.{name}" if name == origin.column else "another name for the join"
            raise UserError(
                f"Both {source.name} and the side table {origin.table} have a column {name}. In the features, write "
                f"{OWN_ROWS}.{name} for that of the rows, or use {theirs} for that of the side table."
            )


def has_column(folded_names: Collection[str], name: str) -> bool:
    """Whether `name` is among these columns, or is a member of one, as `ad.id` is of `ad`."""
    parts = fold(name).split(".")
    return any(".".join(parts[:count]) in folded_names for count in range(1, len(parts) + 1))


def columns_in(inputs: Sequence[str], data: DataConfig) -> list[str]:
    """The columns of some inputs that are yet to be opened, as their first and their last file show them."""
    return _listed([file for name in inputs if not name.startswith(SYNTHETIC) for file in find_files(name)], data)


def columns_of(source: Source) -> list[str]:
    """All the columns of a source, read or not. Where readers do not list them, the first and last file stand in."""
    listed = [name for reader in source.readers for name in reader.present]
    with suppress(UserError):  # the files were opened, so this is a fault among columns that nothing reads
        listed += _listed(source.files, source.config)
    return list(dict.fromkeys(listed))


def _listed(files: Sequence[InputFile], data: DataConfig) -> list[str]:
    filled = [file for file in files if file.size]
    names = list(data.columns or ())
    for file in dict.fromkeys(filled[:1] + filled[-1:]):
        names += [*open_for_listing(file, format_of(file, {}, data), data).present, *partition_values(file)]
    return list(dict.fromkeys(names))
