"""Scoring files into one output file, or into a folder of parts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import NotRequired, TypedDict, TypeVar

import pyarrow as pa

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.joins.unmatched import Unmatched
from rayrec.data.passes import EncodedChunk, GroupResults
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import SplitGroup
from rayrec.inference.files import Opened, Scorer, map_in_threads, open_files
from rayrec.inference.kept_columns import ALL, after_kept, with_all
from rayrec.inference.kept_from_files import KeptColumns, all_names, columns_of_inputs
from rayrec.inference.model import checked_options
from rayrec.inference.output import TEXT_OR_TABLES, Output
from rayrec.inference.parts import Draft, Drafts, PartsOutput, names_folder
from rayrec.inference.protected import files_named_in
from rayrec.inference.record_columns import reads_records, record_fields
from rayrec.inference.runner import Runner, in_this_process
from rayrec.storage import Location
from rayrec.tasks.base import PredictOptions, Task

T = TypeVar("T")


class PredictionResult(TypedDict):
    """How many rows were scored, and the full name of the file or folder that holds their predictions."""

    rows: int
    output: str
    unmatched: NotRequired[dict[str, float]]
    """By side table, the fraction of the rows whose key it lacks."""


def predict_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    out: str,
    keep: Sequence[str],
    options: PredictOptions,
    run: Runner = in_this_process,
    device: str = "auto",
) -> PredictionResult:
    """Write a prediction for each row of `inputs` to `out`.

    No row may be skipped, or the rest would not line up with the input.
    """
    task = snapshot.build_task()
    checked_options(task, *options)
    protected = [*inputs, *files_named_in(snapshot.config.data, snapshot.config.features)]
    with ExitStack() as stack:
        opened, kept = _open_with_kept_columns(stack, snapshot, task, inputs, keep, run)
        predict = partial(_predict, Scorer(snapshot, device), options, kept, ALL in keep)
        rejects = Rejects([opened.source], None)
        unmatched = Unmatched()

        def counting(results: Iterator[tuple[T, Unmatched]]) -> Iterator[T]:
            with closing(results):  # type: ignore[type-var]
                for result, counted in results:
                    unmatched.add(counted)
                    yield result

        if not names_folder(out):
            file = Output(out, opened.files, TEXT_OR_TABLES, protected)
            return _result(file.write(counting(opened.results(predict, rejects, run))), file.location, unmatched)
        folder = PartsOutput(out, opened.files, protected)
        write_part = partial(_write_part, predict, stack.enter_context(folder.drafting()))
        drafts = [draft for draft in counting(opened.group_results(write_part, rejects, run)) if draft]
        folder.commit(drafts)
        return _result(sum(draft.num_rows for draft in drafts), folder.location, unmatched)


def _result(num_rows: int, output: Location, unmatched: Unmatched) -> PredictionResult:
    result = PredictionResult(rows=num_rows, output=str(output))
    if unmatched.shares:
        result["unmatched"] = unmatched.shares
    return result


def _open_with_kept_columns(
    stack: ExitStack, snapshot: Snapshot, task: Task, inputs: Sequence[str], keep: Sequence[str], run: Runner
) -> tuple[Opened, KeptColumns | None]:
    """Open the inputs until `stack` ends. With `*`, a column that only some files have is empty in the others."""
    data = snapshot.config.data
    opened = stack.enter_context(open_files(task, "predict", inputs, data, [name for name in keep if name != ALL]))
    if not keep and not opened.regrouped:
        return opened, None
    present = columns_of_inputs(opened.source)
    of_records: list[pa.Field] = []
    if ALL in keep and not opened.regrouped:
        if any(map(reads_records, opened.source.readers)):
            of_groups = opened.group_results(record_fields, Rejects([opened.source], None), run)
            of_records = list(dict.fromkeys(chain.from_iterable(of_groups)))
        names = with_all(keep, all_names(opened.source, present, of_records))
        # The first opening has shown that no file lacks a column that the model needs.
        data = data.model_copy(update={"optional_columns": [*data.optional_columns, *names]})
        opened = stack.enter_context(open_files(task, "predict", inputs, data, names))
    columns = opened.columns or {name: name for name in opened.regrouped}
    return opened, KeptColumns.of(opened.source, present, columns, task.number_columns(), of_records)


def _predict(
    scorer: Scorer, options: PredictOptions, kept: KeptColumns | None, keeps_all: bool, encoded: EncodedChunk
) -> tuple[pa.Table, Unmatched]:
    """A chunk's predictions, after the `kept` columns of its input, and the count of its unmatched rows."""
    predictions = scorer.model.predict_rows(encoded.rows, options)
    if kept:
        predictions = after_kept(kept.take(encoded.table), predictions, keeps_all)
    return predictions, Unmatched.of(encoded.group.encoder, encoded)


def _write_part(
    predict: Callable[[EncodedChunk], tuple[pa.Table, Unmatched]], drafts: Drafts, group: SplitGroup
) -> GroupResults[tuple[Draft | None, Unmatched]]:
    """Score a group into a draft. It stops at the first chunk with a bad row, since that ends the command."""
    bad_rows: list[BadRow] = []
    unmatched = Unmatched()

    def tables() -> Iterator[pa.Table]:
        with closing(map_in_threads(predict, group)) as results:
            for (table, counted), bad in results:
                if bad:
                    bad_rows.extend(bad)
                    return
                unmatched.add(counted)
                yield table

    draft = drafts.write(tables())
    yield (draft, unmatched), bad_rows
