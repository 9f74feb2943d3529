"""Running reading tasks on Ray Data, with their results in order and a bounded number of them waiting.

Ray Data serves as an ordered pool of tasks here. A result is a record of arrays, which Ray Data must not cut or
merge, so it travels pickled in a table of one row.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from rayrec.cluster import ray_compat
from rayrec.cluster.background import in_background
from rayrec.cluster.cluster_follower import ClusterFollower
from rayrec.cluster.nodes import live_nodes
from rayrec.cluster.read_window import ReadWindow
from rayrec.cluster.reader_sizing import PoolSize, SizingRule, WholeCluster
from rayrec.data.preparation import Work
from rayrec.data.source import SplitGroup
from rayrec.errors import Interrupted, UserError
from rayrec.kernels.allocator import keep_freed_memory

_TASKS_PER_EXECUTION = 128  # Ray Data stores every task of an execution before it starts one
_context_lock = threading.Lock()  # a process has one current DataContext, and several threads open streams


@dataclass(frozen=True)
class ReaderPool:
    """The Ray Data tasks that read and encode input. The `rule` says how many run at once, and what each reserves."""

    rule: SizingRule
    block_bytes: int

    @classmethod
    def everywhere(cls, block_bytes: int, memory: int = 0) -> "ReaderPool":
        """A pool that fills the cluster: a reader for each CPU, or for as many CPUs as come with `memory` bytes."""
        return cls(WholeCluster(memory), block_bytes)

    def size(self) -> PoolSize:
        return self.rule(live_nodes())

    def results(self, work: Sequence[Work]) -> Iterator[Any]:
        """Run the work, and yield everything that it yields, in order."""
        with closing(self.run(work)) as references:
            yield from map(fetch, references)

    def run(self, work: Sequence[Work], blocks: int = 1, parts: int = 1) -> "Reading":
        """As `results`, but give references for `fetch`. A task yields `blocks` at a time, as `parts` results."""
        window = ReadWindow(len(work), self.size(), blocks * self.block_bytes)
        return Reading(work, window, self.rule, parts)


class Reading:
    """An iterator of references to the results of some work. Another thread may close it, which ends its tasks.

    The work is cut into executions. Each starts before the one ahead of it ends, so the readers never run dry.
    """

    def __init__(self, work: Sequence[Work], window: ReadWindow, rule: SizingRule, parts: int) -> None:
        self._work = work
        self._window = window
        self._parts = parts
        self._follower = ClusterFollower(window, rule)
        self._stored_encoders: dict[int, ray.ObjectRef] = {}
        self._executions: deque[tuple[ray_compat.WindowedExecution, Future]] = deque()
        self._num_planned = 0  # the tasks that belong to an execution
        self._lock = threading.Lock()
        self._is_closed = False

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> ray.ObjectRef:
        while started := self._current_execution():
            try:
                with self._window.waiting(), _unwrapping_user_errors():
                    reference = next(started.result())
            except StopIteration:
                with self._lock:
                    self._executions.popleft()
                continue
            except BaseException:
                self.close()
                raise
            self._window.took_result()
            if reference is not None:
                return reference
        self._follower.close()
        raise StopIteration

    def wait_until_ready(self, count: int, seconds: float) -> bool:
        """Whether so many results can be had without waiting for a task, now or within these seconds."""
        return self._window.wait_until_ready(count, seconds)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            executions = [execution for execution, _ in self._executions]
        for execution in executions:
            execution.close()
        self._follower.close()

    def _current_execution(self) -> Future | None:
        """The future of the references of the execution that has the next result. Starts the next one if it is near."""
        with self._lock:
            if self._is_closed:  # which must not pass for the end of the work
                raise Interrupted("Reading was closed.")
            readers = self._window.size.readers
            is_near = self._window.num_started + 2 * readers >= self._num_planned
            if self._num_planned < len(self._work) and (is_near or not self._executions):
                stop = min(self._num_planned + max(_TASKS_PER_EXECUTION, readers), len(self._work))
                self._start_execution(range(self._num_planned, stop))
                self._num_planned = stop
            return self._executions[0][1] if self._executions else None

    def _start_execution(self, numbers: range) -> None:
        execution = ray_compat.WindowedExecution(self._window, numbers, max(2, self._parts), self._follower.look_if_due)
        tasks = _with_stored_encoders(self._work[numbers.start : numbers.stop], self._stored_encoders)
        with _context_lock:
            context = _data_context()
            execution.govern(context)
            with ray.data.DataContext.current(context):
                dataset = ray.data.read_datasource(_WorkDatasource(tasks), override_num_blocks=len(tasks))
        self._executions.append((execution, in_background(partial(execution.start, dataset))))


def _data_context() -> ray.data.DataContext:
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = False
    context.enable_operator_progress_bars = False
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # a slow step, a validation or a checkpoint holds the stream up
    context.target_max_block_size = 1  # so that every result leaves its task at once, as a block of its own
    return context


def _with_stored_encoders(work: Sequence[Work], stored: dict[int, ray.ObjectRef]) -> list[Work]:
    """The same work, with each encoder put in the object store once, since it may hold large vocabularies."""

    def store_encoder(argument: Any) -> Any:
        if not isinstance(argument, SplitGroup):
            return argument
        if id(argument.encoder) not in stored:
            stored[id(argument.encoder)] = ray.put(argument.encoder)
        return replace(argument, encoder=stored[id(argument.encoder)])

    return [
        partial(_call_with_fetched_encoders, partial(task.func, **task.keywords), *map(store_encoder, task.args))
        for task in work
    ]


def _call_with_fetched_encoders(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    def fetch_encoder(argument: Any) -> Any:
        if not isinstance(argument, SplitGroup):
            return argument
        return replace(argument, encoder=ray.get(argument.encoder))

    return function(*map(fetch_encoder, arguments))


def fetch(reference: ray.ObjectRef) -> Any:
    """The result behind a reference from `ReaderPool.run`."""
    return unpacked(ray.get(reference))


def unpacked(block: pa.Table) -> Any:
    """The result in one of Ray Data's blocks. Its arrays are read-only views of the object store."""
    pickled, *buffers = (column[0].as_buffer() for column in block.columns)
    return pickle.loads(pickled, buffers=buffers)


@contextmanager
def _unwrapping_user_errors() -> Iterator[None]:
    """Raise a task's UserError as itself, without Ray's traceback in its message."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise


class _WorkDatasource(ray.data.Datasource):
    """A datasource with one read task for each item of the work."""

    def __init__(self, work: Sequence[Work]) -> None:
        super().__init__()
        self._work = work

    def get_name(self) -> str:
        return "Rayrec"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, per_task_row_limit: Any = None, data_context: Any = None) -> list[Any]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ray.data.ReadTask(partial(_as_blocks, work), unknown) for work in self._work]


def _as_blocks(work: Work) -> Iterator[pa.Table]:
    """Run the work, and yield each result as a table of one row, with its arrays uncopied in binary cells."""
    keep_freed_memory()
    for result in work():
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
        cells = [pa.py_buffer(pickled), *(pa.py_buffer(buffer.raw()) for buffer in buffers)]
        yield pa.table({str(number): _binary_cell(cell) for number, cell in enumerate(cells)})


def _binary_cell(content: pa.Buffer) -> pa.Array:
    offsets = pa.array([0, content.size], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, content])
