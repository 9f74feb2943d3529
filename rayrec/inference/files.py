"""Evaluating, scoring and encoding files. The same tasks run here in order, or on Ray Data."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.config import SYNTHETIC, DataConfig, absolute_inputs
from rayrec.data.features import cells
from rayrec.data.feed import prefetch
from rayrec.data.files import find_files
from rayrec.data.formats.base import fold
from rayrec.data.preparing import Work, run_here
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow, Columns, Purpose, Rows, concat_rows, count_rows
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.inference.model import Model, checked_options
from rayrec.inference.output import Output
from rayrec.storage import Location
from rayrec.tasks.base import PredictOptions, Task
from rayrec.training.config import Config
from rayrec.training.runtime import computing
from rayrec.training.snapshot import Snapshot

Runner = Callable[[Sequence[Work], Source], Iterator[Any]]

_loaded: dict[str, Model] = {}  # the one model of this process, kept from task to task


def _run_here(work: Sequence[Work], source: Source) -> Iterator[Any]:
    return run_here(work)


def evaluate_files(
    snapshot: Snapshot, inputs: Sequence[str], data: DataConfig, run: Runner = _run_here
) -> dict[str, Any]:
    task = snapshot.build_task()
    with _opened(task, "evaluate", inputs, data, {}) as (source, regrouped):
        rejects = Rejects([source], data.max_bad_rows)
        observe = partial(_observe, _Scorer(snapshot))
        observed = list(_results(observe, source, rejects, _run_here if regrouped else run))
    if not (num_rows := sum(map(count_rows, observed))):
        raise UserError(f"{', '.join(inputs)} holds no usable rows.")
    rows = {"read": num_rows + len(rejects.rows), "rejected": len(rejects.rows)}
    return {"metrics": task.metrics(concat_rows(observed)), "rows": rows}


def predict_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    out: str,
    keep: Sequence[str],
    options: PredictOptions,
    data: DataConfig,
    run: Runner = _run_here,
) -> tuple[int, str]:
    """Returns the number of rows and where they are. No row may be skipped, or the rest would not line up."""
    task = snapshot.build_task()
    checked_options(task, *options)
    kinds = task.encoder().columns
    known = {fold(name): name for name in kinds}
    kept = {name: known.get(fold(name), name) for name in keep}
    output = Output(out, [file for name in inputs if not name.startswith(SYNTHETIC) for file in find_files(name)])
    with _opened(task, "predict", inputs, data, kept) as (source, regrouped):
        predict = partial(_predict, _Scorer(snapshot), options, {name: name for name in regrouped} or kept, kinds)
        tables = _results(predict, source, Rejects([source], None), _run_here if regrouped else run)
        return output.write(tables), str(output.location)


def encode_files(config: Config, inputs: Sequence[str], out: str, run: Runner = _run_here) -> tuple[int, str]:
    if (task := config.build_task()).needs_preparing:
        raise UserError("encode is for click configs: a session model's numbers depend on all of its training data.")
    with _opened(task, "train", inputs, config.data, {}) as (source, _):
        output = Output(out, source.files, [".parquet"])
        tables = _results(_as_table, source, Rejects([source], config.data.max_bad_rows), run)
        return output.write(tables), str(output.location)


@contextmanager
def _opened(
    task: Task, purpose: Purpose, inputs: Sequence[str], data: DataConfig, kept: dict[str, str]
) -> Iterator[tuple[Source, list[str]]]:
    """The source, and the columns that name its rows if they were regrouped into files that only this process sees."""
    with tempfile.TemporaryDirectory() as scratch:
        limit = None if purpose == "predict" else data.max_bad_rows
        inputs, regrouped = task.regroup(absolute_inputs(inputs), data, Location.of(scratch), limit)
        if regrouped and kept.keys() - set(regrouped):
            raise UserError(f"--keep cannot copy a click's columns to its session. The output has {regrouped[0]}.")
        encoder = task.encoder(purpose)
        extra: Columns = {name: "extra" for name in regrouped or kept.values() if name not in encoder.columns}
        changes = {"format": None} if regrouped else {"columns": data.columns or list(task.encoder().columns)}
        yield task.source(inputs, encoder, data.model_copy(update=changes), columns=encoder.columns | extra), regrouped


def _results(use: Callable[[Encoded], Any], source: Source, rejects: Rejects, run: Runner) -> Iterator[Any]:
    work = [partial(_use_group, use, group) for group in source.groups(0)]
    try:
        with closing(run(work, source)) as results:  # type: ignore[type-var]
            for result, bad_rows in results:
                rejects.add(bad_rows)
                yield result
    finally:
        _loaded.clear()


def _use_group(use: Callable[[Encoded], Any], group: SplitGroup) -> Iterator[tuple[Any, list[BadRow]]]:
    chunks = (
        encode_chunk(chunk, split.reader.name, group.encoder)
        for split in group.splits
        for chunk in split.reader.chunks(split.number)
    )
    with computing(threads=1):  # the other thread is parsing
        for encoded in prefetch(chunks):
            yield use(encoded), encoded.bad_rows[: group.config.max_bad_rows + 1]


@dataclass(frozen=True)
class _Scorer:
    snapshot: Snapshot

    @property
    def model(self) -> Model:
        key = str(self.snapshot.manifest["files"])
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = Model(self.snapshot)
        return _loaded[key]


def _observe(scorer: _Scorer, encoded: Encoded) -> Rows:
    return scorer.model.observe_rows(encoded.rows)


def _predict(
    scorer: _Scorer, options: PredictOptions, kept: dict[str, str], kinds: Columns, encoded: Encoded
) -> pa.Table:
    table = scorer.model.predict_rows(encoded.rows, options)
    for at, (name, column) in enumerate(kept.items()):
        if name in table.column_names:
            raise UserError(f"--keep {name} would give two columns of that name.")
        table = table.add_column(at, name, _as_kept(encoded.table[column], column, kinds.get(column)))
    return table


def _as_kept(column: pa.ChunkedArray, name: str, kind: str | None) -> pa.ChunkedArray | pa.Array:
    """Cells of text files stay text, so that ids keep their zeros. The label and dense columns become numbers."""
    if column.type == pa.list_(pa.binary()):
        return column.cast(pa.list_(pa.string()))
    if column.type != pa.binary():
        return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
    if kind in ("label", "number"):
        values = pa.array(cells.numbers(column, name)[0], from_pandas=True)
        return (
            values if kind == "number" else pc.if_else(pc.is_finite(values), values, None).cast(pa.int64(), safe=False)
        )
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} cannot be kept: it is not UTF-8 text.") from None


def _as_table(encoded: Encoded) -> pa.Table:
    return pa.table({name: _as_column(array) for name, array in encoded.rows.items()})


def _as_column(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    return pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32) * array.shape[1], array.ravel())
