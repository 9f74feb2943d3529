"""Reading files for a trained model. The same tasks run here in order, or on Ray Data."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from uuid import uuid4

import numba

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.config import DataConfig, absolute_inputs
from rayrec.data.joins import joins
from rayrec.data.passes import EncodedChunk, GroupResults, PendingChunk, chunks_of, map_groups
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow, Purpose
from rayrec.data.source import SplitGroup
from rayrec.inference.model import Model
from rayrec.inference.network import check_device
from rayrec.inference.runner import Runner, in_this_process
from rayrec.runtime.process import computing, local_cpus
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.inputs import ScoringInput

T = TypeVar("T")
_MOST_THREADS = 8
_loaded: dict[str, Model] = {}  # the one model of this process, kept from task to task
_loading = threading.Lock()
_gpus_forbidden = threading.Event()


@contextmanager
def without_gpus() -> Iterator[None]:
    """Make all Scorers of this process use the CPU for a block. A Ray task may see GPUs that it has not reserved."""
    _gpus_forbidden.set()
    try:
        yield
    finally:
        _gpus_forbidden.clear()


class Scorer:
    """A handle on a stored model that is cheap to send to other processes. Each loads the model once."""

    def __init__(self, snapshot: Snapshot, device: str = "auto") -> None:
        """`device` is `auto`, `cpu` or `cuda`, as the process that loads the model finds them."""
        check_device(device)
        # It scores rows that are joined already, and so needs only what was made of fresh side tables.
        needed = {key: array for key, array in snapshot.replaced_state.items() if not key.startswith(joins.STATE_KEY)}
        self.snapshot = replace(snapshot, replaced_state=needed)
        self.device = device
        self.config = snapshot.config  # unpickling a config registers the user's plug-ins
        self._key = uuid4().hex

    @property
    def model(self) -> Model:
        with _loading:
            if self._key not in _loaded:
                _loaded.clear()
                _loaded[self._key] = Model(self.snapshot, "cpu" if _gpus_forbidden.is_set() else self.device)
            return _loaded[self._key]


@dataclass(frozen=True)
class Opened(ScoringInput):
    """Files that are ready to be scored."""

    def results(self, use: Callable[[EncodedChunk], T], rejects: Rejects, run: Runner) -> Iterator[T]:
        """What `use` makes of each chunk, in order."""
        return self.group_results(partial(map_in_threads, use), rejects, run)

    def group_results(self, use: Callable[[SplitGroup], GroupResults[T]], rejects: Rejects, run: Runner) -> Iterator[T]:
        """All that `use` yields for each group of splits, in order. A group is one task."""
        if self.regrouped:  # those files are only on this machine
            run = in_this_process
        try:
            yield from map_groups(use, [self.source], rejects, lambda work: run(work, self.source))
        finally:
            _loaded.clear()


@contextmanager
def open_files(
    task: Task, purpose: Purpose, inputs: Sequence[str], data: DataConfig, further: Iterable[str] = ()
) -> Iterator[Opened]:
    """Open `inputs` as the task reads them, with the `further` columns beside those that the model needs."""
    with tempfile.TemporaryDirectory() as scratch:
        opened = task.inputs.open_for_scoring(
            absolute_inputs(inputs), data, purpose, list(further), Location.of(scratch)
        )
        yield Opened(**vars(opened))


@contextmanager
def open_items(task: Task, inputs: Sequence[str], data: DataConfig, further: Iterable[str] = ()) -> Iterator[Opened]:
    """As `open_files`, for rows that describe items."""
    yield Opened(**vars(task.inputs.open_items(absolute_inputs(inputs), data, list(further))))


def map_in_threads(
    use: Callable[[EncodedChunk], T], group: SplitGroup
) -> Generator[tuple[T, list[BadRow]], None, None]:
    """Apply `use` to a group's chunks. Each thread takes a chunk from its text to its result, so no stage waits."""

    def process(pending: PendingChunk) -> tuple[T, list[BadRow]]:
        encoded = pending.encode()
        return use(encoded), encoded.bad_rows

    num_threads, torch_threads = _thread_counts(num_chunks=-(-group.nbytes // group.config.chunk_bytes))
    in_flight: deque[Future[tuple[T, list[BadRow]]]] = deque()
    with computing(torch_threads), ThreadPoolExecutor(num_threads, "rayrec-score") as pool:
        for pending in chunks_of(group):
            in_flight.append(pool.submit(process, pending))
            if len(in_flight) > 2 * num_threads:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


def _thread_counts(num_chunks: int) -> tuple[int, int]:
    """How many chunks to work on at once, and how many threads torch gets for each."""
    allowed = os.environ.get("OMP_NUM_THREADS", "")  # Ray sets it to a task's CPUs
    cpus = max(1, min(int(allowed) if allowed.isdigit() else local_cpus(), 2 * _MOST_THREADS))
    numba.get_num_threads()  # makes numba choose its threading layer
    if numba.threading_layer() == "workqueue":  # which serves only one caller at a time
        return 1, cpus
    at_once = min(cpus, num_chunks, _MOST_THREADS)
    return at_once, cpus // at_once
