"""Running reading tasks on Ray Data, with their results in order and a bounded number of them waiting.

Ray Data serves as an ordered pool of tasks here. A result is a record of arrays that belongs to one rank, which Ray
Data must not cut or merge, so it travels pickled in a table of one row.
"""

import math
import pickle
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from rayrec.cluster import ray_compat
from rayrec.data.preparation import Work
from rayrec.data.source import SplitGroup
from rayrec.errors import UserError
from rayrec.kernels.allocator import keep_freed_memory

_TASKS_PER_EXECUTION = 512  # Ray Data stores every task of an execution before it starts one
_context_lock = threading.Lock()  # a process has one current DataContext, and several threads open streams


@dataclass(frozen=True)
class ReaderPool:
    """The Ray Data tasks that read and encode input: how many run at once, and what each reserves."""

    count: int
    cpus: float
    block_bytes: int

    @classmethod
    def everywhere(cls, block_bytes: int, memory: int = 0) -> "ReaderPool":
        """A pool that fills the cluster: a reader for each CPU, or for as many CPUs as come with `memory` bytes."""
        total = ray.cluster_resources()
        cpus_for_memory = math.ceil(total.get("CPU", 1) * memory / total.get("memory", math.inf))
        largest_node = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        cpus = max(1, min(cpus_for_memory, int(largest_node)))
        return cls(max(1, int(total.get("CPU", 1)) // cpus), cpus, block_bytes)

    @property
    def max_waiting_bytes(self) -> int:
        """How much output may wait in the object store before the readers are paused."""
        return (self.count + 1) * self.block_bytes

    def results(self, work: Sequence[Work]) -> Iterator[Any]:
        """Run the work, and yield everything that it yields, in order."""
        with closing(self.run(work)) as references:
            yield from map(fetch, references)

    def run(self, work: Sequence[Work]) -> Generator[ray.ObjectRef, None, None]:
        """As `results`, but yield references, to pass to `fetch`."""
        context = self._data_context()
        work = _with_stored_encoders(work)
        for start in range(0, len(work), _TASKS_PER_EXECUTION):
            tasks = work[start : start + _TASKS_PER_EXECUTION]
            with _context_lock, ray.data.DataContext.current(context):
                dataset = ray.data.read_datasource(
                    _WorkDatasource(tasks), override_num_blocks=len(tasks), concurrency=self.count, num_cpus=self.cpus
                )
            with _unwrapping_user_errors():
                yield from ray_compat.block_references(dataset, self.max_waiting_bytes)

    def _data_context(self) -> ray.data.DataContext:
        with _context_lock:
            context = ray.data.DataContext.get_current().copy()
        context.enable_progress_bars = False
        context.enable_operator_progress_bars = False
        context.execution_options.preserve_order = True
        context.execution_no_progress_timeout_s = -1  # a slow step, a validation or a checkpoint holds the stream up
        context.target_max_block_size = 1  # so that every result leaves its task at once, as a block of its own
        limits = ray.data.ExecutionResources.for_limits(object_store_memory=self.max_waiting_bytes)
        context.execution_options.resource_limits = limits
        ray_compat.add_scheduler_pause(context)
        return context


def _with_stored_encoders(work: Sequence[Work]) -> list[Work]:
    """The same work, with each encoder put in the object store once, since it may hold large vocabularies."""
    stored: dict[int, ray.ObjectRef] = {}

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
    """The result behind a reference from `ReaderPool.run`. Its arrays are read-only views of the object store."""
    pickled, *buffers = (column[0].as_buffer() for column in ray.get(reference).columns)
    return pickle.loads(pickled, buffers=buffers)


@contextmanager
def _unwrapping_user_errors() -> Iterator[None]:
    """Raise a task's UserError as itself, without Ray's traceback in its message."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from None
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
