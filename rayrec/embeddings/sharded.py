"""Embedding tables for training, sharded by row over the ranks.

A lookup sends each distinct key once to the rank that owns it, by an all-to-all, and gets the vector back. Gradients go
the same way in reverse. Rows change only in `update`, after the whole backward pass, so a step can still be scaled or
refused.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.dynamic import DynamicShard
from rayrec.embeddings.lookup import NO_STAND_IN, Keys, Leading, Tables
from rayrec.embeddings.replica import NOT_REPLICATED, Replica
from rayrec.embeddings.routing import Route, deduplicate, owners, route
from rayrec.embeddings.shards import KEYS, WAITING, Arrays, FixedShard, Shard
from rayrec.embeddings.spec import Collection, TableSpec, collections_of
from rayrec.errors import UserError
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS


class _Exchange(NamedTuple):
    """The keys of one lookup on their way to their owners. Values can then travel along the same paths."""

    group: ProcessGroup
    sent: Route
    received_counts: list[int]
    """How many keys each rank asked of this one."""
    keys: np.ndarray
    """The distinct keys that all ranks asked of this one."""
    received_inverse: torch.Tensor | None
    """For each key as it was received, its place in `keys`. None with one rank."""

    @classmethod
    def of(cls, sent: Route, group: ProcessGroup) -> "_Exchange":
        """Send the keys to their owners. It is a collective."""
        received_counts = group.all_to_all_counts(sent.counts)
        if group.size == 1:
            return cls(group, sent, received_counts, sent.keys, None)
        received = deduplicate(group.all_to_all(torch.from_numpy(sent.keys), sent.counts, received_counts).numpy())
        return cls(group, sent, received_counts, received.keys, group.to_device(received.inverse))

    def to_senders(self, values: torch.Tensor) -> torch.Tensor:
        """Answer the senders: `values` has a row for each of `keys`, the result one for each of `sent.keys`."""
        values = self.group.to_device(values)
        if self.received_inverse is None:
            return values
        return self.group.all_to_all(take(values, self.received_inverse[:, 0]), self.received_counts, self.sent.counts)

    def sum_at_owners(self, values: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks: `values` has a row for each of `sent.keys`, the result one for each of `keys`."""
        if self.received_inverse is None:
            return values
        received = self.group.all_to_all(values, self.sent.counts, self.received_counts)
        return sum_by_index(received[:, None], self.received_inverse, len(self.keys))

    def count_at_owners(self, places: np.ndarray) -> np.ndarray:
        """How often each of `keys` occurs among all ranks' `places` in their `sent.keys`."""
        counts = np.bincount(places.ravel(), minlength=len(self.sent.keys))
        if self.received_inverse is None:
            return counts
        received = self.group.all_to_all(torch.from_numpy(counts), self.sent.counts, self.received_counts)
        return np.bincount(self.received_inverse.cpu().numpy().ravel(), received.numpy()).astype(np.int64)


class _StandInReads(NamedTuple):
    """`Leading` on the device, with whether each id did read its stand-in."""

    places: torch.Tensor
    stand_ins: torch.Tensor
    was_read: torch.Tensor


class _Lookup(NamedTuple):
    """What the update needs to know of one lookup in the forward pass."""

    vectors: torch.Tensor
    exchange: _Exchange
    inverse: torch.Tensor
    """`exchange.sent.inverse` on the device."""
    rows: torch.Tensor
    """For each of `exchange.keys`, its row in this rank's shard."""
    stand_in_reads: _StandInReads | None


class ShardedCollection:
    """One rank's part of a collection. Its rows are zero until `initialize` or `load`."""

    def __init__(
        self, collection: Collection, config: EmbeddingsConfig, group: ProcessGroup, seed: int, trainable: bool
    ) -> None:
        self.collection = collection
        self.group = group
        self.optimizer = RowOptimizer(collection.optimizer, lazy=True)
        self.lookups: list[_Lookup] = []
        """The lookups of the current step, which await their update."""
        widths = {WEIGHTS: collection.dim}
        if trainable:
            widths |= self.optimizer.state_widths(collection.dim)
            if collection.has_leaders:
                widths[WAITING] = 1
        shard_type = DynamicShard if collection.is_dynamic else FixedShard
        self.shard: Shard = shard_type(collection, config, widths, group, seed)
        self._replica = Replica(collection, config.replicate_below, widths, group)

    def vectors(self, keys: Keys) -> torch.Tensor:
        """The vector of each key, [rows, columns, dim]. With gradients on, the lookup is kept for `update`."""
        group = self.group
        store = self.shard.store
        is_training = torch.is_grad_enabled()
        exchange = _Exchange.of(self._route(keys), group)
        counts = leading_counts = None
        if is_training:
            if self.shard.needs_counts:
                counts = exchange.count_at_owners(exchange.sent.inverse)
            if keys.leading is not None:
                leading_counts = exchange.count_at_owners(exchange.sent.inverse.ravel()[keys.leading.places])
            rows = group.to_device(self.shard.find_for_training(exchange.keys, counts, leading_counts), store.device)
        else:
            rows = group.to_device(self.shard.find(exchange.keys), store.device)

        distinct = exchange.to_senders(take(store.weights, rows))
        if len(self._replica):
            distinct = torch.cat([self._replica.store.weights, distinct])
        inverse = group.to_device(exchange.sent.inverse)
        vectors = take(distinct, inverse)

        stand_in_reads = None
        if keys.leading is not None and leading_counts is not None:
            waiting = exchange.to_senders(self.shard.count_down(rows, group.to_device(leading_counts, store.device)))
            stand_in_reads = self._read_stand_ins(vectors.flatten(0, 1), keys.leading, waiting[inverse.view(-1)] > 0)
        if is_training:
            self.lookups.append(_Lookup(vectors.requires_grad_(), exchange, inverse, rows, stand_in_reads))
        return vectors

    def update(self, gradients: Sequence[torch.Tensor], scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Apply a gradient for each of `lookups`. A row that several of them read is updated once, by their sum."""
        lookups, self.lookups = self.lookups, []
        if not lookups:
            return
        store = self.shard.store
        num_replicated = len(self._replica)
        by_key = [self._sum_by_key(lookup, gradient) for lookup, gradient in zip(lookups, gradients, strict=True)]
        if num_replicated:
            self._update_replica(lookups, [summed[:num_replicated] for summed in by_key], scale, lr_scale, step)
            by_key = [summed[num_replicated:] for summed in by_key]
        by_row = [
            lookup.exchange.sum_at_owners(summed).to(store.device)
            for lookup, summed in zip(lookups, by_key, strict=True)
        ]
        rows, gradient = lookups[0].rows, by_row[0]
        if len(lookups) > 1:
            rows, places = torch.cat([lookup.rows for lookup in lookups]).unique(return_inverse=True)
            gradient = sum_by_index(torch.cat(by_row)[:, None], places[:, None], len(rows))
        self.optimizer.update(store, rows, gradient, scale, lr_scale, step)
        self.shard.after_update()

    def initialize(self) -> None:
        self.shard.initialize()
        self._replica.gather_from(self.shard)

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
        """This rank's rows, as `Shard.parts` gives them."""
        self._replica.copy_to(self.shard)
        return self.shard.parts()

    def load(self, parts: Iterable[Arrays], stored: Collection | None = None) -> None:
        """Take this rank's rows from parts that any number of ranks wrote: weights first, then state.

        `stored` is the collection as it was then, if its tables have grown since.
        """
        try:
            for part in parts:
                if stored is not None:
                    shifts = (self.collection.offsets - stored.offsets)[stored.tables_of(part[KEYS])]
                    part = part | {KEYS: part[KEYS] + shifts}
                if self.group.size > 1:
                    owned = np.flatnonzero(owners(part[KEYS], self.group.size) == self.group.rank)
                    part = {name: array.take(owned, axis=0) for name, array in part.items()}
                self.shard.load(part)
        finally:
            self._replica.gather_from(self.shard)  # the other ranks wait in it, even if this one met a damaged part

    def _route(self, keys: Keys) -> Route:
        if len(self._replica) and (keys.tables is None or keys.leading is not None):
            raise UserError("embeddings.replicate_below is not for tables that are looked up as lists or shared.")
        starts = np.full(1, NOT_REPLICATED) if keys.tables is None else self._replica.starts[keys.tables]
        return route(keys.ids, keys.offsets, starts, len(self._replica), self.group.size)

    def _read_stand_ins(self, vectors: torch.Tensor, leading: Leading, is_waiting: torch.Tensor) -> _StandInReads:
        """Overwrite the `vectors` [ids, dim] of the leading ids that are waiting with those of their stand-ins."""
        to_device = self.group.to_device
        places, stand_ins = to_device(leading.places), to_device(leading.stand_ins.clip(min=0))
        has_stand_in = to_device(leading.stand_ins != NO_STAND_IN)[:, None]
        vectors[places] = torch.where(is_waiting[places], vectors[stand_ins] * has_stand_in, vectors[places])
        return _StandInReads(places, stand_ins, is_waiting[places] & has_stand_in)

    def _sum_by_key(self, lookup: _Lookup, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of each replicated row, followed by that of each key that this rank sent."""
        if reads := lookup.stand_in_reads:  # the gradient of such an id reaches its own row and its stand-in
            flat = gradient.reshape(-1, self.collection.dim)
            gradient = flat.index_add(0, reads.stand_ins, flat[reads.places] * reads.was_read).view_as(gradient)
        return sum_by_index(gradient, lookup.inverse, len(self._replica) + len(lookup.exchange.sent.keys))

    def _update_replica(
        self, lookups: list[_Lookup], gradients: list[torch.Tensor], scale: torch.Tensor, lr_scale: float, step: int
    ) -> None:
        """Update the replicated rows that any rank read. Every rank applies the same all-reduced gradient."""
        group = self.group
        size = len(self._replica)
        places = np.concatenate([lookup.exchange.sent.inverse.ravel() for lookup in lookups])
        reads = torch.from_numpy(np.bincount(places, minlength=size)[:size])
        rows = group.to_device(group.all_reduce(reads).nonzero()[:, 0])
        gradient = take(group.all_reduce(sum(gradients[1:], gradients[0])), rows)
        self.optimizer.update(self._replica.store, rows, gradient, scale, lr_scale, step)


class ShardedTables(Tables[ShardedCollection]):
    """One rank's part of all the tables of a task."""

    def __init__(
        self, specs: Sequence[TableSpec], config: EmbeddingsConfig, group: ProcessGroup, seed: int, trainable: bool
    ) -> None:
        super().__init__(
            ShardedCollection(collection, config, group, seed, trainable) for collection in collections_of(specs)
        )

    def initialize(self) -> None:
        """Give every row its initial value."""
        for rows in self.collections.values():
            rows.initialize()

    def clear(self) -> None:
        """Forget whatever loading a checkpoint would not overwrite."""
        for rows in self.collections.values():
            rows.shard.clear()

    def begin_step(self) -> None:
        """Forget the lookups that no update has followed."""
        for rows in self.collections.values():
            rows.lookups.clear()

    def looked_up(self) -> list[torch.Tensor]:
        """The vectors of each of this step's lookups, which are leaves of the autograd graph."""
        return [lookup.vectors for rows in self.collections.values() for lookup in rows.lookups]

    def update(self, gradients: Sequence[torch.Tensor], scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Apply a gradient for each of `looked_up`. See `RowOptimizer.update` for the other arguments."""
        remaining = iter(gradients)
        for rows in self.collections.values():
            rows.update([next(remaining) for _ in rows.lookups], scale, lr_scale, step)
