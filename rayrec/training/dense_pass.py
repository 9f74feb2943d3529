"""The forward and backward passes of a step, run operation by operation or replayed as a CUDA graph."""

import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, count_rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Ids
from rayrec.ops import torch_compat
from rayrec.optim.dense import DenseParameters
from rayrec.tasks.base import Collated, Task
from rayrec.tasks.network import Network

_WARM_UP_PASSES = 3  # before a capture, as torch advises: libraries set themselves up and torch.compile compiles


class Backward(NamedTuple):
    """What one rank's forward and backward passes give, besides the dense gradients."""

    loss: torch.Tensor  # summed over the targets
    num_targets: int
    table_gradients: Sequence[torch.Tensor]  # one for each lookup


def seed_dropout(run_seed: int, number: int, group: ProcessGroup) -> None:
    """Seed torch from the run's seed, the step and the rank, so that a checkpoint needs no random state."""
    seed = xxhash.xxh64_intdigest(struct.pack("<3q", run_seed, number, group.rank))
    torch.default_generator.manual_seed(seed)
    if group.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def micro_batches(rows: Rows, count: int) -> Iterator[Rows]:
    """`rows` in at most `count` parts. No rows make one empty part, because lookups are collectives."""
    num_rows = max(1, count_rows(rows))
    size = math.ceil(num_rows / count)
    return (slice_rows(rows, start, start + size) for start in range(0, num_rows, size))


def differentiate(
    task: Task,
    network: Network[Any],
    dense: DenseParameters,
    batches: Iterable[Collated],
    loss_factor: float | torch.Tensor,
) -> Backward:
    """Differentiate `loss_factor` times the summed loss. The dense gradients are left in `dense.message`.

    `batches` are the step's micro-batches, on the device; a task with tables always has just one. The network's tables
    must have `looked_up`.
    """
    watch = network.group.watch
    total_loss = torch.zeros((), device=network.group.device)
    num_targets = 0
    with watch.phase("forward"):
        for number, batch in enumerate(batches):
            loss = task.loss(network, batch)
            with watch.phase("backward"):
                vectors = network.tables.looked_up()
                leaves = [*vectors, *dense.parameters.values()]
                factor = loss_factor if isinstance(loss_factor, torch.Tensor) else torch.full_like(loss, loss_factor)
                gradients = torch.autograd.grad(loss, leaves, factor, materialize_grads=True)
                dense.set_gradients(gradients[len(vectors) :], add=number > 0)
                total_loss = total_loss + loss.detach()
                num_targets += batch.num_targets
    return Backward(total_loss, num_targets, gradients[: len(vectors)])


class DenseGraph:
    """`differentiate` for batches of one shape, captured once and then started by a single launch.

    A graph repeats the kernels that it saw, on the same memory. So it has its own copies of the batch's tensors and of
    the looked-up vectors, and whatever else the batch holds is part of its `shape`. Dropout follows torch's seed at
    the time of the replay. The graph holds no collective, so each rank decides by itself whether to replay.
    """

    def __init__(
        self, task: Task, network: Network[Any], dense: DenseParameters, batch: Collated, new_tables: Callable[[], Any]
    ) -> None:
        """Capture the passes over `batch`. `new_tables` makes tables that answer with the same memory each time."""
        device = network.group.device
        self._model = network.model
        self._shape = shape_of(batch), self._model.training
        batch = map_members(lambda member: member.clone() if isinstance(member, torch.Tensor) else member, batch)
        self._loss_factor = torch.ones((), device=device)

        def run() -> tuple[Backward, list[torch.Tensor]]:
            tables = new_tables()
            backward = differentiate(task, replace(network, tables=tables), dense, [batch], self._loss_factor)
            return backward, [vectors.detach() for vectors in tables.looked_up()]

        compute_stream, side_stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        side_stream.wait_stream(compute_stream)
        self._graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(side_stream):  # which also restores the stream if the capture fails
                for _ in range(_WARM_UP_PASSES):
                    run()
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                with torch.cuda.graph(self._graph, stream=side_stream, capture_error_mode="thread_local"):
                    self._backward, vectors = run()
        finally:
            compute_stream.wait_stream(side_stream)
        self._inputs = [*tensors_of(batch), *vectors]

    def fits(self, batch_shape: Hashable) -> bool:
        """Whether a batch with this `shape_of` can be replayed."""
        return (batch_shape, self._model.training) == self._shape

    def replay(self, batch: Collated, vectors: Sequence[torch.Tensor], loss_factor: float | torch.Tensor) -> Backward:
        """The passes over a batch that fits, and the `vectors` of its lookup. The next replay overwrites the result."""
        with torch.no_grad():
            torch_compat.copy_each(self._inputs, [*tensors_of(batch), *vectors])
            self._loss_factor.fill_(loss_factor)
        self._graph.replay()
        return self._backward


def is_lookup(member: object) -> bool:
    """Whether a member of a batch is an argument for `EmbeddingLookup.lookup`."""
    return isinstance(member, dict) and bool(member) and all(isinstance(ids, Ids) for ids in member.values())


def map_members(function: Callable[[Any], Any], value: Any) -> Any:
    """A batch with `function` applied to whatever is nested in its tuples, lists and dicts. A lookup is one member."""
    if isinstance(value, dict) and not is_lookup(value):
        return {name: map_members(function, member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        members = [map_members(function, member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return function(value)


def members_of(batch: Any) -> list[Any]:
    """What `map_members` visits, in its order."""
    members: list[Any] = []
    map_members(lambda member: members.append(member) or member, batch)  # type: ignore[func-returns-value]
    return members


def tensors_of(batch: Any) -> list[torch.Tensor]:
    return [member for member in members_of(batch) if isinstance(member, torch.Tensor)]


def shape_of(batch: Collated) -> Hashable:
    """All of a batch but the values of its tensors and ids. With jagged ids or opaque members it equals no other."""

    def describe(member: Any) -> Hashable:
        if isinstance(member, torch.Tensor):
            return member.shape, member.dtype
        if is_lookup(member) and not any(isinstance(ids.values, Ragged) for ids in member.values()):
            return tuple((name, ids.tables, ids.values.shape, ids.leading) for name, ids in member.items())
        return member if isinstance(member, int | float | str | None) else object()

    return tuple(map(describe, members_of(batch)))
