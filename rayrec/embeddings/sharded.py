"""A model's embedding tables, sharded over the ranks.

A lookup sends each distinct key once to its owner and gets the vector back; gradients go the same way in reverse.
Rows change only in `update`, after the whole backward pass, so a step can still be scaled or refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.dynamic import DynamicShard
from rayrec.embeddings.routing import Route, deduplicate, owners, route
from rayrec.embeddings.shards import KEYS, WAITING, Arrays, FixedShard, Shard
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS, RowStore

NO_STAND_IN = -1


class Leading(NamedTuple):
    """The ids of a lookup whose field leads a shared table, by their places in the flattened ids."""

    places: np.ndarray
    stand_ins: np.ndarray  # for each, the place of the id that it reads while it waits; NO_STAND_IN gives zeros


class _Loans(NamedTuple):
    """Leading on the device, and whether each id did read its stand-in."""

    places: torch.Tensor
    stand_ins: torch.Tensor
    borrowed: torch.Tensor


@dataclass
class Lookup:
    """What the update needs to know of the forward pass."""

    vectors: torch.Tensor
    sent: Route
    inverse: torch.Tensor
    received_counts: list[int]
    received_inverse: torch.Tensor | None
    rows: torch.Tensor
    loans: _Loans | None


class ShardedTables:
    def __init__(
        self,
        table_rows: Sequence[int] | None,
        config: EmbeddingsConfig,
        group: ProcessGroup,
        seed: int,
        trainable: bool,
        has_leaders: bool = False,
    ) -> None:
        """One table for each field, one for all fields, or with `table_rows` None a dynamic one.

        The rows are zero until `initialize` or `load`. With `has_leaders`, training tells each lookup its `leading`.
        """
        self.group, self.dim = group, config.dim
        self.optimizer = RowOptimizer(config.optimizer, lazy=True)
        self.lookup: Lookup | None = None
        widths = {WEIGHTS: config.dim} | (self.optimizer.state_widths(config.dim) if trainable else {})
        if trainable and has_leaders:
            widths[WAITING] = 1
        self.shard: Shard
        if table_rows is None:
            self.shard = DynamicShard(config, widths, group, seed)
        else:
            self.shard = FixedShard(table_rows, config, widths, group, seed)
        sizes = np.array(table_rows or [], np.int64)
        self.offsets = np.cumsum(sizes) - sizes
        # Replicated rows keep their place in the shards too, so that checkpoints need not know of them.
        copied = sizes * (sizes < config.replicate_below) * (group.size > 1)
        self._replica_starts = np.where(copied > 0, np.cumsum(copied) - copied, -1)
        self._replica_keys = np.arange(copied.sum()) + np.repeat(self.offsets - self._replica_starts, copied)
        self._replica = RowStore(len(self._replica_keys), widths, group.device)

    def __call__(self, ids: np.ndarray, leading: Leading | None = None) -> torch.Tensor:
        """ids [rows, fields] on the host -> [rows, fields, dim]. With gradients on, this is a step's one lookup.

        A single column of ids counts through all tables, one after another. So fields can share tables, or be lists.
        The `leading` ids read their stand-ins while their own rows are WAITING. Their gradients reach both.
        """
        group, store, training = self.group, self.shard.store, torch.is_grad_enabled()
        sent = self._route(ids)
        received_counts = group.all_to_all_counts(sent.counts)
        keys, received_inverse = sent.keys, None
        if group.size > 1:
            received = deduplicate(group.all_to_all(torch.from_numpy(keys), sent.counts, received_counts).numpy())
            keys, received_inverse = received.keys, group.to_device(received.inverse)
        counts = leading_counts = loans = None
        if training:
            if self.shard.needs_counts:
                counts = self._sightings(sent.inverse, sent, received_counts, received_inverse)
            if leading is not None:
                leading_places = sent.inverse.ravel()[leading.places]
                leading_counts = self._sightings(leading_places, sent, received_counts, received_inverse)
            rows = group.to_device(self.shard.find_for_training(keys, counts, leading_counts), store.device)
        else:
            rows = group.to_device(self.shard.find(keys), store.device)

        def to_senders(values: torch.Tensor) -> torch.Tensor:
            values = group.to_device(values)
            if received_inverse is None:
                return values
            return group.all_to_all(take(values, received_inverse[:, 0]), received_counts, sent.counts)

        distinct = to_senders(take(store.weights, rows))
        if len(self._replica):
            distinct = torch.cat([self._replica.weights, distinct])
        inverse = group.to_device(sent.inverse)
        vectors = take(distinct, inverse).view(*ids.shape, self.dim)
        if leading is not None and leading_counts is not None:
            waiting = to_senders(self.shard.count_down(rows, group.to_device(leading_counts, store.device)))
            loans = self._lend(vectors.view(-1, self.dim), leading, waiting[inverse.view(-1)] > 0)
        if training:
            self.lookup = Lookup(
                vectors.requires_grad_(), sent, inverse, received_counts, received_inverse, rows, loans
            )
        return vectors

    def update(self, gradient: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Apply the gradient of the last lookup's vectors. See RowOptimizer.update for the rest."""
        lookup, self.lookup = self.lookup, None
        assert lookup is not None
        group, store, num_replicated = self.group, self.shard.store, len(self._replica)
        if loans := lookup.loans:
            gradient = gradient.reshape(-1, self.dim)
            gradient = gradient.index_add(0, loans.stand_ins, gradient[loans.places] * loans.borrowed)
        gradient = gradient.reshape(*lookup.inverse.shape, self.dim)
        summed = sum_by_index(gradient, lookup.inverse, num_replicated + len(lookup.sent.keys))
        if num_replicated:
            uses = np.bincount(lookup.sent.inverse.ravel(), minlength=num_replicated)[:num_replicated]
            used = group.to_device(group.all_reduce(torch.from_numpy(uses)).nonzero()[:, 0])
            replicated = take(group.all_reduce(summed[:num_replicated]), used)
            self.optimizer.update(self._replica, used, replicated, scale, lr_scale, step)
            summed = summed[num_replicated:]
        if lookup.received_inverse is not None:
            received = group.all_to_all(summed, lookup.sent.counts, lookup.received_counts)
            summed = sum_by_index(received[:, None], lookup.received_inverse, len(lookup.rows))
        self.optimizer.update(store, lookup.rows, summed.to(store.device), scale, lr_scale, step)
        self.shard.after_update()

    def initialize(self) -> None:
        self.shard.initialize()
        self._fill_replica()

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
        """This rank's rows, as Shard.parts."""
        mine, rows = self._own_replicated_rows()
        for name, array in self._replica.arrays.items():
            self.shard.store.write(name, torch.from_numpy(rows), array[mine])
        return self.shard.parts()

    def load(self, parts: Iterator[Arrays], table_rows: Sequence[int] | None = None) -> None:
        """Take this rank's rows from parts that any number of ranks wrote: weights first, then state.

        `table_rows` are the sizes that the tables had then, if they have grown since.
        """
        try:
            for part in parts:
                if table_rows:
                    offsets = np.cumsum([0, *table_rows[:-1]])
                    moves = (self.offsets - offsets)[offsets.searchsorted(part[KEYS], "right") - 1]
                    part = part | {KEYS: part[KEYS] + moves}
                if self.group.size > 1:
                    mine = np.flatnonzero(owners(part[KEYS], self.group.size) == self.group.rank)
                    part = {name: array.take(mine, axis=0) for name, array in part.items()}
                self.shard.load(part)
        finally:
            self._fill_replica()  # the other ranks are waiting in it, even if this one met a damaged part

    def _lend(self, vectors: torch.Tensor, leading: Leading, is_waiting: torch.Tensor) -> _Loans:
        """Overwrite the `vectors` [ids, dim] of the leading ids that are waiting with those of their stand-ins."""
        to_device = self.group.to_device
        places, stand_ins = to_device(leading.places), to_device(leading.stand_ins.clip(min=0))
        has_stand_in = to_device(leading.stand_ins != NO_STAND_IN)[:, None]
        vectors[places] = torch.where(is_waiting[places], vectors[stand_ins] * has_stand_in, vectors[places])
        return _Loans(places, stand_ins, is_waiting[places] & has_stand_in)

    def _route(self, ids: np.ndarray) -> Route:
        offsets, replica_starts = self.offsets, self._replica_starts
        if len(offsets) == 1:
            ids = ids.reshape(-1, 1)  # fields that share a table share its keys
        elif len(offsets) != ids.shape[1]:
            offsets, replica_starts = np.zeros(ids.shape[1], np.int64), np.full(ids.shape[1], -1)
        return route(ids, offsets, replica_starts, len(self._replica), self.group.size)

    def _sightings(
        self, places: np.ndarray, sent: Route, received_counts: list[int], inverse: torch.Tensor | None
    ) -> np.ndarray:
        """How often each of this rank's distinct keys occurs among all ranks' `places` in their `sent.keys`."""
        counts = np.bincount(places.ravel(), minlength=len(sent.keys))
        if inverse is None:
            return counts
        received = self.group.all_to_all(torch.from_numpy(counts), sent.counts, received_counts)
        return np.bincount(inverse.cpu().numpy().ravel(), received.numpy()).astype(np.int64)

    def _own_replicated_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Their places in the replica, and in this rank's shard."""
        mine = np.flatnonzero(owners(self._replica_keys, self.group.size) == self.group.rank)
        return mine, self.shard.find(self._replica_keys[mine])

    def _fill_replica(self) -> None:
        mine, rows = self._own_replicated_rows()
        for name, array in self._replica.arrays.items() if len(self._replica) else ():
            array.zero_()
            self._replica.write(name, torch.from_numpy(mine), torch.from_numpy(self.shard.store.read(name, rows)))
            self.group.all_reduce(array)
