"""Choosing once for a source how the numbers in its column of times are read, so that all chunks are read alike."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells, times
from rayrec.data.columns.time_numbers import NumberReading
from rayrec.data.source import Source, Split
from rayrec.errors import UserError

_CELLS_OF_A_CHUNK = 1000


def reading_of(source: Source, times_of: Callable[[pa.Table], pa.Array | pa.ChunkedArray]) -> NumberReading:
    """The reading that suits the first rows of a source and those of its last split. `times_of` picks the column."""
    splits = [split for group in source.replace(seed=None).groups(0) for split in group.splits]
    samples = [np.zeros(0)]
    for ordered in (splits, splits[:0:-1]):
        with suppress(UserError):  # encoding the rows says what is wrong with them, and where
            if (table := _first_rows(ordered)) is not None:
                column = cells.plain(times_of(table))
                if not column.type.num_fields:
                    samples.append(times.plain_numbers(column[:: 1 + len(column) // _CELLS_OF_A_CHUNK]))
    return NumberReading.of(np.concatenate(samples))


def _first_rows(splits: Iterable[Split]) -> pa.Table | None:
    """The first chunk that has rows. A filter may leave many without any."""
    for split in splits:
        for chunk in split.reader.chunks(split.number):
            table = chunk.table()
            if table is None:
                table = chunk.inspect().table
            if len(table):
                return table
    return None
