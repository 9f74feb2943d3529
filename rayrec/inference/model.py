"""A trained model, ready to score rows."""

import copy
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numba
import numpy as np
import pyarrow as pa
import torch

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.rows import Rows, concat_rows, count_rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import EmbeddingLookup
from rayrec.errors import UserError
from rayrec.inference.frames import wanted_columns
from rayrec.inference.kept_columns import ALL, Keep, after_kept, column_names, kept_of
from rayrec.inference.network import network_on, open_network, scoring_device
from rayrec.runtime.out_of_memory import LOADING, SCORING, explaining_lack_of_memory
from rayrec.tasks.base import PredictOptions, Task
from rayrec.tasks.export import Graph
from rayrec.tasks.network import Network

T = TypeVar("T")
M = TypeVar("M", bound="Model")
_FEW_ROWS = 1024  # waking a second thread would take longer than the kernels
_gpu_turn = threading.Lock()  # one batch at a time, so that a GPU's memory need not grow with the threads


def checked_options(task: Task, top_k: int | None, exclude_seen: bool) -> PredictOptions:
    """The options of `predict`, if they apply to this task."""
    if (top_k is not None or exclude_seen) and not task.recommends:
        raise UserError("--top-k and --exclude-seen are for session models, and others that recommend items.")
    if top_k is not None and top_k < 1:
        raise UserError("--top-k should be at least 1.")
    return PredictOptions(top_k, exclude_seen)


class Model:
    """A trained model. Its copies and pickles give the same scores, in this process or another."""

    def __init__(self, snapshot: Snapshot, device: str = "cpu", mmap: bool | None = None) -> None:
        self.snapshot = snapshot
        self.config = snapshot.config
        self.task = snapshot.build_task()
        self.encoder = self.task.inputs.encoder("predict")
        with explaining_lack_of_memory(LOADING):
            self.network = open_network(snapshot, self.task, ProcessGroup(device=scoring_device(device)), mmap)
        self._wanted = self.encoder.columns

    @property
    def device(self) -> torch.device:
        """Where the dense part computes. The tables are always on the host."""
        return self.network.group.device

    def on_cpu(self) -> Self:
        """A copy that computes on the CPU, and shares this model's tables."""
        return _assembled(type(self), self._state() | {"network": self._network_on_host()})

    def __copy__(self) -> Self:
        return _assembled(type(self), self._state())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return _assembled(type(self), copy.deepcopy(self._state(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model with its plug-ins' code.

        The tables, side tables too, are left to the caller's pickler, which may pass large arrays without copying them.
        A model on a GPU travels in host memory, and goes to a GPU again if the process that unpickles it has one.
        """
        from rayrec.inference.pickling import dumps_with_code

        network = self._network_on_host()
        dense_network = copy.copy(network)
        dense_network.tables = None
        device = "cpu" if self.device.type == "cpu" else "auto"
        if isinstance(self.encoder, JoiningEncoder):
            self.encoder.loaded()
        without_tables, buffers = dumps_with_code(self._state() | {"network": dense_network})
        return _unpickled, (without_tables, network.tables, device, type(self), buffers)

    def predict(self, table: Any, top_k: int | None = None, exclude_seen: bool = False, *, keep: Keep = ()) -> pa.Table:
        """One row of predictions for each row of `table`: Arrow, pandas, Polars, a dict of columns or a list of dicts.

        They come after the input columns that `keep` names, where `*` stands for all. A session model gives the
        `top_k` (20) items, with `exclude_seen` only ones that the session lacks.
        """
        options = checked_options(self.task, top_k, exclude_seen)
        table = _without_polars(table)
        predictions = self.predict_rows(self._encoded(table), options)
        if names := column_names(keep):
            kept = kept_of(table, names)
            if kept.num_columns and len(kept) != len(predictions):
                raise UserError(f"The kept columns have {len(kept):,} rows, but the others {len(predictions):,}.")
            return after_kept(kept, predictions, ALL in names)
        return predictions

    def onnx_inputs(self, table: Any) -> dict[str, np.ndarray]:
        """The rows of `table` as the inputs of this model's exported graph."""
        return self._graph.inputs(self._encoded(_without_polars(table)))

    def predict_rows(self, rows: Rows, options: PredictOptions) -> pa.Table:
        """The predictions for rows that are encoded already."""
        return pa.concat_tables(map(pa.table, self._in_batches(partial(self.task.predict, options=options), rows)))

    def evaluate_rows(self, rows: Rows) -> Rows:
        """What the task's `eval_step` gives for encoded, labelled rows."""
        return concat_rows(self._in_batches(self.task.eval_step, rows))

    def export_graph(self, options: PredictOptions) -> Graph:
        graph = self.task.export_graph(self._network_on_host(), options)
        if graph is None:
            raise UserError(f"A {self.config.task} model cannot be exported: its task defines no export graph.")
        return graph

    @cached_property
    def _graph(self) -> Graph:
        return self.export_graph(PredictOptions())

    def _network_on_host(self) -> Network:
        return network_on(torch.device("cpu"), self.network, self.config, self.task)

    def _state(self) -> dict[str, Any]:
        """The attributes but for the export graph, which is made again on demand."""
        return {name: value for name, value in vars(self).items() if name != "_graph"}

    def _encoded(self, table: Any) -> Rows:
        rows, problems = self.encoder.encode(wanted_columns(table, self._wanted, self.config.data.optional_columns))
        if problems:
            row, column, reason = min(problems)
            raise UserError(f"Row {row} (from 0), column {column}: {reason}.")
        return rows

    @explaining_lack_of_memory(SCORING)
    def _in_batches(self, score: Callable[[Network, Rows], T], rows: Rows) -> list[T]:
        """What `score` gives for each batch of the rows. Without rows, there is one empty batch."""
        size = self.config.eval.batch_size
        count = count_rows(rows)
        turn = nullcontext() if self.device.type == "cpu" else _gpu_turn
        with turn, torch.no_grad(), _kernel_threads(1 if count < _FEW_ROWS else torch.get_num_threads()):
            return [score(self.network, slice_rows(rows, start, start + size)) for start in range(0, count or 1, size)]


def _without_polars(table: Any) -> Any:
    """A Polars frame as an Arrow table, a lazy one after it is computed, and anything else as it is."""
    polars = sys.modules.get("polars")  # whoever has a frame has imported it
    if polars and isinstance(table, polars.LazyFrame):
        table = table.collect()
    return table.to_arrow() if polars and isinstance(table, polars.DataFrame) else table


def _assembled(kind: type[M], state: dict[str, Any]) -> M:
    model = kind.__new__(kind)
    vars(model).update(state)
    return model


def _unpickled(
    without_tables: bytes,
    tables: EmbeddingLookup,
    device: str = "cpu",
    kind: type[Model] = Model,
    buffers: Sequence[np.ndarray] = (),
) -> Model:
    from rayrec.inference.pickling import loads_with_code

    model = _assembled(kind, loads_with_code(without_tables, buffers))
    model.network.tables = tables
    model.network = network_on(scoring_device(device), model.network, model.config, model.task)
    return model


@contextmanager
def _kernel_threads(count: int) -> Iterator[None]:
    """Limit the threads of numba's kernels, for the calling thread alone."""
    torch_threads = torch.get_num_threads()
    before = numba.get_num_threads()
    if torch.get_num_threads() != torch_threads:  # numba has just started, and set OpenMP to all cores
        torch.set_num_threads(torch_threads)
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    try:
        yield
    finally:
        numba.set_num_threads(before)
