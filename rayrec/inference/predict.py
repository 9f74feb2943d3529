"""Scoring files into one output file."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.blocks import Encoded
from rayrec.data.columns import cells
from rayrec.data.rejects import Rejects
from rayrec.errors import UserError
from rayrec.inference.files import Scorer, open_files
from rayrec.inference.model import checked_options
from rayrec.inference.output import TABLES, Output
from rayrec.inference.protected import files_named_in
from rayrec.inference.runner import Runner, in_this_process
from rayrec.tasks.base import PredictOptions


def predict_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    out: str,
    keep: Sequence[str],
    options: PredictOptions,
    run: Runner = in_this_process,
    device: str = "auto",
) -> tuple[int, str]:
    """Write a prediction for each row of `inputs` to `out`, and return their number and the file's full name.

    No row may be skipped, or the rest would not line up with the input.
    """
    task = snapshot.build_task()
    checked_options(task, *options)
    with open_files(task, "predict", inputs, snapshot.config.data, keep) as opened:
        protected = [*inputs, *files_named_in(snapshot.config.data, snapshot.config.features)]
        output = Output(out, opened.files, [*TABLES, ".txt"], protected)
        kept = opened.columns or {name: name for name in opened.regrouped}
        predict = partial(_predict, Scorer(snapshot, device), options, kept, task.number_columns())
        return output.write(opened.results(predict, Rejects([opened.source], None), run)), str(output.location)


def _predict(
    scorer: Scorer, options: PredictOptions, kept: dict[str, str], kinds: dict[str, pa.DataType], encoded: Encoded
) -> pa.Table:
    """A chunk's predictions, after the `kept` columns of its input."""
    table = scorer.model.predict_rows(encoded.rows, options)
    for place, (name, column) in enumerate(kept.items()):
        if name in table.column_names:
            raise UserError(f"--keep {name} would give two columns of that name.")
        table = table.add_column(place, name, _as_kept(encoded.table[column], column, kinds.get(column)))
    return table


def _as_kept(column: pa.ChunkedArray, name: str, kind: pa.DataType | None) -> pa.ChunkedArray | pa.Array:
    """A kept column as it is written. Text stays text, so that ids keep their zeros, unless it has a number `kind`."""
    if column.type == pa.list_(pa.binary()):
        return column.cast(pa.list_(pa.string()))
    if column.type != pa.binary():
        return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column
    if kind is not None:
        values = pa.array(cells.numbers(column, name)[0], from_pandas=True)
        return pc.if_else(pc.is_finite(values), values, None).cast(kind, safe=False)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} cannot be kept: it is not UTF-8 text.") from None
