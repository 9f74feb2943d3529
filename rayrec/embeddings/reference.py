"""Embedding tables done the slow and obvious way, in one process, for `verify` and the tests to compare with."""

from collections import Counter

import numpy as np
import torch
from torch import nn

from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.lookup import NO_STAND_IN, Keys, Leading
from rayrec.embeddings.shards import SIGHTINGS_TO_READ
from rayrec.embeddings.spec import Collection


class ReferenceCollection:
    """A sparse `nn.Embedding` over only the keys that the batches use, so that tables of any size fit.

    Lookups first only collect those keys, until `make_rows`. Row 0 is the zeros of a key that has no row.
    """

    def __init__(self, collection: Collection, config: EmbeddingsConfig, seed: int) -> None:
        self.collection = collection
        self._config = config
        self._seed = seed
        self.weight = nn.Parameter(torch.zeros(1, collection.dim))
        self._rows: dict[int, int] = {}
        self._is_collecting = True
        self._sightings: Counter[int] = Counter()
        self._leading_sightings: Counter[int] = Counter()
        self._admitted: set[int] = set()  # the keys of a dynamic collection that have got their rows

    def vectors(self, keys: Keys) -> torch.Tensor:
        array = keys.as_array()
        flat = array.ravel().tolist()
        if self._is_collecting:
            for key in flat:
                self._rows.setdefault(key, len(self._rows) + 1)
            return torch.zeros(*array.shape, self.collection.dim)
        was_full = len(self._admitted) == self._config.max_rows
        if self.collection.is_dynamic:
            self._admit(flat)
        rows = torch.from_numpy(self.rows_of(array))
        vectors = nn.functional.embedding(rows, self.weight, padding_idx=0, sparse=True)
        if keys.leading is None:
            return vectors
        looked_up = vectors.flatten(0, 1)
        read = looked_up.clone()
        for place, stand_in in self._waiting(flat, keys.leading, was_full):
            passes_gradient = (
                looked_up[place] - looked_up[place].detach()
            )  # zeros, through which the gradient reaches the row
            read[place] = passes_gradient if stand_in == NO_STAND_IN else passes_gradient + looked_up[stand_in]
        return read.view_as(vectors)

    def rows_of(self, keys: np.ndarray) -> np.ndarray:
        """The row of `weight` that each key reads now."""
        rows = [
            self._rows.get(key, 0) if not self.collection.is_dynamic or key in self._admitted else 0
            for key in keys.ravel().tolist()
        ]
        return np.array(rows, np.int64).reshape(keys.shape)

    def make_rows(self) -> None:
        """End the collecting, and give each key that was met its initial value."""
        collection, keys = self.collection, np.array(list(self._rows), np.int64)
        tables = collection.tables_of(keys)
        values = np.zeros((len(keys) + 1, collection.dim), np.float32)
        for table in np.unique(tables):
            ids = keys[tables == table] - collection.offsets[table]
            number = collection.first_number + table
            bound = collection.init_range(table, self._config.init_range)
            of_table = initial_values(self._seed, number, ids, collection.dim, bound)
            if given_rows := collection.tables[table].given_rows:
                given_rows(self._seed).overwrite(ids, of_table)
            values[1:][tables == table] = of_table
        self.weight = nn.Parameter(torch.from_numpy(values))
        self._is_collecting = False

    def _admit(self, keys: list[int]) -> None:
        """Count the keys of a dynamic collection, and give rows to those that are due, the smallest first."""
        self._sightings.update(keys)
        for key in sorted(self._sightings.keys() - self._admitted):
            if self._sightings[key] >= self._config.min_count and len(self._admitted) != self._config.max_rows:
                self._admitted.add(key)

    def _waiting(self, keys: list[int], leading: Leading, was_full: bool) -> list[tuple[int, int]]:
        """The place and the stand-in of each leading id that has been met too rarely as such to read its own row."""
        sightings = self._leading_sightings
        min_count = self._config.min_count if self.collection.is_dynamic else 1
        sightings.update(
            [keys[place] for place in leading.places if not was_full or sightings[keys[place]] >= min_count]
        )
        pairs = zip(leading.places.tolist(), leading.stand_ins.tolist(), strict=True)
        return [
            (place, stand_in) for place, stand_in in pairs if sightings[keys[place]] < max(min_count, SIGHTINGS_TO_READ)
        ]
