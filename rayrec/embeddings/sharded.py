"""Embedding tables for training, sharded by row over the ranks.

A lookup sends each distinct key once to the rank that owns it, by an all-to-all, and gets the vector back. Gradients go
the same way in reverse. Rows change only in `update`, after the whole backward pass, so a step can still be scaled or
refused.

A lookup has three stages, so that a GPU's step can do the first ahead of time: `route` needs only the host and changes
nothing, `admit` lets a dynamic table create rows, and `fetch` reads the vectors.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rayrec.distributed.device_copies import HostArray, ToDevice
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.dynamic import DEFAULT_ROW, DynamicShard
from rayrec.embeddings.exchange import Delivery, Exchange
from rayrec.embeddings.lookup import NO_STAND_IN, Keys, Leading, Tables
from rayrec.embeddings.replica import NOT_REPLICATED, Replica
from rayrec.embeddings.routing import Route, owners, route
from rayrec.embeddings.shards import KEYS, WAITING, Arrays, FixedShard, Shard
from rayrec.embeddings.spec import Collection, TableSpec, collections_of
from rayrec.errors import UserError
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.ops.segments import Segments
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS, RowStore


@dataclass
class RoutedKeys:
    """The keys of a lookup once they have reached their owners."""

    leading: Leading | None
    delivery: Delivery
    counts: np.ndarray | None
    """How often each of `delivery.keys` occurs on all ranks, if the shard needs to know."""
    leading_counts: np.ndarray | None
    """How often each occurs as a leading id."""
    rows: np.ndarray | None = None
    """The row of each in this rank's shard. Only `admit` makes them final."""
    without_row: np.ndarray | None = None
    """If the rows of a dynamic table were found ahead: the places of the keys that had none by then."""
    first_values: np.ndarray | None = None
    """The vectors that those keys start with, if all are expected to get a row."""
    created: slice | None = None
    """The rows that `admit` made for them, which `fetch` fills."""
    created_from: np.ndarray | None = None
    """For each of those rows in turn, its place in `first_values`. What follows them means nothing."""
    segments: Segments | None = None
    """For the Triton kernels: this rank's ids, sorted by key."""
    received_segments: Segments | None = None
    """Likewise, the keys that this rank received."""

    def device_arrays(self) -> list[HostArray]:
        """The arrays that `fetch` wants on the device, as far as they are known."""
        arrays = [self.delivery.sent.inverse, self.delivery.received_inverse, self.rows]
        arrays += [self.first_values, self.created_from]
        members = [*(self.leading or ()), *(self.segments or ()), *(self.received_segments or ())]
        return [array for array in (*arrays, self.leading_counts, *members) if array is not None]

    def changed_by_admit(self) -> list[np.ndarray]:
        """Those of `device_arrays` that `admit` writes to."""
        if self.without_row is None:
            return []
        return [array for array in (self.rows, self.created_from) if array is not None]


class RowGradients(NamedTuple):
    """A step's gradients for distinct rows of one store, summed over all lookups and ranks."""

    store: RowStore
    rows: torch.Tensor
    gradients: torch.Tensor
    by_id: tuple[torch.Tensor, Segments] | None = None
    """Set if `gradients` still has a vector for each id, for the update to sum: the ids' places in `rows`, sorted."""


class _StandInReads(NamedTuple):
    """`Leading` on the device, with whether each id did read its stand-in."""

    places: torch.Tensor
    stand_ins: torch.Tensor
    was_read: torch.Tensor


class _Lookup(NamedTuple):
    """What the update needs to know of one lookup in the forward pass."""

    vectors: torch.Tensor
    exchange: Exchange
    inverse: torch.Tensor
    """`exchange.sent.inverse` on the device."""
    rows: torch.Tensor
    """For each of `exchange.keys`, its row in this rank's shard."""
    stand_in_reads: _StandInReads | None
    segments: Segments | None
    is_one_to_one: bool = False
    """Whether its ids stand for `rows` in their order, so that its gradient needs no summing."""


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
        # Whether nothing lies between an id and its row, so that one kernel can do a whole lookup or update.
        self._is_all_here = group.size == 1 and self.shard.store.device == group.device
        self._index_lock = threading.Lock()  # `find_ahead` must not read a dynamic shard's index while it changes

    def __getstate__(self) -> dict[str, object]:
        """What is copied or pickled, which a lock cannot be."""
        return {name: value for name, value in vars(self).items() if name != "_index_lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _index_lock=threading.Lock())

    def vectors(self, keys: Keys) -> torch.Tensor:
        """The vector of each key, [rows, columns, dim]. With gradients on, the lookup is kept for `update`."""
        if torch.is_grad_enabled() and self._are_all_rows(keys):
            return self._all_rows()
        routed = self.route(keys, self.group)
        if torch.is_grad_enabled():
            self.admit(routed)
        else:
            routed.rows = self.shard.find(routed.delivery.keys)
        return self.fetch(routed, self.group.to_device)

    def _are_all_rows(self, keys: Keys) -> bool:
        """Whether the keys are the rows of this rank's store in their order, as for a softmax over a whole table."""
        shard = self.shard
        if not self._is_all_here or shard.store is not shard.home or self.collection.is_dynamic or keys.leading:
            return False
        count = len(shard.store)
        return keys.ids.shape == (count, 1) and np.array_equal(keys.as_array()[:, 0], np.arange(count))

    def _all_rows(self) -> torch.Tensor:
        """The lookup of such keys, which copies nothing. The rows do not change before the backward pass has ended."""
        vectors = self.shard.store.weights.detach()[:, None].requires_grad_()
        rows = torch.arange(len(vectors), device=vectors.device)
        keys = np.arange(len(vectors))
        exchange = Exchange(self.group, Route(keys, [len(keys)], keys[:, None]), [len(keys)], keys, None, None)
        self.lookups.append(_Lookup(vectors, exchange, rows[:, None], rows, None, None, is_one_to_one=True))
        return vectors

    def route(self, keys: Keys, group: ProcessGroup) -> RoutedKeys:
        """Send the keys to their owners, by collectives of `group` on the host."""
        delivery = Delivery.of(self._route(keys), group)
        counts = leading_counts = None
        if torch.is_grad_enabled():
            if self.shard.needs_counts:
                counts = delivery.count_at_owners(delivery.sent.inverse, group)
            if keys.leading is not None:
                leading_counts = delivery.count_at_owners(delivery.sent.inverse.ravel()[keys.leading.places], group)
        routed = RoutedKeys(keys.leading, delivery, counts, leading_counts)
        # The replica's store is on the device even if it is empty, wherever the shard's is.
        if torch.is_grad_enabled() and backend_for(self._replica.store.weights) is Backend.TRITON:
            routed.segments = Segments.of(delivery.sent.inverse, len(self._replica) + len(delivery.sent.keys))
            if delivery.received_inverse is not None:
                routed.received_segments = Segments.of(delivery.received_inverse, len(delivery.keys))
        return routed

    def find_ahead(self, routed: RoutedKeys) -> None:
        """Find the rows that exist already, on any thread, so that `admit` has only the new keys left.

        A key keeps its row for good, and nothing is created or counted here. So a checkpoint that is written before the
        batch is trained holds no trace of it.
        """
        if self.shard.config.placement != "device":
            return
        with self._index_lock:
            routed.rows = self.shard.find(routed.delivery.keys)
        if isinstance(self.shard, DynamicShard):
            routed.without_row = np.flatnonzero(routed.rows == DEFAULT_ROW)
            if self.shard.admits_on_first_sight:
                routed.first_values = self.shard.initial_values(0, routed.delivery.keys[routed.without_row])
                routed.created_from = np.zeros(len(routed.without_row), np.int64)

    def admit(self, routed: RoutedKeys) -> None:
        """Settle the rows for a step that trains on these keys. A dynamic shard counts them and may create rows."""
        keys, counts, leading_counts = routed.delivery.keys, routed.counts, routed.leading_counts
        with self._index_lock:
            if routed.rows is None:
                routed.rows = self.shard.find_for_training(keys, counts, leading_counts)
            elif (new := routed.without_row) is not None:
                assert isinstance(self.shard, DynamicShard)
                admission = self.shard.admit(
                    keys[new],
                    None if counts is None else counts[new],
                    None if leading_counts is None else leading_counts[new],
                )
                routed.rows[new] = admission.rows
                if routed.created_from is None:
                    self.shard.initialize_rows(admission.created, keys[new[admission.admitted]])
                else:
                    routed.created = admission.created
                    routed.created_from[: len(admission.admitted)] = admission.admitted

    def fetch(self, routed: RoutedKeys, to_device: ToDevice) -> torch.Tensor:
        """The vectors of keys whose rows are settled. See `vectors`."""
        assert routed.rows is not None
        store = self.shard.store
        to_store = torch.as_tensor if store.device.type == "cpu" else to_device
        sent, received_counts, keys, received_inverse = routed.delivery
        exchange = Exchange(
            self.group,
            sent,
            received_counts,
            keys,
            None if received_inverse is None else to_device(received_inverse),
            _segments_on_device(routed.received_segments, to_device),
        )
        if routed.created is not None and routed.first_values is not None and routed.created_from is not None:
            created = store.weights[routed.created]
            places = to_device(routed.created_from)[: len(created)]
            torch.index_select(to_device(routed.first_values), 0, places, out=created)
        rows = to_store(routed.rows)
        inverse = to_device(sent.inverse)
        # Keys come in the order of their first ids, so a single column without repeats is its own list of keys.
        has_no_repeats = inverse.shape == (len(rows), 1) and not len(self._replica)
        is_one_to_one = has_no_repeats and self._is_all_here and store.device.type == "cpu"
        if is_one_to_one:
            vectors = take(store.weights, rows[:, None])
        elif self._is_all_here:
            vectors = take(store.weights, inverse, rows)
        else:
            distinct = exchange.to_senders(take(store.weights, rows))
            if len(self._replica):
                distinct = torch.cat([self._replica.store.weights, distinct])
            vectors = take(distinct, inverse)

        stand_in_reads = None
        if routed.leading is not None and routed.leading_counts is not None:
            waiting = exchange.to_senders(self.shard.count_down(rows, to_store(routed.leading_counts)))
            is_waiting = waiting[inverse.view(-1)] > 0
            stand_in_reads = _read_stand_ins(vectors.flatten(0, 1), routed.leading, is_waiting, to_device)
        if torch.is_grad_enabled():
            segments = _segments_on_device(routed.segments, to_device)
            vectors.requires_grad_()
            self.lookups.append(_Lookup(vectors, exchange, inverse, rows, stand_in_reads, segments, is_one_to_one))
        return vectors

    def update(self, gradients: Sequence[torch.Tensor], scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Apply a gradient for each of `lookups`. A row that several of them read is updated once, by their sum."""
        self.apply(self.sum_gradients(gradients), scale, lr_scale, step)

    def sum_gradients(self, gradients: Sequence[torch.Tensor]) -> list[RowGradients]:
        """The first half of `update`, which has all its collectives: bring the gradients to the rows' owners."""
        lookups, self.lookups = self.lookups, []
        if not lookups:
            return []
        store = self.shard.store
        first = lookups[0]
        if self._is_all_here and len(lookups) == 1 and first.segments and not first.stand_in_reads:
            return [RowGradients(store, first.rows, gradients[0], (first.inverse, first.segments))]
        num_replicated = len(self._replica)
        sums = []
        by_key = [self._sum_by_key(lookup, gradient) for lookup, gradient in zip(lookups, gradients, strict=True)]
        if num_replicated:
            sums.append(self._sum_for_replica(lookups, [summed[:num_replicated] for summed in by_key]))
            by_key = [summed[num_replicated:] for summed in by_key]
        by_row = [
            lookup.exchange.sum_at_owners(summed).to(store.device)
            for lookup, summed in zip(lookups, by_key, strict=True)
        ]
        rows, gradient = lookups[0].rows, by_row[0]
        if len(lookups) > 1:
            rows, places = torch.cat([lookup.rows for lookup in lookups]).unique(return_inverse=True)
            gradient = sum_by_index(torch.cat(by_row)[:, None], places[:, None], len(rows))
        return [*sums, RowGradients(store, rows, gradient)]

    def apply(
        self,
        sums: Sequence[RowGradients],
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
        rates: torch.Tensor | None = None,
    ) -> None:
        """The second half of `update`: change the rows. See `RowOptimizer.update` for the other arguments."""
        for store, rows, gradients, by_id in sums:
            if by_id is None:
                self.optimizer.update(store, rows, gradients, scale, lr_scale, step, rates)
            else:
                self.optimizer.update_by_id(store, rows, gradients, *by_id, scale, lr_scale, step, rates)
        if sums:
            self.shard.after_update()

    def initialize(self) -> None:
        self.shard.initialize()
        self._replica.gather_from(self.shard)

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
        """This rank's rows, as `Shard.parts` gives them."""
        self._replica.copy_to(self.shard)
        return self.shard.parts()

    def load(self, parts: Iterable[Arrays]) -> None:
        """Take this rank's rows from parts that any number of ranks wrote: weights first, then state."""
        try:
            for part in parts:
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

    def _sum_by_key(self, lookup: _Lookup, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of each replicated row, followed by that of each key that this rank sent."""
        if reads := lookup.stand_in_reads:  # the gradient of such an id reaches its own row and its stand-in
            flat = gradient.reshape(-1, self.collection.dim)
            gradient = flat.index_add(0, reads.stand_ins, flat[reads.places] * reads.was_read).view_as(gradient)
        if lookup.is_one_to_one:
            return gradient[:, 0].contiguous()
        num_keys = len(self._replica) + len(lookup.exchange.sent.keys)
        return sum_by_index(gradient, lookup.inverse, num_keys, lookup.segments)

    def _sum_for_replica(self, lookups: list[_Lookup], gradients: list[torch.Tensor]) -> RowGradients:
        """The gradients of the replicated rows that any rank read. Every rank gets the same sums."""
        group = self.group
        size = len(self._replica)
        places = np.concatenate([lookup.exchange.sent.inverse.ravel() for lookup in lookups])
        reads = torch.from_numpy(np.bincount(places, minlength=size)[:size])
        rows = group.to_device(group.all_reduce(reads).nonzero()[:, 0])
        gradient = take(group.all_reduce(sum(gradients[1:], gradients[0])), rows)
        return RowGradients(self._replica.store, rows, gradient)


def _segments_on_device(segments: Segments | None, to_device: ToDevice) -> Segments | None:
    return None if segments is None else Segments(*map(to_device, segments))


def _read_stand_ins(
    vectors: torch.Tensor, leading: Leading, is_waiting: torch.Tensor, to_device: ToDevice
) -> _StandInReads:
    """Overwrite the `vectors` [ids, dim] of the leading ids that are waiting with those of their stand-ins."""
    places, stand_ins = to_device(leading.places), to_device(leading.stand_ins)
    has_stand_in = (stand_ins != NO_STAND_IN)[:, None]
    stand_ins = stand_ins.clamp(min=0)
    vectors[places] = torch.where(is_waiting[places], vectors[stand_ins] * has_stand_in, vectors[places])
    return _StandInReads(places, stand_ins, is_waiting[places] & has_stand_in)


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
        self.apply(self.sum_gradients(gradients), scale, lr_scale, step)

    def sum_gradients(self, gradients: Sequence[torch.Tensor]) -> list[list[RowGradients]]:
        """The first half of `update`, for each collection. It can overlap the dense all-reduce."""
        remaining = iter(gradients)
        return [rows.sum_gradients([next(remaining) for _ in rows.lookups]) for rows in self.collections.values()]

    def apply(
        self,
        sums: Sequence[Sequence[RowGradients]],
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
        rates: Mapping[str, torch.Tensor] = {},
    ) -> None:
        """The second half of `update`. `rates` holds those of the collections that have theirs on the device."""
        for (name, rows), summed in zip(self.collections.items(), sums, strict=True):
            rows.apply(summed, scale, lr_scale, step, rates.get(name))
