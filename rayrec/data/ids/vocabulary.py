"""Vocabularies of ids: counting ids, numbering them, and looking them up.

Click fields keep only a 64-bit key for each id. Session models keep their items as strings, to give them back.
"""

from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Generic, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.ids.hashing import key_cells
from rayrec.data.ids.key_index import KeyIndex

Ids: TypeAlias = np.ndarray | pa.Array
"""Either int64 keys in a NumPy array, or strings without nulls in an Arrow array."""
UNKNOWN = 0
"""The number of an id that a vocabulary lacks."""
ID, COUNT = "id", "count"
"""The first two columns of a table of counts."""

Partial = TypeVar("Partial", bound=Sized)


class IdVocabulary:
    """Distinct ids, numbered from 1 in the order given.

    The first lookup builds an index. After that, a lookup takes time in proportion to the ids that it asks for.
    """

    def __init__(self, ids: Ids) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: Ids, out: np.ndarray | None = None) -> np.ndarray:
        """The number of each id, or UNKNOWN. Strings are compared in full, so colliding hashes do no harm."""
        numbers = np.empty(len(ids), np.int32) if out is None else out
        self._index.find(_keys(ids), numbers)
        if not isinstance(ids, np.ndarray):
            self._correct_collisions(ids, numbers)
        return numbers

    def contains(self, ids: Ids) -> np.ndarray:
        return self.find(ids) != UNKNOWN

    def extended(self, candidates: Ids) -> "IdVocabulary":
        """This vocabulary, followed by those of the distinct `candidates` that it lacks. No id changes its number."""
        if not len(self):
            return IdVocabulary(candidates)
        new_ids = candidates.take(np.flatnonzero(~self.contains(candidates)))
        concatenate = np.concatenate if isinstance(new_ids, np.ndarray) else pa.concat_arrays
        return IdVocabulary(concatenate([self.ids, new_ids]))

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(_keys(self.ids))

    def _correct_collisions(self, strings: pa.Array, numbers: np.ndarray) -> None:
        """Mend the `numbers` of strings whose key led to another string."""
        matched = np.flatnonzero(numbers)
        differs = pc.not_equal(self.ids.take(numbers[matched] - 1), strings.take(matched))
        for row in matched[differs.to_numpy(zero_copy_only=False)]:
            numbers[row] = self._shadowed.get(strings[row].as_py(), UNKNOWN)

    @cached_property
    def _shadowed(self) -> dict[str, int]:
        """The numbers of the strings that the index cannot reach, because another one has the same key."""
        reached = np.empty(len(self), np.int32)
        self._index.find(_keys(self.ids), reached)
        places = np.flatnonzero(reached != np.arange(1, len(self) + 1))
        return dict(zip(self.ids.take(places).tolist(), (places + 1).tolist(), strict=True))


def _keys(ids: Ids) -> np.ndarray:
    if isinstance(ids, np.ndarray):
        return ids
    keys = np.empty(len(ids), np.int64)
    if len(ids):
        key_cells(ids, 0, keys)
    return keys


def count_ids(ids: Ids, first_seen: Mapping[str, np.ndarray] | None = None) -> pa.Table:
    """A table with each distinct ID and its COUNT. Keys come out in ascending order.

    `first_seen` adds columns. Each has a value for every one of `ids`, and that of an id's first occurrence is kept.
    """
    return _sum_by_id(ids, None, first_seen or {})


def merge_counts(tables: Sequence[pa.Table]) -> pa.Table:
    """Add up tables of `count_ids`. Of an id's `first_seen` values, those with the lowest first column are kept."""
    counts = pa.concat_tables(tables)
    if first_seen := counts.column_names[2:]:
        counts = counts.sort_by(first_seen[0])  # the sort is stable, so a tie goes to the earlier table
    ids = counts[ID].to_numpy() if counts[ID].type == pa.int64() else counts[ID].combine_chunks()
    return _sum_by_id(ids, counts[COUNT].to_numpy(), {name: counts[name].to_numpy() for name in first_seen})


def _sum_by_id(ids: Ids, counts: np.ndarray | None, first_seen: Mapping[str, np.ndarray]) -> pa.Table:
    """Add up the `counts` of equal ids. Without counts, each occurrence is one."""
    if isinstance(ids, np.ndarray):  # sorting integers is faster than Arrow's hashing, and takes less memory
        distinct, codes = np.unique(ids, return_inverse=True)
    else:
        encoded = ids.dictionary_encode()
        distinct, codes = encoded.dictionary, encoded.indices.to_numpy()
    columns = {ID: distinct, COUNT: np.bincount(codes, counts).astype(np.int64)}
    if first_seen:
        first_rows = np.full(len(distinct), len(ids))
        np.minimum.at(first_rows, codes, np.arange(len(ids)))
        columns |= {name: values[first_rows] for name, values in first_seen.items()}
    return pa.table(columns)


class Accumulator(Generic[Partial]):
    """Merges partial results, such as the counts of chunks, as they arrive.

    It merges only when those that wait outweigh the total so far, so time and memory stay in proportion to the input
    and to the result.
    """

    def __init__(self, merge: Callable[[Sequence[Partial]], Partial]) -> None:
        self._merge = merge
        self._parts: list[Partial] = []
        self._size = 0

    def add(self, part: Partial) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > 2 * len(self._parts[0]):
            self._parts = [self.total()]
            self._size = len(self._parts[0])

    def total(self) -> Partial:
        """Everything that was added, merged. There must be at least one part."""
        return self._parts[0] if len(self._parts) == 1 else self._merge(self._parts)
