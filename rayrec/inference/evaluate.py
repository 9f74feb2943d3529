"""A model's metrics on files: over all rows, for each value of a column, and what each feature adds."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.config import DataConfig
from rayrec.data.rows import Rows, count_rows, take_rows
from rayrec.errors import UserError
from rayrec.inference.evaluation_pass import CodedColumn, observe_files
from rayrec.inference.importance import Reservoir, permutation_losses
from rayrec.inference.model import Model
from rayrec.inference.runner import Runner, in_this_process
from rayrec.tasks.base import Metrics, Task


class EvaluatedRows(TypedDict):
    read: int
    rejected: int


class SliceResult(TypedDict):
    """The metrics of the rows that have one value in a column of `--by`."""

    rows: int
    metrics: Metrics


class EvaluationResult(TypedDict):
    """What `eval --json` prints."""

    metrics: Metrics
    rows: EvaluatedRows
    weight: NotRequired[str]
    unmatched: NotRequired[dict[str, float]]
    by: NotRequired[dict[str, dict[str, SliceResult]]]
    importance: NotRequired[dict[str, Metrics]]


def evaluate_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    data: DataConfig,
    run: Runner = in_this_process,
    group: str | None = None,
    by: Sequence[str] = (),
    importance_rows: int = 0,
    weight: str | None = None,
    device: str = "auto",
) -> EvaluationResult:
    """Evaluate a model on `inputs`. With `importance_rows`, also measure each feature on a sample of that size."""
    task = snapshot.build_task()
    if group and not task.has_group_metrics:
        raise UserError(f"--group does not apply: a {snapshot.config.task} model has no metric within groups.")
    importance = task.importance_setup() if importance_rows else None
    if importance_rows and not importance:
        raise UserError(f"--importance does not apply to a {snapshot.config.task} model.")
    sample = Reservoir(importance_rows)
    on_table = sample.add if importance else None
    observed = observe_files(snapshot, inputs, data, run, group, by, on_table, weight, device)
    num_rejected = len(observed.rejected) + len(observed.skipped)
    result = EvaluationResult(
        metrics=task.metrics(observed.rows),
        rows=EvaluatedRows(read=count_rows(observed.rows) + num_rejected, rejected=num_rejected),
    )
    if observed.weight_column:
        result["weight"] = observed.weight_column
    if unmatched := observed.noticed.unmatched.shares:
        result["unmatched"] = unmatched
    observed.noticed.warn_of_lost_features(snapshot, task, "evaluate")
    if by:
        result["by"] = {name: _by_value(task, observed.rows, column) for name, column in observed.by.items()}
    if importance:
        # This part runs here, which may be a cluster's head without a GPU.
        model = Model(observed.snapshot, "cpu" if device == "cpu" else "auto")
        result["importance"] = permutation_losses(model, importance, sample.table())
    return result


def _by_value(task: Task, rows: Rows, column: CodedColumn) -> dict[str, SliceResult]:
    """The metrics for each value of a column, the most frequent value first."""
    values = column.values
    counts = np.bincount(column.codes, minlength=len(values))
    members = np.split(np.argsort(column.codes, kind="stable"), np.cumsum(counts))
    return {
        values[code]: SliceResult(rows=len(members[code]), metrics=task.metrics(take_rows(rows, members[code])))
        for code in sorted(np.flatnonzero(counts), key=lambda code: (-counts[code], values[code]))
    }
