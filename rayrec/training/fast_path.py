"""A GPU's fast path: the host's work on a batch is done ahead, one copy carries it over, and few launches train on it.

Only `proof.prove_fast_path` makes a FastPath for training, and only if it gives the results of plain torch.
"""

from collections.abc import Generator, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.config.schema import Config
from rayrec.data.batches import Batch
from rayrec.data.rows import Rows
from rayrec.distributed.device_copies import HostArray, PackedArrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Ids, Query
from rayrec.embeddings.sharded import RoutedKeys, ShardedTables
from rayrec.ops.backend import fast_gpu_path
from rayrec.optim.dense import DenseParameters
from rayrec.tasks.base import Collated, Task
from rayrec.tasks.network import Network
from rayrec.training.dense_pass import (
    Backward,
    DenseGraph,
    differentiate,
    is_lookup,
    map_members,
    members_of,
    micro_batches,
    shape_of,
    tensors_of,
)

Features = Mapping[str, Ids]


class CollatedStep(NamedTuple):
    """The part of a step's preparation that a rank does by itself."""

    rows: Rows
    number: int
    batches: list[Collated]
    """The micro-batches, on the host."""
    features: Features | None
    """The lookup that is made for the task, if any."""
    queries: list[Query]
    """Of that lookup."""


class PreparedStep(NamedTuple):
    """All that the host can do for a step without knowing the result of the one before."""

    collated: CollatedStep
    shape: Hashable
    """Of the first micro-batch."""
    routes: list[RoutedKeys]
    """For each of the queries."""
    rates: dict[str, np.ndarray]
    """For each collection, room in `packed` for the rates of its optimizer."""
    packed: PackedArrays


class _AfterFirstLookup:
    """Tables whose first lookup of the step has been made for the task. Further ones are made as it asks."""

    def __init__(self, tables: ShardedTables, features: Features | None, vectors: dict[str, torch.Tensor]) -> None:
        self.looked_up = tables.looked_up
        self.awaited = features
        self._tables = tables
        self._vectors = vectors

    def lookup(self, features: Features) -> dict[str, torch.Tensor]:
        if features is not self.awaited:
            return self._tables.lookup(features)
        self.awaited = None
        return self._vectors


class SentStep(NamedTuple):
    """A prepared step on the device, with its first lookup made."""

    batches: list[Collated]
    shape: Hashable
    tables: _AfterFirstLookup
    rates: dict[str, torch.Tensor]


def first_lookup(batch: Collated) -> Features | None:
    """The first member of a batch that a task could look up."""
    return next(filter(is_lookup, members_of(batch)), None)


@dataclass
class FastPath:
    """The stages of a fast step before its update: `collate`, `prepare`, `send` and `differentiate`."""

    config: Config
    task: Task
    network: Network[ShardedTables]
    dense: DenseParameters
    uses_triton: bool
    routes_ahead: bool = False
    """Whether the task begins by looking up `first_lookup`, so that this can be done for it."""
    graph: DenseGraph | None = None

    def collate(self, rows: Rows, number: int) -> CollatedStep:
        """Collate a step's rows and check their ids. Any thread may do this."""
        seed = (self.config.seed, number)
        batches = [self.task.collate(part, seed) for part in micro_batches(rows, self.config.train.accumulate)]
        features = first_lookup(batches[0]) if self.routes_ahead else None
        return CollatedStep(rows, number, batches, features, self.network.tables.queries(features or {}))

    def prepare(self, collated: CollatedStep, group: ProcessGroup) -> PreparedStep:
        """Route a step's keys and pack its arrays. It changes nothing, and any thread may do it with its own group."""
        collections = self.network.tables.collections
        rates = {name: rows.optimizer.rates(0, 0) for name, rows in collections.items()}
        arrays: list[HostArray] = [*tensors_of(collated.batches), *rates.values()]
        routes = []
        for query in collated.queries:
            with fast_gpu_path(self.uses_triton):
                routed = collections[query.collection].route(query.keys, group)
            collections[query.collection].find_ahead(routed)
            routes.append(routed)
            arrays += routed.device_arrays()
        return PreparedStep(collated, shape_of(collated.batches[0]), routes, rates, PackedArrays(arrays))

    def prepare_each(
        self, batches: Iterator[Batch], first_number: int, group: ProcessGroup
    ) -> Generator[tuple[Batch, PreparedStep | None], None, None]:
        """Each batch with its preparation, for a background thread that has `group` to itself.

        The run may end before a batch that one rank cannot read or collate, so the others must not wait for that rank.
        All then stop preparing, and the fault is met in its turn.
        """
        for number in count(first_number):
            batch = collated = None
            try:
                batch = next(batches, None)
                if batch is not None:
                    with suppress(Exception):  # the step collates again, and raises
                        collated = self.collate(batch.rows, number)
            finally:
                num_unready = int(group.all_reduce(torch.tensor([int(collated is None)])))
            if batch is None:
                return
            if collated is None or num_unready:
                yield from ((unprepared, None) for unprepared in chain([batch], batches))
                return
            yield batch, self.prepare(collated, group)

    def send(self, prepared: PreparedStep, lr_scale: float, num_updates: int | None) -> SentStep:
        """Create the step's new rows, copy it to the device, and make its first lookup.

        The tables' rates travel along, unless `num_updates` is not known yet.
        """
        tables, packed = self.network.tables, prepared.packed
        routes = list(zip(prepared.collated.queries, prepared.routes, strict=True))
        for query, routed in routes:
            tables.collections[query.collection].admit(routed)
            for array in routed.changed_by_admit():
                packed.refresh(array)
        rates = {}
        if num_updates is not None:
            rates = prepared.rates
            for name, array in rates.items():
                array[:] = tables.collections[name].optimizer.rates(lr_scale, num_updates)
                packed.refresh(array)
        to_device = packed.send(self.network.group.to_device)

        def on_device(member: Any) -> Any:
            return to_device(member) if isinstance(member, torch.Tensor) else member

        vectors: dict[str, torch.Tensor] = {}
        with fast_gpu_path(self.uses_triton):
            for query, routed in routes:
                vectors |= query.by_feature(tables.collections[query.collection].fetch(routed, to_device))
        return SentStep(
            map_members(on_device, prepared.collated.batches),
            prepared.shape,
            _AfterFirstLookup(tables, prepared.collated.features, vectors),
            {name: to_device(array) for name, array in rates.items()},
        )

    def differentiate(self, sent: SentStep, loss_factor: float | torch.Tensor) -> Backward:
        """The forward and backward passes: by the graph if the batch has its shape, or else plainly."""
        if self.graph and self.graph.fits(sent.shape):
            return self.graph.replay(sent.batches[0], sent.tables.looked_up(), loss_factor)
        network: Network[Any] = self.network
        with fast_gpu_path(self.uses_triton):
            backward = differentiate(
                self.task, replace(network, tables=sent.tables), self.dense, sent.batches, loss_factor
            )
        if sent.tables.awaited is not None:
            raise RuntimeError("The task looked up its batch's ids in the first step, but not in this one.")
        return backward
