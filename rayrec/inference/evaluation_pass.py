"""One pass of a model over labelled files, which keeps a few bytes of each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import load_config
from rayrec.data.config import DataConfig
from rayrec.data.ids.spelling import id_text
from rayrec.data.rejects import Rejects
from rayrec.data.rows import ORIGIN, Rows, concat_rows, count_rows
from rayrec.errors import UserError
from rayrec.inference.files import EncodedChunk, Scorer, open_files
from rayrec.inference.noticed import Noticed
from rayrec.inference.runner import Runner
from rayrec.tasks.evaluation import GROUP, group_keys

MAX_VALUES = 10_000


class CodedColumn(NamedTuple):
    """A column to report by."""

    values: list[str]
    codes: np.ndarray
    """For each example, the place of its value in `values`."""


@dataclass
class Observed:
    """The result of a pass. Its arrays have an entry for each example, of which an input row may give several."""

    rows: Rows
    """What the task's `eval_step` gave, and with a group column its key as GROUP."""
    origins: np.ndarray
    """The number of each example's row in the input, where bad rows count too."""
    expands_rows: bool
    """Whether a row may give several examples, as a session gives one for each click but its first."""
    by: dict[str, CodedColumn]
    rejected: np.ndarray
    """The numbers of the bad rows."""
    skipped: frozenset[tuple[str, int]]
    """See `ScoringInput.skipped`. Those bad rows have no number."""
    snapshot: Snapshot
    """The model, with the settings by which it read these files."""
    weight_column: str | None
    noticed: Noticed


def observe_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    data: DataConfig,
    run: Runner,
    group: str | None = None,
    by: Sequence[str] = (),
    on_table: Callable[[pa.Table], None] | None = None,
    weight: str | None = None,
    device: str = "auto",
) -> Observed:
    """Run the task's `eval_step` on all rows of `inputs`.

    `group` and `weight` replace the model's own columns. `on_table` is called with the good rows as they were read.
    """
    task = snapshot.build_task()
    setup = task.evaluation_setup(inputs, data, group, weight)
    if setup.overrides:
        snapshot = snapshot.with_config(load_config(snapshot.config, setup.overrides))
        task = snapshot.build_task()
    further_columns = [*by, setup.group] if setup.group else by
    collector = _Collector(by)
    with open_files(task, "evaluate", inputs, setup.data, further_columns) as opened:
        group_column = opened.columns[setup.group] if setup.group else None
        by_columns = {name: opened.columns[name] for name in by}
        scorer, nbytes = Scorer(snapshot, device), opened.source.nbytes
        observe = partial(_observe_chunk, scorer, group_column, by_columns, on_table is not None, nbytes)
        for chunk in opened.results(observe, Rejects([opened.source], data.max_bad_rows), run):
            collector.add(chunk)
            if on_table:
                on_table(chunk.table)
    if not sum(map(count_rows, collector.rows)):
        raise UserError(f"{', '.join(inputs)} holds no usable rows.")
    return collector.observed(opened.skipped, snapshot, setup.weight)


class _ObservedChunk(NamedTuple):
    """What is sent back for a chunk, by a task that may run elsewhere."""

    rows: Rows
    origins: np.ndarray | slice
    """Each example's place among the chunk's good rows. A slice of all, if each of those gives one example."""
    is_usable: np.ndarray
    """For each row of the chunk, whether it is good."""
    by: dict[str, pa.DictionaryArray]
    table: pa.Table | None
    noticed: Noticed


def _observe_chunk(
    scorer: Scorer, group: str | None, by: dict[str, str], with_table: bool, source_bytes: int, encoded: EncodedChunk
) -> _ObservedChunk:
    table = encoded.table
    origins = encoded.rows.get(ORIGIN, slice(None))
    rows = scorer.model.evaluate_rows(encoded.rows)
    if group:
        rows[GROUP] = group_keys(table[group], group)[origins]
    values = {name: _distinct_values(table[column], name) for name, column in by.items()}
    noticed = Noticed.of(encoded, source_bytes)
    return _ObservedChunk(rows, origins, encoded.usable(), values, table if with_table else None, noticed)


def _distinct_values(column: pa.ChunkedArray, name: str) -> pa.DictionaryArray:
    try:
        return id_text(column, name).dictionary_encode().cast(pa.dictionary(pa.int32(), pa.string()))
    except pa.ArrowInvalid:
        raise UserError(f"--by {name}: the column holds values that are not UTF-8 text.") from None


class _Collector:
    """Joins the chunks of a pass, numbering their rows and the values of the `by` columns throughout."""

    def __init__(self, by: Sequence[str]) -> None:
        self.rows: list[Rows] = []
        self._origins: list[np.ndarray] = []
        self._rejected: list[np.ndarray] = []
        self._num_read = 0
        self._noticed = Noticed()
        self._expands_rows = False
        self._code_of: dict[str, dict[str, int]] = {name: {} for name in by}
        self._codes: dict[str, list[np.ndarray]] = {name: [] for name in by}

    def add(self, chunk: _ObservedChunk) -> None:
        self.rows.append(chunk.rows)
        self._noticed.add(chunk.noticed)
        good_rows = self._num_read + np.flatnonzero(chunk.is_usable)
        self._rejected.append(self._num_read + np.flatnonzero(~chunk.is_usable))
        self._num_read += len(chunk.is_usable)
        self._origins.append(good_rows[chunk.origins].astype(np.min_scalar_type(self._num_read)))
        self._expands_rows |= not isinstance(chunk.origins, slice)
        for name, column in chunk.by.items():
            code_of = self._code_of[name]
            codes = [code_of.setdefault(value, len(code_of)) for value in column.dictionary.to_pylist()]
            if len(code_of) > MAX_VALUES:
                raise UserError(f"--by {name}: the column has more than {MAX_VALUES:,} values. For users, try --group.")
            self._codes[name].append(np.array(codes, np.int16)[column.indices.to_numpy()][chunk.origins])

    def observed(self, skipped: frozenset[tuple[str, int]], snapshot: Snapshot, weight_column: str | None) -> Observed:
        by = {name: CodedColumn(list(self._code_of[name]), np.concatenate(self._codes[name])) for name in self._codes}
        origins, rejected = np.concatenate(self._origins), np.concatenate(self._rejected)
        rows = concat_rows(self.rows)
        return Observed(
            rows, origins, self._expands_rows, by, rejected, skipped, snapshot, weight_column, self._noticed
        )
