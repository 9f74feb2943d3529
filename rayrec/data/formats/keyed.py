"""Formats whose every row names its own columns, and may leave some out."""

from collections.abc import Iterable

import pyarrow as pa

from rayrec.data.formats.base import SEARCHED_BYTES, find_columns, fold
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.spans import Spans
from rayrec.data.rows import Columns
from rayrec.errors import UserError

_LISTED_BYTES = 2**22  # how far a file is read to list its columns


class KeyedColumns:
    """Matches the wanted columns with the keys that a file's rows use, and builds tables of them."""

    def __init__(self, first_rows: Iterable[Spans], columns: Columns, config: ReadingConfig, source: str) -> None:
        optional = set(map(fold, config.optional_columns))
        self.columns = columns
        self.present, num_rows = _list_keys(first_rows, columns, optional, source)
        may_be_absent = optional if num_rows else set(map(fold, columns))
        absent = may_be_absent - set(map(fold, self.present))
        try:
            positions = find_columns([name for name in columns if fold(name) not in absent], self.present, source)
        except UserError as error:
            advice = f"If just these {num_rows:,} rows or only some files lack it, name it in data.optional_columns."
            raise UserError(f"{error}\n{advice}") from None
        self.stored_names = {name: self.present[positions[name]] if name in positions else name for name in columns}

    def table(self, spans: Spans) -> pa.Table:
        """The wanted columns. A key that the first rows did not have matches a column in any letter case."""
        spelling = {fold(key): key for key in self.stored_names.values()}
        present = set(self.present)
        names = [key if key in present else spelling.get(fold(key), key) for key in spans.number_keys()]
        return pa.table(spans.columns(names, self.stored_names, self.columns))


def _list_keys(first_rows: Iterable[Spans], columns: Columns, optional: set[str], source: str) -> tuple[list[str], int]:
    """The keys of a file's first rows, and the number of rows that were read for them.

    It reads on until every required column has been met: a misspelt one must not pass for one that is always empty.
    """
    required = set(map(fold, columns)) - optional
    max_bytes = SEARCHED_BYTES if columns else _LISTED_BYTES
    keys: dict[str, None] = {}
    num_rows = nbytes = 0
    for spans in first_rows:
        try:
            keys |= dict.fromkeys(spans.number_keys())
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        num_rows += len(spans.faults)
        nbytes += spans.nbytes
        if nbytes > max_bytes or (columns and required <= set(map(fold, keys))):
            break
    return list(keys), num_rows
