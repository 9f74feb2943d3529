"""Permutation importance: how much worse a model gets when one column's cells are shuffled among the rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.columns import cells
from rayrec.data.rows import Rows
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.runtime.process import computing
from rayrec.tasks.base import Metrics
from rayrec.tasks.evaluation import ImportanceSetup


class Reservoir:
    """Rows drawn evenly from the whole input. Shuffling among neighbours would miss what changes slowly."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._random = np.random.default_rng(0)
        self._parts: list[tuple[pa.Table, np.ndarray]] = []
        self._threshold = 1.0  # each row gets a random draw, and is kept while that is below this

    def add(self, table: pa.Table) -> None:
        self._keep(table, self._random.random(len(table)))
        if sum(len(draws) for _, draws in self._parts) > 1.25 * self._size:
            self._shrink()

    def table(self) -> pa.Table:
        self._shrink()
        tables = [table for table, _ in self._parts]
        return pa.table({name: _joined([table[name] for table in tables], name) for name in tables[0].column_names})

    def _keep(self, table: pa.Table, draws: np.ndarray) -> None:
        is_kept = draws < self._threshold
        if is_kept.any():
            self._parts.append((table.filter(is_kept), draws[is_kept]))

    def _shrink(self) -> None:
        all_draws = np.concatenate([draws for _, draws in self._parts])
        if len(all_draws) > self._size:
            self._threshold = np.partition(all_draws, self._size)[self._size]
            parts = self._parts
            self._parts = []
            for table, draws in parts:
                self._keep(table, draws)


def permutation_losses(model: Model, setup: ImportanceSetup, table: pa.Table) -> dict[str, Metrics]:
    """For each feature, by how much each metric gets worse. The most important comes first."""
    task = model.task
    encoder = task.inputs.encoder("evaluate")
    order = np.random.default_rng(0).permutation(len(table))

    def evaluate(shuffled: Sequence[str]) -> Rows:
        columns = {name: table[name].take(order) if name in shuffled else table[name] for name in table.column_names}
        rows, problems = encoder.encode(pa.table(columns))
        if problems:
            raise UserError(
                f"{shuffled[0]} cannot be shuffled by itself. Column {problems[0].column}: {problems[0].reason}."
            )
        return model.evaluate_rows(rows)

    losses = {}
    with computing(torch.get_num_threads()):
        unshuffled = evaluate(())
        before = task.metrics(unshuffled)
        for feature, columns in setup.features.items():
            observed = evaluate(columns)
            # Only the model's outputs: a feature may be the group column too.
            after = task.metrics(unshuffled | {name: observed[name] for name in setup.outputs})
            losses[feature] = {
                metric: _loss(before[metric], after[metric], higher) for metric, higher in task.higher_is_better.items()
            }
    return dict(sorted(losses.items(), key=lambda item: -(item[1][setup.order_by] or 0)))


def _loss(before: float | None, after: float | None, higher_is_better: bool) -> float | None:
    if before is None or after is None:
        return None
    return before - after if higher_is_better else after - before


def _joined(parts: list[pa.ChunkedArray], name: str) -> pa.Array:
    """The parts of a column as one array. Where files or chunks hold it in different types, it becomes text."""
    if len({part.type for part in parts}) == 1:
        return pa.concat_arrays([part.combine_chunks() for part in parts])
    if any(pa.types.is_nested(part.type) for part in parts):
        raise UserError(f"--importance needs the lists of column {name} to have one type in all files.")
    without_floats = (part.cast(pa.string()) if pa.types.is_floating(part.type) else part for part in parts)
    return pa.concat_arrays([cells.id_text(part, name) for part in without_floats])
