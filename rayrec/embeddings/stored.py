"""Tables for scoring, read where they lie in a model's stored parts: in mapped files or in memory."""

import copy
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llvmlite import ir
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
    """The rows in one file of a stored collection."""

    rank: int  # that wrote it
    keys: np.ndarray  # ascending, and above those of the rank's earlier parts
    weights: np.ndarray


class StoredCollection:
    """The rows of a collection for scoring. Nothing is copied or indexed, so its memory is the pages that are read."""

    def __init__(
        self, collection: Collection, parts: Iterable[StoredPart], num_ranks: int, group: ProcessGroup
    ) -> None:
        """`num_ranks` is the number of ranks that wrote the `parts`."""
        self.collection = collection
        self._num_ranks = num_ranks
        self._group = group
        self.parts = sorted(parts, key=lambda part: (part.rank, part.keys[0]))
        # The parts of rank r are those from _first_parts[r] up to _first_parts[r + 1].
        self._first_parts = np.searchsorted([part.rank for part in self.parts], np.arange(num_ranks + 1))
        entries = [
            (part.keys[0], len(part.keys), part.keys.ctypes.data, part.weights.ctypes.data) for part in self.parts
        ]
        self._directory = np.array(entries, np.int64).reshape(-1, 4)
        self._zeros = np.zeros(collection.dim, np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the parts but not the directory, which holds the addresses of this object's arrays."""
        return StoredCollection, (self.collection, self.parts, self._num_ranks, self._group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredCollection":
        """Share the parts with the copy. They never change, and the copy keeps them alive."""
        return copy.copy(self)

    def for_group(self, group: ProcessGroup) -> "StoredCollection":
        """The same rows, whose vectors go to the device of another group."""
        return StoredCollection(self.collection, self.parts, self._num_ranks, group)

    @property
    def num_rows(self) -> int:
        return sum(len(part.keys) for part in self.parts)

    def page_in(self) -> None:
        """Touch every page of the parts, so that no lookup has to wait for the system to map one."""
        for part in self.parts:
            for array in (part.keys, part.weights):
                array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max(initial=0)

    def vectors(self, keys: Keys) -> torch.Tensor:
        return self._group.to_device(self.read(keys.as_array()))

    def read(self, keys: np.ndarray) -> np.ndarray:
        """The vector of each key, on the host. A key that has no row gets zeros."""
        dim = self.collection.dim
        addresses = np.full(keys.size, self._zeros.ctypes.data)
        vectors = np.empty((*keys.shape, dim), np.float32)
        find = _find_sorted if self.collection.is_dynamic else _find_fixed
        find(keys.reshape(-1), self._directory, self._first_parts, 4 * dim, addresses)
        _gather(addresses, dim, vectors.reshape(-1))
        return vectors


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    """Turn an integer address into a pointer, in compiled code."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return types.voidptr(types.int64), build


@inlined
def _last_not_above(values: np.ndarray, start: int, count: int, key: int) -> int:
    """Binary search for the last of `count` sorted values from `start` that is at most `key`.

    It returns `start` if all are larger. The comparison is multiplied in, so that there is no branch to mispredict.
    """
    while count > 1:
        half = count >> 1
        start += half * (values[start + half] <= key)
        count -= half
    return start


@serial
def _find_fixed(
    keys: np.ndarray, directory: np.ndarray, first_parts: np.ndarray, row_bytes: int, addresses: np.ndarray
) -> None:
    """Set the address of each key's row in a collection of fixed size, by arithmetic alone.

    Rank r of n has the keys r, r + n, and so on. All of its parts but the last have the same length.
    """
    num_ranks, part_rows = np.uint64(len(first_parts) - 1), np.uint64(directory[:, _COUNT].max())
    for at in range(len(keys)):
        place, rank = np.uint64(keys[at]), 0
        if num_ranks > 1:
            place, rank = place // num_ranks, int(np.intp(place % num_ranks))
        part, row = first_parts[rank] + np.intp(place // part_rows), np.intp(place % part_rows)
        if 0 <= part < first_parts[rank + 1] and row < directory[part, _COUNT]:
            addresses[at] = directory[part, _WEIGHTS] + row * row_bytes


@serial
def _find_sorted(
    keys: np.ndarray, directory: np.ndarray, first_parts: np.ndarray, row_bytes: int, addresses: np.ndarray
) -> None:
    """Set the address of each key's row in a dynamic collection, by a search for its part and then within it."""
    first_keys = directory[:, _FIRST_KEY].copy()
    for at, key in enumerate(keys):
        rank = np.intp(np.uint64(key) % np.uint64(len(first_parts) - 1))
        num_parts = first_parts[rank + 1] - first_parts[rank]
        if num_parts:
            part = _last_not_above(first_keys, first_parts[rank], num_parts, key)
            stored = carray(_pointer(directory[part, _KEYS]), directory[part, _COUNT], np.int64)
            row = _last_not_above(stored, 0, len(stored), key)
            if stored[row] == key:
                addresses[at] = directory[part, _WEIGHTS] + row * row_bytes


@serial
def _gather(addresses: np.ndarray, width: int, result: np.ndarray) -> None:
    """Copy `width` floats from each address into the flat `result`."""
    for at in range(len(addresses)):
        row = carray(_pointer(addresses[at]), width, np.float32)
        ahead = carray(_pointer(addresses[min(at + LOOKAHEAD, len(addresses) - 1)]), width, np.float32)
        prefetch(ahead, width - 1)  # rows in a file need not start on a cache line
        for column in range(0, width, LANES):
            prefetch(ahead, column)
            store(result, at * width + column, width - column, load(row, column, width - column))
