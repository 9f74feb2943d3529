"""Storing a user's Ray Dataset. It is executed once, and its rows go from the object store to files in Ray tasks."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import ray
from ray.data.block import Block, BlockAccessor
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster.visibility import check_visible
from rayrec.data.frames.layout import PART_ROWS, regrouped, shown_name, write_part
from rayrec.data.frames.signature import Signature, signature_of
from rayrec.errors import UserError
from rayrec.storage import Location

_TASKS_PER_NODE = 2


@dataclass(frozen=True)
class _BlockRows:
    """Some consecutive rows of a block in the object store."""

    block: ray.ObjectRef
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def slice(self, offset: int, length: int) -> "_BlockRows":
        return replace(self, rows=self.rows[offset : offset + length])


class FolderTasks:
    """Runs Ray tasks on the files of one folder: on any node if all see it, and otherwise on the driver's."""

    def __init__(self, folder: Location) -> None:
        try:
            check_visible([], [folder])
            self._placement = "DEFAULT"
            num_nodes = sum(node["Alive"] for node in ray.nodes())
        except UserError:
            self._placement = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            num_nodes = 1
        self._max_running = _TASKS_PER_NODE * num_nodes

    def store(self, dataset: ray.data.Dataset, folder: Location) -> None:
        """Execute `dataset`, and write its rows in their order as the parts of the frame in `folder`."""
        parts = enumerate(regrouped(_blocks_in_order(dataset), PART_ROWS))
        calls = (
            (folder, number, [piece.rows for piece in pieces], *(piece.block for piece in pieces))
            for number, pieces in parts
        )
        self._run(_write_blocks, calls, shown_name(folder.path))

    def signature(self, parts: Sequence[Location], name: str) -> Signature:
        return Signature.sum(self._run(signature_of, ((part,) for part in parts), name))

    def _run(self, function: object, calls: Iterator[tuple], name: str) -> list:
        """The results of the calls. Only a few run at once, which holds back a Dataset that outruns them."""
        # They reserve no CPU, since the Dataset's own actors may hold every one until it is exhausted.
        task = ray.remote(num_cpus=0, scheduling_strategy=self._placement)(function)
        running: deque[ray.ObjectRef] = deque()
        results = []
        try:
            for arguments in calls:
                running.append(task.remote(*arguments))
                if len(running) >= self._max_running:
                    results.append(ray.get(running.popleft()))
            return results + ray.get(list(running))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise UserError(str(error.cause)) from None
            error.add_note(f"This happened while {name} was being executed and stored.")
            raise
        finally:
            if running:  # so that none writes into a folder that is being cleared away
                ray.wait(list(running), num_returns=len(running), fetch_local=False)


def _blocks_in_order(dataset: ray.data.Dataset) -> Iterator[_BlockRows]:
    """Execute a Dataset with its blocks in order, which is not Ray's default. Its settings are then put back."""
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    options.preserve_order = True
    try:
        for bundle in dataset.iter_internal_ref_bundles():
            for block in bundle.blocks:
                yield _BlockRows(block.ref, range(block.metadata.num_rows))
    finally:
        options.preserve_order = was_ordered


def _write_blocks(folder: Location, number: int, rows: list[range], *blocks: Block) -> None:
    tables = [
        BlockAccessor.for_block(block).to_arrow().slice(wanted.start, len(wanted))
        for block, wanted in zip(blocks, rows, strict=True)
    ]
    write_part(folder, number, tables)
