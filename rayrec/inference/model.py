"""A trained model, ready to score rows."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import find_columns
from rayrec.data.rows import Rows, concat_rows, count_rows, slice_rows
from rayrec.embeddings.group import Group
from rayrec.errors import UserError
from rayrec.tasks.base import Network, PredictOptions, Task
from rayrec.training.evaluation import scoring
from rayrec.training.runtime import build_network, local_device
from rayrec.training.snapshot import Snapshot

T = TypeVar("T")


def checked_options(task: Task, top_k: int | None, exclude_seen: bool) -> PredictOptions:
    if (top_k is not None or exclude_seen) and not task.recommends:
        raise UserError("--top-k and --exclude-seen are for session models. This one gives a score for each row.")
    if top_k is not None and top_k < 1:
        raise UserError("--top-k should be at least 1.")
    return PredictOptions(top_k, exclude_seen)


class Model:
    def __init__(self, snapshot: Snapshot, device: str = "cpu") -> None:
        self.config = snapshot.config
        self.task = snapshot.build_task()
        self.encoder = self.task.encoder("predict")
        self.network = build_network(self.config, self.task, Group(device=local_device(device)), trainable=False)
        snapshot.load(self.network)
        self.network.model.eval()

    def predict(self, table: Any, top_k: int | None = None, exclude_seen: bool = False) -> pa.Table:
        """One row of predictions for each row of `table`: Arrow, pandas, a dict of columns or a list of dicts.

        A session model gives the `top_k` (20) items, with `exclude_seen` only ones that the session lacks.
        """
        options = checked_options(self.task, top_k, exclude_seen)
        rows, problems = self.encoder.encode(self._columns_of(table))
        if problems:
            row, column, reason = min(problems)
            raise UserError(f"Row {row} (from 0), column {column}: {reason}.")
        return self.predict_rows(rows, options)

    def predict_rows(self, rows: Rows, options: PredictOptions) -> pa.Table:
        return pa.concat_tables(map(pa.table, self._in_batches(partial(self.task.predict, options=options), rows)))

    def observe_rows(self, rows: Rows) -> Rows:
        return concat_rows(list(self._in_batches(self.task.observe, rows)))

    def _in_batches(self, score: Callable[[Network, Rows], T], rows: Rows) -> Iterator[T]:
        size = self.config.eval.batch_size
        with scoring(self.network):
            yield from [
                score(self.network, slice_rows(rows, at, at + size)) for at in range(0, count_rows(rows) or 1, size)
            ]

    def _columns_of(self, table: Any) -> pa.Table:
        wanted = self.encoder.columns
        if isinstance(table, list) and not all(isinstance(row, Mapping) for row in table):
            raise UserError(f"Give each row as a dict, with keys such as {next(iter(wanted))}.")
        if isinstance(table, list):  # a key that a row lacks is a missing value
            names = dict.fromkeys(name for row in table for name in row) if table else wanted
            table = {name: [row.get(name) for row in table] for name in names}
        elif not isinstance(table, Mapping) and not hasattr(table, "iloc"):
            table = pa.table(table)
            table = dict(zip(table.column_names, table.columns, strict=True))
        present = list(table.keys())
        places = find_columns(wanted, list(map(str, present)), "The table")
        return pa.table({name: _as_arrow(table[present[at]]) for name, at in places.items()})


def _as_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # numbers among text, or integers past int64
        return pa.array(list(map(_as_text, values)))


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_as_text, value))
    return None if value is None or value is np.nan else str(value)
