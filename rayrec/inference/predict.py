"""Scoring files into one output file, or into a folder of parts."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

import pyarrow as pa

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import fold
from rayrec.data.joins.unmatched import Unmatched
from rayrec.data.passes import EncodedChunk, GroupResults
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitGroup
from rayrec.inference.files import Opened, Scorer, map_in_threads, open_files, open_items
from rayrec.inference.index.stored import find_index, model_key
from rayrec.inference.item_lists import looked_up, read_ids
from rayrec.inference.kept_columns import ALL, after_kept, with_all, with_id_column
from rayrec.inference.kept_from_files import InputColumns, KeptColumns, all_names, columns_of_inputs
from rayrec.inference.model import Model, Score, checked_options, recommender_of
from rayrec.inference.noticed import Noticed
from rayrec.inference.output import TEXT_OR_TABLES, Output
from rayrec.inference.parts import Draft, Drafts, PartsOutput, names_folder
from rayrec.inference.protected import files_named_in
from rayrec.inference.record_columns import first_record_keys, reads_records, record_fields
from rayrec.inference.runner import Runner, in_this_process
from rayrec.storage import Location, absolute
from rayrec.tasks.base import PredictOptions, Task
from rayrec.tasks.catalogue.offered import ItemSet, Offered

T = TypeVar("T")


class PredictionResult(TypedDict):
    """How many rows were scored, and the full name of the file or folder that holds their predictions."""

    rows: int
    output: str
    unmatched: NotRequired[dict[str, float]]
    """By side table, the fraction of the rows whose key it lacks."""


class RowsOutput(NamedTuple):
    """Where the output for each input row goes, and which of the row's own columns come before it."""

    name: str
    endings: Sequence[str]
    """Those that the name may have, if it is no folder."""
    keep: Sequence[str]
    id_columns: Sequence[str] = ()
    """The first of these that the input has is kept too."""
    protected: Sequence[str] = ()
    """Further inputs of the command, which it must not overwrite."""


class ItemLists(NamedTuple):
    """The items that `predict` may offer and those that it may not: each a file, some ids, or None."""

    allowed: Any = None
    excluded: Any = None


def predict_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    out: str,
    keep: Sequence[str],
    options: PredictOptions,
    run: Runner = in_this_process,
    device: str = "auto",
    lists: ItemLists | None = None,
) -> PredictionResult:
    """Write a prediction for each row of `inputs` to `out`. Unknown ids and a missing index are warned of."""
    task = snapshot.build_task()
    checked_options(task, options.top_k, options.exclude_seen)
    lists = lists or ItemLists()
    allowed = _item_set(snapshot, task, lists.allowed, "--allow-items")
    excluded = _item_set(snapshot, task, lists.excluded, "--exclude-items")
    options = options._replace(offered=Offered.of(allowed, excluded))
    if not options.exact and (why_exact := find_index(snapshot, task, read=False).why_exact):
        warnings.warn(why_exact, stacklevel=3)
    list_files = [absolute(os.fspath(name)) for name in lists if isinstance(name, str | os.PathLike)]
    output = RowsOutput(out, TEXT_OR_TABLES, keep, protected=list_files)
    score = partial(Model.predict_rows, options=options)
    return write_rows(Scorer(snapshot, device), task, inputs, score, output, run)


def write_rows(
    scorer: Scorer,
    task: Task,
    inputs: Sequence[str],
    score: Score,
    output: RowsOutput,
    run: Runner,
    of_items: bool = False,
) -> PredictionResult:
    """Write what `score` makes of each row of `inputs`, which are those of `predict` unless they are `of_items`.

    No row may be skipped, or the rest would not line up with the input.
    """
    config = scorer.config
    protected = [*inputs, *output.protected, *files_named_in(config.data, config.features)]
    with ExitStack() as stack:

        def open_inputs(data: DataConfig, further: Sequence[str]) -> Opened:
            if of_items:
                return stack.enter_context(open_items(task, inputs, data, further))
            return stack.enter_context(open_files(task, "predict", inputs, data, further))

        opened, kept = _open_with_kept_columns(open_inputs, config.data, task, output, run)
        predict = partial(_predict, scorer, score, kept, ALL in output.keep, opened.source.nbytes)
        rejects = Rejects([opened.source], None)
        noticed = Noticed()

        def counting(results: Iterator[tuple[T, Noticed]]) -> Iterator[T]:
            with closing(results):  # type: ignore[type-var]
                for result, of_result in results:
                    noticed.add(of_result)
                    yield result

        if names_folder(output.name):
            folder = PartsOutput(output.name, opened.files, protected)
            write_part = partial(_write_part, predict, stack.enter_context(folder.drafting()))
            drafts = [draft for draft in counting(opened.group_results(write_part, rejects, run)) if draft]
            folder.commit(drafts)
            num_rows, location = sum(draft.num_rows for draft in drafts), folder.location
        else:
            file = Output(output.name, opened.files, output.endings, protected)
            num_rows, location = file.write(counting(opened.results(predict, rejects, run))), file.location
    noticed.warn_of_lost_features(scorer.snapshot, task, "predict")
    return _result(num_rows, location, noticed.unmatched)


def _result(num_rows: int, output: Location, unmatched: Unmatched) -> PredictionResult:
    result = PredictionResult(rows=num_rows, output=str(output))
    if unmatched.shares:
        result["unmatched"] = unmatched.shares
    return result


def _item_set(snapshot: Snapshot, task: Task, given: Any, option: str) -> ItemSet | None:
    """The items of a list, which is the name of some files or else the ids themselves."""
    if given is None:
        return None
    recommender = recommender_of(task, option)
    is_file = isinstance(given, str | os.PathLike)
    name = os.fspath(given) if is_file else option
    ids = read_ids(given, recommender.item_column) if is_file else given
    found = looked_up(ids, recommender, name, model_key(snapshot, task))
    if found.num_unknown:
        warnings.warn(
            f"{name}: the model knows {len(found):,} of the ids. The other {found.num_unknown:,}, such as "
            f"{found.first_unknown!r}, have no effect.",
            stacklevel=4,
        )
    return found.items


def _open_with_kept_columns(
    open_inputs: Callable[[DataConfig, Sequence[str]], Opened],
    data: DataConfig,
    task: Task,
    output: RowsOutput,
    run: Runner,
) -> tuple[Opened, KeptColumns | None]:
    """Open the inputs with the columns to keep. With `*`, a column that only some files have is empty in the others."""
    keep = output.keep
    opened = open_inputs(data, [name for name in keep if name != ALL])
    if not keep and not output.id_columns and not opened.regrouped:
        return opened, None
    present = columns_of_inputs(opened.source)
    if output.id_columns and not opened.regrouped:
        keep = with_id_column(keep, output.id_columns, _names_in_all(opened.source, present))
        if not keep:
            return opened, None
        if len(keep) > len(output.keep):
            opened = open_inputs(data, keep)
    of_records: list[pa.Field] = []
    if ALL in keep and not opened.regrouped:
        if any(map(reads_records, opened.source.readers)):
            of_groups = opened.group_results(record_fields, Rejects([opened.source], None), run)
            of_records = list(dict.fromkeys(chain.from_iterable(of_groups)))
        names = with_all(keep, all_names(opened.source, present, of_records))
        # The first opening has shown that no file lacks a column that the model needs.
        data = data.model_copy(update={"optional_columns": [*data.optional_columns, *names]})
        opened = open_inputs(data, names)
    columns = opened.columns or {name: name for name in opened.regrouped}
    return opened, KeptColumns.of(opened.source, present, columns, task.number_columns(), of_records)


def _names_in_all(source: Source, present: Sequence[InputColumns]) -> list[str]:
    """The columns that every input has. Of records, the keys of the first ones are taken."""
    if all(map(reads_records, source.readers)):
        return first_record_keys(source)
    in_all = set.intersection(*(set(map(fold, columns.names)) for columns in present))
    return [name for name in present[0].names if fold(name) in in_all]


def _predict(
    scorer: Scorer, score: Score, kept: KeptColumns | None, keeps_all: bool, source_bytes: int, encoded: EncodedChunk
) -> tuple[pa.Table, Noticed]:
    """A chunk's predictions, after the `kept` columns of its input, and what was noticed of its rows."""
    predictions = score(scorer.model, encoded.rows)
    if kept:
        predictions = after_kept(kept.take(encoded.table), predictions, keeps_all)
    return predictions, Noticed.of(encoded, source_bytes)


def _write_part(
    predict: Callable[[EncodedChunk], tuple[pa.Table, Noticed]], drafts: Drafts, group: SplitGroup
) -> GroupResults[tuple[Draft | None, Noticed]]:
    """Score a group into a draft. It stops at the first chunk with a bad row, since that ends the command."""
    bad_rows: list[BadRow] = []
    noticed = Noticed()

    def tables() -> Iterator[pa.Table]:
        with closing(map_in_threads(predict, group)) as results:
            for (table, of_chunk), bad in results:
                if bad:
                    bad_rows.extend(bad)
                    return
                noticed.add(of_chunk)
                yield table

    draft = drafts.write(tables())
    yield (draft, noticed), bad_rows
