"""The input columns that `keep` puts before the predictions, and taking them from rows in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from rayrec.data.formats.base import find_columns, fold
from rayrec.errors import UserError
from rayrec.inference.frames import wanted_columns
from rayrec.settings import as_list

ALL = "*"
"""In `keep`, it stands for all the columns of the input."""
Keep = str | Sequence[str]


def column_names(given: Keep | None) -> list[str]:
    """The distinct names in an argument that takes one name or several."""
    return list(dict.fromkeys(map(str, as_list(given or ()))))


def with_all(keep: Sequence[str], present: Iterable[str]) -> list[str]:
    """The names of `keep`, with the `present` ones in the place of `*`. Each column comes once."""
    names = [name for entry in keep for name in (present if entry == ALL else [entry])]
    if ALL not in keep:
        return names
    spellings = {fold(name): name for name in present}
    return list(dict.fromkeys(name if name in present else spellings.get(fold(name), name) for name in names))


def with_id_column(keep: Sequence[str], id_columns: Sequence[str], present: Iterable[str]) -> list[str]:
    """The names of `keep`, after the first of the `id_columns` that is `present`, unless they include it."""
    spellings = {fold(name): name for name in present}
    found = next((spellings[fold(name)] for name in id_columns if fold(name) in spellings), None)
    if found is None or ALL in keep or fold(found) in map(fold, keep):
        return list(keep)
    return [found, *keep]


def names_in(table: Any) -> list[str]:
    """The columns of an Arrow table, a pandas frame, a dict of columns or a list of dicts."""
    if isinstance(table, list):
        return list(dict.fromkeys(str(key) for row in table for key in row))
    if isinstance(table, Mapping) or hasattr(table, "iloc"):
        return list(map(str, table.keys()))
    return pa.table(table).column_names


def after_kept(kept: pa.Table, predictions: pa.Table, keeps_all: bool) -> pa.Table:
    """The `kept` columns, and then the predictions.

    Logs often hold an earlier model's `score`. Where `*` brings such a column along, it becomes `input/score`.
    """
    taken = {*kept.column_names, *predictions.column_names}
    names = []
    for name in kept.column_names:
        if name in predictions.column_names:
            if not keeps_all:
                raise UserError(f"--keep {name} would give two columns of that name.")
            while name in taken:
                name = f"input/{name}"
        names.append(name)
    return pa.table([*kept.columns, *predictions.columns], [*names, *predictions.column_names])


def kept_of(table: Any, keep: Sequence[str]) -> pa.Table:
    """The columns that `keep` names, of an Arrow table, a pandas frame, a dict of columns or a list of dicts."""
    if isinstance(table, list):
        keys = dict.fromkeys(key for row in table for key in row) if table else [name for name in keep if name != ALL]
        table = {key: [row.get(key) for row in table] for key in keys}
    elif not isinstance(table, Mapping) and not hasattr(table, "iloc"):
        table = pa.table(table)
    present = names_in(table)
    columns = {}
    for name in with_all(keep, present):
        if isinstance(table, pa.Table) and name in present:  # as it is, whereas a model reads a tensor as a list
            columns[name] = table.column(find_columns([name], present, "The table")[name])
        else:
            columns[name] = wanted_columns(table, {name: "extra"}).column(0)
    return pa.table(columns)
