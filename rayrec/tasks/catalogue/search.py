"""Exact ranks and exact top-k over a catalogue, on any number of ranks and in bounded memory.

Rank r of n scores the items r, r + n, and so on, which are those that it owns in a sharded table, against the queries
of all ranks. So queries travel, and item vectors do not. It takes the items a block at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops.matmul import times_transposed
from rayrec.ops.ranking import NO_ITEM, count_not_below, update_top
from rayrec.ops.softmax import score_blocks

NEVER = np.iinfo(np.int32).max
"""The rank of a target that cannot be offered, because it is unknown or excluded."""

_BLOCK_ITEMS = {"cpu": 2**13, "cuda": 2**18}  # a CPU's block and its logits stay in the cache
_KEPT_BYTES = 2**30
# A target's logit is computed apart from the others and may round otherwise. This share of the sum of its terms' sizes
# is taken off, so that an item with the same vector surely ties with it.
_ROUNDING = 1e-6
_DIAGONAL_ROWS = 128


class Found(NamedTuple):
    """The result of a search, for the queries of one rank."""

    ranks: Ragged
    """The rank of each target, from 1, or NEVER. Every item that does not score below the target ranks before it, so a
    tie or a NaN cannot help."""
    items: np.ndarray
    """The top items, [queries, k], the best first. NO_ITEM fills the places for which no item is left."""
    logits: np.ndarray
    """Those of `items`, or -inf."""
    log_totals: np.ndarray | None
    """If asked for: the log of the sum of exp(logit) over all items, [queries]."""

    def probabilities(self) -> np.ndarray:
        """The softmax over all items, for each of `items`."""
        assert self.log_totals is not None
        log_totals = np.nan_to_num(self.log_totals, nan=np.nan)  # finite even if every item is excluded
        return np.exp(self.logits - log_totals[:, None]).astype(np.float32)


class KeptVectors:
    """Item vectors that are computed only once, up to 1 GB of them, for a model whose weights no longer change.

    Let `Task.freeze` put one on the model. A copy or a pickle of it is empty.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, torch.Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptVectors, ()

    def block(self, number: int, items: np.ndarray, vectors_of: Callable[[np.ndarray], torch.Tensor]) -> torch.Tensor:
        vectors = self._blocks.get(number)
        if vectors is None:
            vectors = vectors_of(items)
            if (number + 1) * vectors.nbytes <= _KEPT_BYTES:
                self._blocks[number] = vectors
        return vectors


class _Queries(NamedTuple):
    """What one rank, or all together, ask of a search. It is on the host."""

    vectors: np.ndarray
    excluded: Ragged
    targets: Ragged
    thresholds: np.ndarray
    """For each target, the logit below which an item ranks after it."""


@dataclass(frozen=True)
class Catalogue:
    """The items that queries are scored against."""

    num_items: int
    vectors_of: Callable[[np.ndarray], torch.Tensor]
    """The fp32 vectors [items, dim] of some item numbers, on the device: a table's rows, or an item tower's output.
    It may be a collective, such as a lookup, since all ranks call it equally often, if need be with no items."""
    group: ProcessGroup
    allowed: np.ndarray | None = None
    """The only items that may be offered, ascending. By default all may."""
    kept: KeptVectors | None = None

    def blocks(self) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield this rank's items, ascending, with their vectors. All ranks get equally many blocks, some empty."""
        group = self.group
        count = self.num_items if self.allowed is None else len(self.allowed)
        stride = _BLOCK_ITEMS[group.device.type] * group.size
        for number, start in enumerate(range(0, count, stride)):
            items = np.arange(start + group.rank, min(start + stride, count), group.size)
            if self.allowed is not None:
                items = self.allowed[items].astype(np.int64)
            if self.kept is None or self.allowed is not None or group.size > 1:
                yield items, self.vectors_of(items)
            else:
                yield items, self.kept.block(number, items, self.vectors_of)

    @torch.no_grad()
    def search(
        self,
        queries: torch.Tensor,
        k: int = 0,
        targets: Ragged | None = None,
        excluded: Ragged | None = None,
        log_totals: bool = False,
        excluded_in_totals: bool = True,
    ) -> Found:
        """The top `k` items of queries [n, dim] and the ranks of their `targets`, in one pass over the catalogue.

        `targets` and `excluded` have a list of item numbers for each query, where -1 is an unknown item. This is a
        collective: all ranks call it with the same `k` and the same arguments left out, also if they have no queries.
        """
        nothing = Ragged.of_lengths(np.zeros(len(queries), np.int64), np.zeros(0, np.int64))
        thresholds = np.zeros(0, np.float32) if targets is None else self._thresholds(queries, targets)
        targets = nothing if targets is None else targets
        excluded = nothing if excluded is None else excluded
        by_rank = self.group.all_gather(_Queries(queries.cpu().numpy(), excluded, targets, thresholds))
        scan = _Scan(_joined(by_rank), k, log_totals, excluded_in_totals, self.group)
        if any(len(part.vectors) for part in by_rank):
            for items, vectors in self.blocks():
                if len(items):
                    scan.add(items, vectors)

        num_queries = [len(part.vectors) for part in by_rank]
        ahead = self._from_each_rank(scan.ahead, [len(part.thresholds) for part in by_rank]).sum(0)
        cannot_be_offered = (targets.values < 0) | are_among(targets, excluded)
        if self.allowed is not None:
            cannot_be_offered |= ~np.isin(targets.values, self.allowed)
        ranks = Ragged(targets.offsets, np.where(cannot_be_offered, NEVER, ahead + 1).astype(np.int32))
        items = np.hstack(list(self._from_each_rank(scan.top_items, num_queries)))
        logits = np.hstack(list(self._from_each_rank(scan.top_logits, num_queries)))
        best = np.lexsort((items, -logits))[:, :k]
        totals = np.logaddexp.reduce(self._from_each_rank(scan.log_totals, num_queries)) if log_totals else None
        return Found(ranks, np.take_along_axis(items, best, 1), np.take_along_axis(logits, best, 1), totals)

    def _thresholds(self, queries: torch.Tensor, targets: Ragged) -> np.ndarray:
        """Each target's logit, less its rounding. A matrix product gives it, whose precision may be a GPU's TF32."""
        vectors = self.vectors_of(targets.values.clip(min=0).astype(np.int64))
        queries = queries[self.group.to_device(targets.row_numbers())]
        pairs = zip(queries.split(_DIAGONAL_ROWS), vectors.split(_DIAGONAL_ROWS), strict=True)
        logits = torch.cat([times_transposed(a, b).diagonal() for a, b in pairs])
        return (logits - _ROUNDING * (queries * vectors).abs().sum(1)).cpu().numpy()

    def _from_each_rank(self, values: torch.Tensor, counts: list[int]) -> np.ndarray:
        """Give rank r the next `counts[r]` of the `values`. Returns what each rank gave this one, [ranks, own, ...]."""
        group, own = self.group, counts[self.group.rank]
        if not values.numel():  # on every rank alike
            return np.zeros((group.size, own, *values.shape[1:]), values.cpu().numpy().dtype)
        received = group.all_to_all(values.cpu(), counts, [own] * group.size)
        return received.numpy().reshape(group.size, own, *values.shape[1:])


def are_among(items: Ragged, lists: Ragged) -> np.ndarray:
    """For each of the `items`, whether the same row of `lists` holds it."""
    return np.isin((items.row_numbers() << 32) + items.values, (lists.row_numbers() << 32) + lists.values)


def _joined(parts: list[_Queries]) -> _Queries:
    vectors, excluded, targets, thresholds = zip(*parts, strict=True)
    return _Queries(
        np.concatenate(vectors), Ragged.concat(excluded), Ragged.concat(targets), np.concatenate(thresholds)
    )


class _Cells:
    """The lists of items of all queries, as cells of the logits of one block after another."""

    def __init__(self, lists: Ragged) -> None:
        self._places = np.argsort(lists.values, kind="stable")
        self._items = lists.values[self._places]
        self._rows = lists.row_numbers()[self._places]

    def among(self, items: np.ndarray) -> np.ndarray:
        """For the values that are among the ascending `items`: [3, n], their rows, columns and places in the lists."""
        span = slice(self._items.searchsorted(items[0]), self._items.searchsorted(items[-1], "right"))
        columns = items.searchsorted(self._items[span])
        return np.stack([self._rows[span], columns, self._places[span]])[:, items[columns] == self._items[span]]


class _Scan:
    """What one rank has found so far among its own items, for the queries of all ranks. It is on the device."""

    def __init__(
        self, queries: _Queries, k: int, with_totals: bool, excluded_in_totals: bool, group: ProcessGroup
    ) -> None:
        self._to_device = to_device = group.to_device
        self._totals_before = with_totals and excluded_in_totals
        self._totals_after = with_totals and not excluded_in_totals
        self._vectors = to_device(queries.vectors)
        self._excluded, self._targets = _Cells(queries.excluded), _Cells(queries.targets)
        self._target_offsets = queries.targets.offsets
        self._target_rows = to_device(queries.targets.row_numbers())
        self._thresholds = to_device(queries.thresholds)
        self.ahead = torch.zeros_like(self._target_rows)
        """For each target, how many other items rank before it."""
        self.top_logits = self._vectors.new_full((len(self._vectors), k), -torch.inf)
        self.top_items = torch.full_like(self.top_logits, NO_ITEM, dtype=torch.int64)
        self.log_totals = self._vectors.new_full((len(self._vectors),), -torch.inf, dtype=torch.float64)

    def add(self, items: np.ndarray, vectors: torch.Tensor) -> None:
        excluded, targets = self._excluded.among(items), self._targets.among(items)
        numbers = self._to_device(items)
        for rows, logits in score_blocks(self._vectors, vectors):
            if self._totals_before:
                self._add_to_totals(rows, logits)
            if excluded.size:
                row, column, _ = self._within(rows, excluded)
                logits[row, column] = -torch.inf
            if self._totals_after:
                self._add_to_totals(rows, logits)
            if len(self.ahead):
                self._count_ahead(rows.start, logits, self._within(rows, targets))
            if self.top_logits.shape[1]:
                update_top(logits, numbers, self.top_logits[rows], self.top_items[rows])

    def _add_to_totals(self, rows: slice, logits: torch.Tensor) -> None:
        self.log_totals[rows] = self.log_totals[rows].logaddexp(logits.logsumexp(1).double())

    def _count_ahead(self, first_row: int, logits: torch.Tensor, target_cells: torch.Tensor) -> None:
        span = slice(self._target_offsets[first_row], self._target_offsets[first_row + len(logits)])
        self.ahead[span] += count_not_below(logits, self._target_rows[span] - first_row, self._thresholds[span])
        row, column, target = target_cells
        self.ahead[target] -= (~(logits[row, column] < self._thresholds[target])).long()  # where it counted itself

    def _within(self, rows: slice, cells: np.ndarray) -> torch.Tensor:
        """The `cells` of `_Cells.among` that lie in these rows, with their rows counted from the first of them."""
        cells = cells[:, (cells[0] >= rows.start) & (cells[0] < rows.stop)]
        cells[0] -= rows.start
        return self._to_device(np.ascontiguousarray(cells))
