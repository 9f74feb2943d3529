"""A reader that gives only the rows for which a condition holds."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import Chunk, Inspection, Reader, fold
from rayrec.data.rows import BadRow, Columns, Problem
from rayrec.data.where.evaluation import evaluate
from rayrec.data.where.syntax import Condition, columns_of
from rayrec.errors import UserError


def names_for(condition: Condition, wanted: Columns) -> dict[str, str]:
    """For each column of a condition, the name under which it is read: a wanted column's, if it is one."""
    spellings = {fold(name): name for name in wanted}
    return {name: name if name in wanted else spellings.setdefault(fold(name), name) for name in columns_of(condition)}


class FilteredReader(Reader):
    """Wraps a reader of the `wanted` columns and those of the condition. Rows keep their places."""

    def __init__(self, reader: Reader, condition: Condition, wanted: Columns, skipped: Collection[int] = ()) -> None:
        """The splits with the numbers `skipped` are known to hold no row that is kept, and are never read."""
        self.reader = reader
        self.condition = condition
        self.names = names_for(condition, wanted)
        self.only_for_filter = list({name for name in self.names.values() if name not in wanted})
        self.skipped = frozenset(skipped)
        self.name = reader.name
        self.unit = reader.unit
        self.codec = reader.codec
        self.present = reader.present

    def split_sizes(self) -> Sequence[int]:
        return [0 if split in self.skipped else size for split, size in enumerate(self.reader.split_sizes())]

    def chunks(self, split: int) -> Iterator[Chunk]:
        if split in self.skipped:
            return iter(())
        return (_FilteredChunk(self, chunk, chunk.nbytes) for chunk in self.reader.chunks(split))

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        return self.reader.line_numbers(places)

    def judge(self, table: pa.Table) -> tuple[np.ndarray, list[Problem]]:
        """Which rows are kept, and the cells that leave that open."""
        columns: Mapping[str, pa.ChunkedArray] = {name: table[read] for name, read in self.names.items()}
        return evaluate(self.condition, columns)


@dataclass
class _FilteredChunk(Chunk):
    reader: FilteredReader
    chunk: Chunk
    nbytes: int

    def true_bytes(self) -> int:
        return self.chunk.true_bytes()

    def table(self) -> pa.Table | None:
        table = self.chunk.table()
        if table is None:
            return None
        try:
            is_kept, problems = self.reader.judge(table)
        except UserError:  # `inspect` raises it again, and its caller adds the file's name
            return None
        return None if problems else self._kept(table, is_kept)

    def inspect(self) -> Inspection:
        inspection = self.chunk.inspect()
        is_kept, problems = self.reader.judge(inspection.table)
        bad_rows = list(inspection.bad_rows)
        for problem in {problem.row: problem for problem in reversed(problems)}.values():
            bad_rows.append(
                BadRow(self.reader.name, inspection.places[problem.row], problem.column, problem.reason, "")
            )
        places = np.asarray(inspection.places, np.int64)[is_kept].tolist()
        return Inspection(self._kept(inspection.table, is_kept), places, bad_rows)

    def _kept(self, table: pa.Table, is_kept: np.ndarray) -> pa.Table:
        table = table.drop_columns(self.reader.only_for_filter)
        return table if is_kept.all() else table.filter(is_kept).combine_chunks()
