"""Running reading tasks on Ray Data, with their results in order and a bounded number of them waiting."""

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
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockMetadata

from rayrec.data.preparation import Work
from rayrec.data.source import SplitGroup
from rayrec.errors import UserError
from rayrec.kernels.allocator import keep_freed_memory

_TASKS_PER_EXECUTION = 512  # Ray Data stores every task of an execution before it starts one
_context_in_use = threading.Lock()  # Ray Data's is one for the process, and several threads open streams


@dataclass(frozen=True)
class ReaderPool:
    count: int
    cpus: float
    block_bytes: int

    @classmethod
    def everywhere(cls, block_bytes: int, memory: int = 0) -> "ReaderPool":
        """One on each CPU of the cluster, or on as many CPUs as it takes to have `memory` bytes for each."""
        total = ray.cluster_resources()
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        cpus = max(1, min(math.ceil(total.get("CPU", 1) * memory / total.get("memory", math.inf)), int(largest)))
        return cls(max(1, int(total.get("CPU", 1)) // cpus), cpus, block_bytes)

    def results(self, work: Sequence[Work]) -> Iterator[Any]:
        with closing(self.run(work)) as references:
            yield from map(fetch, references)

    def run(self, work: Sequence[Work]) -> Generator[ray.ObjectRef, None, None]:
        """A reference for each thing that the work yields, to pass to `fetch`."""
        with _context_in_use:
            context = ray.data.DataContext.get_current().copy()
        context.enable_progress_bars = context.enable_operator_progress_bars = False
        context.execution_options.preserve_order = True
        context.execution_no_progress_timeout_s = -1  # a slow step, a validation or a checkpoint holds the stream up
        context.target_max_block_size = 1  # so that every result leaves its task at once, as a block of its own
        taken = threading.Event()
        context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _RestWhileAhead]
        waiting = ray.data.ExecutionResources.for_limits(object_store_memory=(self.count + 1) * self.block_bytes)
        context.execution_options.resource_limits = waiting
        work = _sharing_encoders(work)
        for start in range(0, len(work), _TASKS_PER_EXECUTION):
            some = work[start : start + _TASKS_PER_EXECUTION]
            with _context_in_use, ray.data.DataContext.current(context):
                dataset = ray.data.read_datasource(
                    _Tasks(some), override_num_blocks=len(some), concurrency=self.count, num_cpus=self.cpus
                )
            with _own_errors():
                # The public iterator gives no way to end an execution early.
                bundles, _, executor = dataset._execute_to_iterator()
                executor.result_taken, executor.most_waiting = taken, waiting.object_store_memory
                try:
                    for bundle in bundles:
                        taken.set()
                        yield from (block.ref for block in bundle.blocks if block.metadata.num_rows)
                finally:
                    taken.set()
                    executor.shutdown(force=False)


def _sharing_encoders(work: Sequence[Work]) -> list[Work]:
    """An encoder may hold large vocabularies. Each is stored once, not once for every task."""
    stored: dict[int, ray.ObjectRef] = {}

    def slim(argument: Any) -> Any:
        if not isinstance(argument, SplitGroup):
            return argument
        if id(argument.encoder) not in stored:
            stored[id(argument.encoder)] = ray.put(argument.encoder)
        return replace(argument, encoder=stored[id(argument.encoder)])

    return [partial(_with_encoders, partial(task.func, **task.keywords), *map(slim, task.args)) for task in work]


def _with_encoders(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    return function(
        *(replace(each, encoder=ray.get(each.encoder)) if isinstance(each, SplitGroup) else each for each in arguments)
    )


class _RestWhileAhead(ExecutionCallback):
    """With its output full, Ray Data's scheduler polls without pause, which takes half a core from training.

    Each poll also lets a running task pass one more result, so a long compressed file would fill the object store.
    """

    def on_execution_step(self, executor: Any) -> None:
        taken, (operator, state) = getattr(executor, "result_taken", None), executor._output_node
        while taken and state.output_queue.has_next(None) and not executor._shutdown:
            taken.wait(0.5)
            taken.clear()
            if operator.metrics.num_external_outqueue_bytes < executor.most_waiting:
                return


def fetch(reference: ray.ObjectRef) -> Any:
    """Arrays in the result are read-only views of the object store."""
    first, *buffers = (column[0].as_buffer() for column in ray.get(reference).columns)
    return pickle.loads(first, buffers=buffers)


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from None
        raise


class _Tasks(ray.data.Datasource):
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
    """Each result as a table of one row, which Ray Data cannot cut, with its arrays uncopied in binary cells."""
    keep_freed_memory()
    for result in work():
        buffers: list[pickle.PickleBuffer] = []
        first = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
        cells = [pa.py_buffer(first), *(pa.py_buffer(buffer.raw()) for buffer in buffers)]
        yield pa.table({str(number): _binary_cell(cell) for number, cell in enumerate(cells)})


def _binary_cell(content: pa.Buffer) -> pa.Array:
    offsets = pa.array([0, content.size], pa.int64()).buffers()[1]
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, content])
