from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from rayrec.data.ids import vocabulary
from rayrec.data.ids.vocabulary import COUNT, ID, Accumulator, IdVocabulary, count_ids, merge_counts


def strings(values):
    return pa.array(list(map(str, values)), pa.string())


@pytest.mark.parametrize("size", [0, 1, 300])
@pytest.mark.parametrize("colliding", [False, True])
def test_strings_are_found_as_in_a_dict_even_if_their_hashes_collide(monkeypatch, size, colliding):
    if colliding:
        keys = vocabulary._keys
        monkeypatch.setattr(vocabulary, "_keys", lambda ids: keys(ids) % 7)
    # The first six share three keys under the real hash.
    ids = ["12", "-1", "a", "12.0", str(2**64 - 1), " a", *(f"item {number}" for number in range(600))]
    numbers = {item: number for number, item in enumerate(ids[:size], 1)}
    found = IdVocabulary(strings(ids[:size])).find(strings(ids[::-1]))
    assert found.tolist() == [numbers.get(item, 0) for item in ids[::-1]]


def test_a_lookup_hashes_only_its_own_ids(monkeypatch):
    known, hashed, keys = IdVocabulary(strings(range(10_000))), [], vocabulary._keys
    known.find(strings([1]))
    monkeypatch.setattr(vocabulary, "_keys", lambda ids: hashed.append(len(ids)) or keys(ids))
    assert known.find(strings([7, "new", 0])).tolist() == [8, 0, 1]
    assert hashed == [3]


@pytest.mark.parametrize("as_ids", [strings, np.array])
def test_growing_keeps_every_number(as_ids):
    grown = IdVocabulary(as_ids([5, 3])).extended(as_ids([9, 3, 1]))
    assert grown.find(as_ids([5, 3, 9, 1, 2])).tolist() == [1, 2, 3, 4, 0]


def test_counts_of_chunks_add_up_and_keep_the_earliest_sighting():
    random = np.random.default_rng(0)
    chunks = [(random.zipf(1.3, size), np.sort(random.random(size))) for size in random.integers(0, 200, 40)]
    total, earliest = Accumulator(merge_counts), {}
    for ids, times in chunks:
        total.add(count_ids(ids, {"time": times}))
        for key, time in zip(ids.tolist(), times.tolist(), strict=True):
            earliest[key] = min(time, earliest.get(key, 1))
    counts = Counter(np.concatenate([ids for ids, _ in chunks]).tolist())
    rows = {row[ID]: (row[COUNT], row["time"]) for row in total.total().to_pylist()}
    assert rows == {key: (count, earliest[key]) for key, count in counts.items()}
