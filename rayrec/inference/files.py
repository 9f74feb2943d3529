"""Reading files for a trained model. The same tasks run here in order, or on Ray Data."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import numba
import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.config import DataConfig, absolute_inputs
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Chunk, fold
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow, Columns, Purpose
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.inference.runner import Runner, in_this_process
from rayrec.runtime.process import computing, local_cpus
from rayrec.storage import Location
from rayrec.tasks.base import Task

_MOST_THREADS = 8
_loaded: dict[str, Model] = {}  # the one model of this process, kept from task to task
_loading = threading.Lock()


class Scorer:
    """Stands for a model in tasks that may be sent elsewhere."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.config = snapshot, snapshot.config  # a config takes the user's code along
        self._key = uuid4().hex

    @property
    def model(self) -> Model:
        with _loading:
            if self._key not in _loaded:
                _loaded.clear()
                _loaded[self._key] = Model(self.snapshot)
            return _loaded[self._key]


@dataclass
class EncodedChunk(Encoded):
    chunk: Chunk

    def usable(self) -> np.ndarray:
        """For each of the chunk's rows, bad ones too, whether it is in the table."""
        if not self.bad_rows:
            return np.ones(len(self.table), bool)
        bad = [row.place for row in self.bad_rows]
        return ~np.isin(np.union1d(self.chunk.inspect().places, bad), bad)


@dataclass(frozen=True)
class Opened:
    source: Source
    files: list[InputFile]
    """The user's own."""
    columns: dict[str, str]
    """For each further column that was asked for, its name in the tables."""
    regrouped: list[str]
    """The columns that name the rows, if these were regrouped into files that only this process sees."""

    def results(self, use: Callable[[EncodedChunk], Any], rejects: Rejects, run: Runner) -> Iterator[Any]:
        """What `use` makes of each chunk, in order."""
        work = [partial(_use_group, use, group) for group in self.source.groups(0)]
        try:
            with closing((in_this_process if self.regrouped else run)(work, self.source)) as results:  # type: ignore[type-var]
                for result, bad_rows in results:
                    rejects.add(bad_rows)
                    yield result
        finally:
            _loaded.clear()


@contextmanager
def open_files(
    task: Task, purpose: Purpose, inputs: Sequence[str], data: DataConfig, further: Iterable[str] = ()
) -> Iterator[Opened]:
    with tempfile.TemporaryDirectory() as scratch:
        limit = None if purpose == "predict" else data.max_bad_rows
        to_read, regrouped = task.inputs.regroup(absolute_inputs(inputs), data, Location.of(scratch), limit)
        encoder = task.inputs.encoder(purpose)
        known = {fold(name): name for name in encoder.columns}
        columns = {
            name: _session_column(name, regrouped[0], task) if regrouped else known.setdefault(fold(name), name)
            for name in further
        }
        extra: Columns = {name: "extra" for name in regrouped or columns.values() if name not in encoder.columns}
        if regrouped:
            data = data.model_copy(update={"format": None})
        elif not data.usual_columns:
            data = data.expecting(task.inputs.usual_columns())
        source = task.inputs.source(to_read, encoder, data, columns=encoder.columns | extra)
        files = [file for name in inputs for file in find_files(name)] if regrouped else source.files
        yield Opened(source, files, columns, regrouped)


def _session_column(name: str, regrouped: str, task: Any) -> str:
    """Once clicks are joined into sessions, only the session's id is left of their columns."""
    if fold(name).replace("_", "") in (regrouped, f"{regrouped}id") or name == task.features.events.session:
        return regrouped
    raise UserError(f"Column {name} belongs to a click, not to its session. A session has only the column {regrouped}.")


def _use_group(use: Callable[[EncodedChunk], Any], group: SplitGroup) -> Iterator[tuple[Any, list[BadRow]]]:
    """Each thread takes a chunk from its text to its result, so no stage waits for another."""

    def finish(chunk: Chunk, file: str) -> tuple[Any, list[BadRow]]:
        encoded = EncodedChunk(**vars(encode_chunk(chunk, file, group.encoder)), chunk=chunk)
        return use(encoded), encoded.bad_rows[: group.config.max_bad_rows + 1]

    num_threads, each = _threads(-(-sum(split.size for split in group.splits) // group.config.chunk_bytes))
    coming: deque[Future] = deque()
    with computing(each), ThreadPoolExecutor(num_threads, "rayrec-score") as pool:
        for split in group.splits:
            for chunk in split.reader.chunks(split.number):
                coming.append(pool.submit(finish, chunk, split.reader.name))
                if len(coming) > 2 * num_threads:
                    yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def _threads(num_chunks: int) -> tuple[int, int]:
    """How many chunks to work on at once, and torch's threads for each. Ray gives a task its CPUs as OpenMP's."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    cpus = max(1, min(int(allowed) if allowed.isdigit() else local_cpus(), 2 * _MOST_THREADS))
    numba.get_num_threads()  # makes numba choose its threading layer, of which one serves only one caller at a time
    at_once = 1 if numba.threading_layer() == "workqueue" else min(cpus, num_chunks, _MOST_THREADS)
    return at_once, cpus // at_once
