"""Starting a table from a model that kept the same rows as dense weights, as session models of format 2 did."""

from collections.abc import Collection, Iterator

import numpy as np

from rayrec.embeddings.shards import KEYS, PART_BYTES, Arrays
from rayrec.optim.row_store import WEIGHTS


def rows_among_dense(table: str, stored: Arrays) -> Iterator[Arrays]:
    """The parts of a table, from the stored dense weights or state of an `nn.Embedding` that had its name."""
    for name, array in stored.items():
        parameter, _, state = name.partition("/")
        if parameter == f"{table}.weight":
            step = max(1, PART_BYTES // array[0].nbytes)
            for start in range(0, len(array), step):
                rows = array[start : start + step]
                yield {KEYS: np.arange(start, start + len(rows)), state or WEIGHTS: rows}


def without_tables(tables: Collection[str], stored: Arrays) -> Arrays:
    """The stored dense weights or state, less what `rows_among_dense` finds for the `tables`."""
    moved = {f"{table}.weight" for table in tables}
    return {name: array for name, array in stored.items() if name.partition("/")[0] not in moved}
