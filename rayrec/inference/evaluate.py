"""A model's metrics on files: over all rows, for each value of a column, and what each feature adds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.config import DataConfig
from rayrec.data.rows import Rows, count_rows, take_rows
from rayrec.errors import UserError
from rayrec.inference.evaluation_pass import observe_files
from rayrec.inference.model import Model
from rayrec.inference.runner import Runner, in_this_process
from rayrec.tasks.base import Task
from rayrec.tasks.click.importance import Sample, permutation_losses


def evaluate_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    data: DataConfig,
    run: Runner = in_this_process,
    group: str | None = None,
    by: Sequence[str] = (),
    importance_rows: int = 0,
    weight: str | None = None,
) -> dict[str, Any]:
    task = snapshot.build_task()
    if (group or importance_rows) and snapshot.config.task != "click":
        raise UserError("--group and --importance are for click models.")
    sample = Sample(importance_rows)
    observed = observe_files(snapshot, inputs, data, run, group, by, sample.add if importance_rows else None, weight)
    result: dict[str, Any] = {
        "metrics": task.metrics(observed.rows),
        "rows": {"read": count_rows(observed.rows) + len(observed.rejected), "rejected": len(observed.rejected)},
    }
    if observed.weight_column:
        result["weight"] = observed.weight_column
    if by:
        result["by"] = {name: _by_value(task, observed.rows, *coded) for name, coded in observed.values.items()}
    if importance_rows:
        result["importance"] = permutation_losses(Model(observed.snapshot), sample.table())
    return result


def _by_value(task: Task, rows: Rows, values: list[str], numbers: np.ndarray) -> dict[str, Any]:
    """The most frequent value first."""
    counts = np.bincount(numbers, minlength=len(values))
    members = np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts))
    return {
        values[at]: {"rows": len(members[at]), "metrics": task.metrics(take_rows(rows, members[at]))}
        for at in sorted(np.flatnonzero(counts), key=lambda at: (-counts[at], values[at]))
    }
