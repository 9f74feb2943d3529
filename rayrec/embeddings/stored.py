"""Tables for scoring, read where they lie in a model's stored parts: in mapped files or in memory."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import carray, types
from numba.extending import intrinsic

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Keys
from rayrec.embeddings.spec import Collection
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.simd import LANES, load, prefetch, store
from rayrec.ops.gather_scatter import LOOKAHEAD

_FIRST_KEY, _COUNT, _KEYS, _WEIGHTS = range(4)  # the columns of the directory of parts; the last two are addresses


@dataclass(eq=False)
class StoredPart:
    rank: int  # that wrote it
    keys: np.ndarray  # ascending, and above those of the rank's earlier parts
    weights: np.ndarray


class StoredCollection:
    """The rows of a collection for scoring. Nothing is copied or indexed, so its memory is the pages that are read."""

    def __init__(
        self, collection: Collection, parts: Iterable[StoredPart], num_ranks: int, group: ProcessGroup
    ) -> None:
        """`num_ranks` wrote the `parts`."""
        self.collection, self._num_ranks, self._group = collection, num_ranks, group
        self.parts = sorted(parts, key=lambda part: (part.rank, part.keys[0]))
        self._first_parts = np.searchsorted([part.rank for part in self.parts], np.arange(num_ranks + 1))
        places = [(p.keys[0], len(p.keys), p.keys.ctypes.data, p.weights.ctypes.data) for p in self.parts]
        self._directory = np.array(places, np.int64).reshape(-1, 4)
        self._zeros = np.zeros(collection.dim, np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        """The directory holds the addresses of this object's arrays, so a copy must make its own."""
        return StoredCollection, (self.collection, self.parts, self._num_ranks, self._group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredCollection":
        """The parts never change, so a copy shares them, and keeps them alive."""
        return copy.copy(self)

    @property
    def num_rows(self) -> int:
        return sum(len(part.keys) for part in self.parts)

    def vectors(self, keys: Keys) -> torch.Tensor:
        return self._group.to_device(self.read(keys.as_array()))

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The vector of each key, on the host. A key that has no row gets zeros."""
        dim = self.collection.dim
        addresses, vectors = np.full(keys.size, self._zeros.ctypes.data), np.empty((*keys.shape, dim), np.float32)
        find = _find_sorted if self.collection.is_dynamic else _find_fixed
        find(keys.reshape(-1), self._directory, self._first_parts, 4 * dim, addresses)
        _gather(addresses, dim, vectors.reshape(-1))
        return vectors


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


@inlined
def _last_not_above(values: np.ndarray, start: int, count: int, key: int) -> int:
    """Or `start`, if all are above. It has no branch to mispredict."""
    while count > 1:
        half = count >> 1
        start += half * (values[start + half] <= key)
        count -= half
    return start


@serial
def _find_fixed(keys: np.ndarray, directory: np.ndarray, first_parts: np.ndarray, size: int, found: np.ndarray) -> None:
    """Rank r of n has the keys r, r + n, ..., in parts that are all as long as the longest, but for its last."""
    num_ranks, part_rows = np.uint64(len(first_parts) - 1), np.uint64(directory[:, _COUNT].max())
    for at in range(len(keys)):
        place, rank = np.uint64(keys[at]), 0
        if num_ranks > 1:
            place, rank = place // num_ranks, int(np.intp(place % num_ranks))
        part, row = first_parts[rank] + np.intp(place // part_rows), np.intp(place % part_rows)
        if 0 <= part < first_parts[rank + 1] and row < directory[part, _COUNT]:
            found[at] = directory[part, _WEIGHTS] + row * size


@serial
def _find_sorted(
    keys: np.ndarray, directory: np.ndarray, first_parts: np.ndarray, size: int, found: np.ndarray
) -> None:
    first_keys = directory[:, _FIRST_KEY].copy()
    for at, key in enumerate(keys):
        rank = np.intp(np.uint64(key) % np.uint64(len(first_parts) - 1))
        num_parts = first_parts[rank + 1] - first_parts[rank]
        if num_parts:
            part = _last_not_above(first_keys, first_parts[rank], num_parts, key)
            stored = carray(_pointer(directory[part, _KEYS]), directory[part, _COUNT], np.int64)
            row = _last_not_above(stored, 0, len(stored), key)
            if stored[row] == key:
                found[at] = directory[part, _WEIGHTS] + row * size


@serial
def _gather(addresses: np.ndarray, width: int, result: np.ndarray) -> None:
    for at in range(len(addresses)):
        row = carray(_pointer(addresses[at]), width, np.float32)
        ahead = carray(_pointer(addresses[min(at + LOOKAHEAD, len(addresses) - 1)]), width, np.float32)
        prefetch(ahead, width - 1)  # rows in a file need not start on a cache line
        for column in range(0, width, LANES):
            prefetch(ahead, column)
            store(result, at * width + column, width - column, load(row, column, width - column))
