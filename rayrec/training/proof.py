"""The proof that a GPU's fast path gives the results of plain torch, made at each start on the first batch.

It changes nothing of the run. The passes read random vectors in place of the tables' rows, and the lookup and the row
update are tried on a small scratch table. Only the first and the last action are collectives, so a rank that fails in
between leaves no other waiting.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rayrec.config.schema import Config
from rayrec.data.rows import Rows, count_rows, take_rows
from rayrec.distributed.device_copies import PackedArrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Keys
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.spec import Collection, TableSpec
from rayrec.ops.backend import fast_gpu_path, has_triton
from rayrec.ops.gather_scatter import take
from rayrec.optim.dense import DenseParameters
from rayrec.runtime.network import uncompiled
from rayrec.tasks.base import Collated, Task
from rayrec.tasks.network import Network
from rayrec.training.dense_pass import Backward, DenseGraph, differentiate, micro_batches, seed_dropout, shape_of
from rayrec.training.fast_path import FastPath, Features, first_lookup

Results = dict[str, torch.Tensor]

# Both are relative to a tensor's norm. A compiled model rounds to 16 bits in other places than a plain one.
_TOLERANCE = 2e-3
_COMPILED_HALF_TOLERANCE = 0.1
_SCRATCH_ROWS = 1009
_SCRATCH_IDS = 4099  # both are primes, so that they fill no kernel's last tile
_FP16_LOSS_SCALE = 256  # low enough not to overflow, which would leave nothing to compare


class _Differs(Exception):
    """The fast path gave another result than the plain one."""


def prove_fast_path(
    config: Config,
    task: Task,
    network: Network[ShardedTables],
    dense: DenseParameters,
    rows: Rows,
    note: Callable[[str], None],
) -> FastPath | None:
    """The fast path if it holds on every rank. Otherwise None, and `note` is told why. It is a collective."""
    group = network.group
    path = FastPath(config, task, network, dense, uses_triton=has_triton())
    # A rank without rows borrows some, as passes over none would prove nothing.
    counts = group.all_gather(count_rows(rows))
    if not all(counts):
        rows = group.all_gather(rows if group.rank == np.argmax(counts) else {})[np.argmax(counts)]
    overlapped = torch.full((2**16,), float(group.rank + 1), device=group.device)
    with group.all_reducing(overlapped):
        pass
    problem = None
    try:
        _compare({"overlapped all-reduce": overlapped}, [torch.full_like(overlapped, sum(range(group.size + 1)))])
        with _leaving_no_trace(network, dense), group.watch.phase("proof", whole=True):
            _prove_passes(path, rows)
            for collection in network.tables.collections.values():
                _prove_table(path, collection.collection)
    except _Differs as error:
        problem = str(error)
    except Exception as error:  # if the fault is not the fast path's, the plain step meets it again
        first_line = str(error).strip().partition("\n")[0]
        problem = f"it raised {type(error).__name__}: {first_line}"
    verdicts = group.all_gather((problem, path.routes_ahead))
    for rank, (problem, routes_ahead) in enumerate(verdicts):
        if routes_ahead != verdicts[0][1]:
            problem = problem or "the task's first lookup is not that of rank 0"
        if problem:
            note(f"The GPU's fast path failed its proof on rank {rank}, so this run takes the plain path: {problem}")
            return None
    return path


@contextmanager
def _leaving_no_trace(network: Network[Any], dense: DenseParameters) -> Iterator[None]:
    """Undo what passes change: the gradients, and buffers such as the running mean of a batch norm."""
    buffers = [(buffer, buffer.clone()) for buffer in network.model.buffers()]
    try:
        yield
    finally:
        dense.message.zero_()
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def _compare(fast: Results, plain: Sequence[torch.Tensor], tolerance: float = _TOLERANCE, floor: float = 0) -> None:
    """Raise _Differs unless each result is close to its plain one, which counts as at least `floor` in each element."""
    for (name, actual), expected in zip(fast.items(), plain, strict=True):
        error = float((actual.detach().double() - expected.detach().double()).norm())
        size = float(expected.detach().double().norm()) + floor * expected.numel() ** 0.5
        if not error <= tolerance * size:  # which a NaN fails too
            raise _Differs(f"the {name} differs by {error:.3g}, where its norm is {size:.3g}.")


# The forward and backward passes


class _RandomTables:
    """Stand-ins for the tables during one pass. They record the lookups, and answer them with random vectors."""

    def __init__(self, tables: ShardedTables, seed: int, made: list[torch.Tensor]) -> None:
        """`made` holds the vectors of each query in turn. Those that it lacks are drawn and added, for later passes."""
        self.asked: list[Features] = []
        self._tables = tables
        self._made = made
        self._random = torch.Generator().manual_seed(seed)
        self._leaves: list[tuple[str, torch.Tensor]] = []

    def lookup(self, features: Features) -> dict[str, torch.Tensor]:
        if features:
            self.asked.append(features)
        vectors: dict[str, torch.Tensor] = {}
        for query in self._tables.queries(features):
            if len(self._made) == len(self._leaves):
                rows = self._tables.collections[query.collection]
                # Drawing from a few rows is much quicker than drawing every number.
                choices = 0.1 * torch.randn(_SCRATCH_ROWS, rows.collection.dim, generator=self._random)
                chosen = torch.randint(_SCRATCH_ROWS, query.keys.ids.shape, generator=self._random)
                self._made.append(rows.group.to_device(choices)[rows.group.to_device(chosen)])
            leaf = self._made[len(self._leaves)].detach().requires_grad_()
            self._leaves.append((query.collection, leaf))
            vectors |= query.by_feature(leaf)
        return vectors

    def looked_up(self) -> list[torch.Tensor]:
        """In the order of `ShardedTables.looked_up`."""
        return [leaf for name in self._tables.collections for owner, leaf in self._leaves if owner == name]


def _prove_passes(path: FastPath, rows: Rows) -> None:
    """Compare the loss and every gradient, and settle `path.routes_ahead` and `path.graph` on the way."""
    config, task, dense, group = path.config, path.task, path.dense, path.network.group
    network: Network[Any] = path.network
    tables = path.network.tables
    # The first batch may be short, and the graph is for the usual size.
    size = max(1, len(range(group.rank, config.train.batch_size, group.size)))
    rows = take_rows(rows, np.arange(size) % count_rows(rows)) if count_rows(rows) else rows
    factor = (_FP16_LOSS_SCALE if config.train.precision == "fp16" else 1) / size
    vectors: list[torch.Tensor] = []

    def results(backward: Backward) -> Results:
        gradients = {f"gradient of {name}": value.clone() for name, value in dense.gradients().items()}
        gradients |= {f"gradient of lookup {n}": value.clone() for n, value in enumerate(backward.table_gradients, 1)}
        return {"loss": backward.loss.clone()} | gradients

    def run(network: Network[Any], batches: Sequence[Collated]) -> tuple[Results, _RandomTables]:
        seed_dropout(config.seed, 0, group)
        stand_ins = _RandomTables(tables, 0, vectors)
        return results(differentiate(task, replace(network, tables=stand_ins), dense, batches, factor)), stand_ins

    collated = [task.collate(part, (config.seed, 0)) for part in micro_batches(rows, config.train.accumulate)]
    plain, _ = run(uncompiled(network, config, task), network.to_device(collated))
    with network.autocast():
        in_half = torch.is_autocast_enabled("cuda")
    tolerance = _COMPILED_HALF_TOLERANCE if config.train.compile and in_half else _TOLERANCE
    if in_half:  # a sum by atomics can tip a 16-bit number's rounding, even between two plain passes
        tolerance = max(tolerance, 10 * _TOLERANCE)
    # A gradient that is zero but for rounding, as of a bias before a norm, is measured against the others.
    floor = 0.1 * float(dense.message.square().mean().sqrt())

    def compare(fast: Results, suffix: str = "") -> None:
        for (name, actual), expected in zip(fast.items(), plain.values(), strict=True):
            _compare({name + suffix: actual}, [expected], tolerance, 0 if "of lookup" in name else floor)

    sent = path.send(path.prepare(path.collate(rows, 0), group), 1, None)  # `routes_ahead` is still off
    with fast_gpu_path(path.uses_triton):
        fast, stand_ins = run(network, sent.batches)
    compare(fast)

    batch, asked = sent.batches[0], stand_ins.asked
    path.routes_ahead = bool(asked) and asked[0] is first_lookup(batch)
    # A graph would freeze whatever a user's code decides in Python, and no first batch can show all of that.
    is_built_in = type(task).__module__.startswith("rayrec.") and type(task.model) in task.model_types.values()
    if not is_built_in or task.has_own_loss or len(sent.batches) > 1 or len(asked) > path.routes_ahead:
        return
    # The capture gets other rows, vectors, seed and factor than the replay, so any that it froze will show.
    other = task.collate(take_rows(rows, np.arange(count_rows(rows))[::-1] // 2), (config.seed, 1))
    if shape_of(other) != sent.shape:
        return
    seed_dropout(config.seed, 1, group)
    other_vectors: list[torch.Tensor] = []
    with fast_gpu_path(path.uses_triton):
        graph = DenseGraph(
            task, network, dense, network.to_device(other), lambda: _RandomTables(tables, 1, other_vectors)
        )
    for _ in range(2):  # the second shows whether a replay leaves something behind for the next
        seed_dropout(config.seed, 0, group)
        compare(results(graph.replay(batch, stand_ins.looked_up(), factor)), " in the CUDA graph")
    path.graph = graph


# The lookup and the row update


def _prove_table(path: FastPath, collection: Collection) -> None:
    """Compare three steps of a scratch table that has the collection's width and optimizer."""
    fast = _train_scratch_table(path, collection, is_fast=True)
    plain = _train_scratch_table(path, collection, is_fast=False)
    _compare(fast, list(plain.values()))


def _train_scratch_table(path: FastPath, collection: Collection, is_fast: bool) -> Results:
    """The vectors and the changes of rows in three steps, which use each kernel in each of its forms.

    The first step has one lookup, whose gradient is summed as the rows change. The second has two, and sums apart from
    the update as several ranks do. The third is refused.
    """
    group = ProcessGroup(device=path.network.group.device)
    spec = TableSpec("scratch", rows=_SCRATCH_ROWS, dim=collection.dim, optimizer=collection.optimizer)
    on_device = path.config.embeddings.model_copy(update={"placement": "device"})  # where the kernels work
    (table,) = ShardedTables([spec], on_device, group, 0, trainable=True).collections.values()
    arrays: Mapping[str, torch.Tensor] = table.shard.store.arrays
    random = torch.Generator().manual_seed(0)
    # Small weights, so that even a tiny rate's change is not lost in their rounding.
    weights = table.shard.store.weights
    weights.copy_(min(1, collection.optimizer.lr) * torch.randn(weights.shape, generator=random))
    results: Results = {}
    with fast_gpu_path(is_fast and path.uses_triton):
        for step, (num_lookups, scale) in enumerate([(1, 0.5), (2, 0.25), (1, 0.0)]):
            before = {name: array.clone() for name, array in arrays.items()}
            gradients = []
            for number in range(num_lookups):
                ids = (_SCRATCH_ROWS * torch.rand(_SCRATCH_IDS, 1, generator=random) ** 6).long()  # a few are hot
                routed = table.route(Keys(ids.numpy(), np.zeros(1, np.int64), np.zeros(1, np.int64)), group)
                table.admit(routed)
                to_device = PackedArrays(routed.device_arrays()).send(group.to_device) if is_fast else group.to_device
                results[f"lookup {number + 1} of scratch step {step}"] = vectors = table.fetch(routed, to_device)
                gradient = torch.rand(vectors.shape, generator=random) + 0.1
                gradients.append(group.to_device(gradient if scale else gradient * torch.inf))
            results[f"gather of scratch step {step}"] = take(vectors.detach()[:, 0], group.to_device(ids))
            rates = group.to_device(table.optimizer.rates(0.7, step)) if step else None
            table.apply(table.sum_gradients(gradients), torch.full((), scale, device=group.device), 0.7, step, rates)
            for name, array in arrays.items():
                results[f"change of the rows' {name} in scratch step {step}"] = array - before[name]
    return results
