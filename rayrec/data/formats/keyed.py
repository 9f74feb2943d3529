"""Formats whose every row names its own columns, and may leave some out."""

from collections.abc import Iterable

import pyarrow as pa

from rayrec.data.formats.base import find_columns, fold
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.spans import Spans
from rayrec.data.rows import Columns
from rayrec.errors import UserError

_SEARCHED_BYTES = 2**25
_LISTED_BYTES = 2**22


class Keys:
    def __init__(self, first_rows: Iterable[Spans], columns: Columns, config: ReadingConfig, source: str) -> None:
        """Reads on until every column has been met: a misspelt one must not pass for one that is always empty."""
        optional = set(map(fold, config.optional_columns))
        present: dict[str, None] = {}
        num_rows = nbytes = 0
        for spans in first_rows:
            try:
                present |= dict.fromkeys(spans.number_keys())
            except UserError as error:
                raise UserError(f"{source}: {error}") from None
            num_rows, nbytes = num_rows + len(spans.faults), nbytes + spans.nbytes
            all_met = columns and set(map(fold, columns)) - optional <= set(map(fold, present))
            if all_met or nbytes > (_SEARCHED_BYTES if columns else _LISTED_BYTES):
                break
        self.columns, self.present = columns, list(present)
        unmet = (optional if num_rows else set(map(fold, columns))) - set(map(fold, present))
        try:
            found = find_columns([name for name in columns if fold(name) not in unmet], self.present, source)
        except UserError as error:
            advice = f"If the first {num_rows:,} rows just happen to lack it, name it in data.optional_columns."
            raise UserError(f"{error}\n{advice}") from None
        self.stored = {name: self.present[found[name]] if name in found else name for name in columns}

    def table(self, spans: Spans) -> pa.Table:
        spelling = {fold(key): key for key in self.stored.values()}
        present = set(self.present)
        names = [key if key in present else spelling.get(fold(key), key) for key in spans.number_keys()]
        return pa.table(spans.columns(names, self.stored, self.columns))
