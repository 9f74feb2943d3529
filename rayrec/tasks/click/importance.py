"""How much worse a model gets when one column's cells are shuffled among the rows."""

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.columns import cells
from rayrec.data.rows import Rows
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.runtime.process import computing
from rayrec.tasks.base import Metrics
from rayrec.tasks.click.task import ClickTask


class Sample:
    """Rows drawn evenly from the whole input. Shuffling among neighbours would miss what changes slowly."""

    def __init__(self, size: int) -> None:
        self._size, self._random = size, np.random.default_rng(0)
        self._held: list[tuple[pa.Table, np.ndarray]] = []
        self._bar = 1.0  # the rows with the smallest draws are kept

    def add(self, table: pa.Table) -> None:
        draws = self._random.random(len(table))
        self._held.append((table.filter(draws < self._bar), draws[draws < self._bar]))
        if sum(len(draws) for _, draws in self._held) > 1.25 * self._size:
            self._thin()

    def table(self) -> pa.Table:
        self._thin()
        tables = [table for table, _ in self._held if len(table)]
        return pa.table({name: _joined([table[name] for table in tables], name) for name in tables[0].column_names})

    def _thin(self) -> None:
        all_draws = np.concatenate([draws for _, draws in self._held])
        if len(all_draws) > self._size:
            bar = self._bar = np.partition(all_draws, self._size)[self._size]
            self._held = [(table.filter(d < bar), d[d < bar]) for table, d in self._held if (d < bar).any()]


def permutation_losses(model: Model, table: pa.Table) -> dict[str, Metrics]:
    """For each input column, by how much each metric gets worse. The most important comes first."""
    task, order = model.task, np.random.default_rng(0).permutation(len(table))
    assert isinstance(task, ClickTask)
    encoder, weights = (
        task.inputs.encoder("evaluate"),
        {field.column: field.config.weights for field in task.fields.lists},
    )

    def observe(*shuffled: str | None) -> Rows:
        columns = {name: table[name].take(order) if name in shuffled else table[name] for name in table.column_names}
        rows, problems = encoder.encode(pa.table(columns))
        if problems:
            raise UserError(
                f"{shuffled[0]} cannot be shuffled by itself. Column {problems[0].column}: {problems[0].reason}."
            )
        return model.evaluate_rows(rows)

    with computing(torch.get_num_threads()):
        unshuffled, losses = observe(), {}
        before = task.metrics(unshuffled)
        for name in (name for name in model.encoder.columns if name not in weights.values()):
            # Only the logits: a feature may be the group column too.
            logits = {key: array for key, array in observe(name, weights.get(name)).items() if key.startswith("logit")}
            after = task.metrics(unshuffled | logits)
            losses[name] = {each: _loss(before[each], after[each], up) for each, up in task.higher_is_better.items()}
    return dict(sorted(losses.items(), key=lambda item: -(item[1]["logloss"] or 0)))


def _loss(before: float | None, after: float | None, higher_is_better: bool) -> float | None:
    if before is None or after is None:
        return None
    return before - after if higher_is_better else after - before


def _joined(parts: list[pa.ChunkedArray], name: str) -> pa.Array:
    """Files, and even chunks of one, may hold a column in different types. As text it means the same."""
    if len({part.type for part in parts}) == 1:
        return pa.concat_arrays([part.combine_chunks() for part in parts])
    if any(pa.types.is_nested(part.type) for part in parts):
        raise UserError(f"--importance needs the lists of column {name} to have one type in all files.")
    numbers = (part.cast(pa.string()) if pa.types.is_floating(part.type) else part for part in parts)
    return pa.concat_arrays([cells.id_text(part, name) for part in numbers])
