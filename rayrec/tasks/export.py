"""The hook of `export`: a trained model as a module that torch can turn into ONNX."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.rows import Rows
from rayrec.embeddings.shards import PART_BYTES
from rayrec.embeddings.stored import StoredCollection
from rayrec.ops.pooling import length_mask
from rayrec.tasks.network import Network

Arrays = dict[str, np.ndarray]
Tensors = dict[str, torch.Tensor]


class Graph(nn.Module, ABC):
    """A model from padded arrays to its outputs, with its tables inside.

    `forward` takes one dict of tensors, which holds the inputs and the tables, and returns the outputs in order.
    """

    axes: dict[str, list[str | int]]
    """Each input's shape. A name stands for any size."""
    outputs: list[str]

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.dense_part = network.model
        self._collections: dict[str, StoredCollection] = network.tables.collections

    @abstractmethod
    def inputs(self, rows: Rows) -> Arrays:
        """The graph's inputs for encoded rows."""

    @abstractmethod
    def example_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Encoded rows to trace and check with. They should reach all over the tables, and include odd values."""

    def agrees(self, outputs: Arrays, predicted: pa.Table) -> bool:
        """Whether the graph's `outputs` are what the task's `predict` gives for the same rows."""
        return all(are_close(outputs[name], predicted[name].to_numpy()) for name in self.outputs)

    def spec(self) -> dict[str, object]:
        """What a service needs to turn a row into inputs, for the JSON file beside the graph."""
        return {}

    def look_up(self, given: Tensors, tables: str | tuple[str, ...], ids: torch.Tensor) -> torch.Tensor:
        """For `forward`: the vectors of `ids`. As in `Ids`, `tables` names their table, or that of each column."""
        names = [tables] if isinstance(tables, str) else tables
        for name, stored in self._collections.items():
            collection = stored.collection
            offsets = {
                table.name: int(offset) for table, offset in zip(collection.tables, collection.offsets, strict=True)
            }
            if names[0] in offsets:
                keys = ids + torch.tensor([offsets[table] for table in names])
                vectors_input, keys_input = self._table_inputs(name)
                if collection.is_dynamic:
                    return _search(keys, given[keys_input], given[vectors_input], len(self.dynamic_keys[name]))
                return nn.functional.embedding(keys, given[vectors_input])
        raise KeyError(f"the task declares no table {names[0]}")

    @cached_property
    def dynamic_keys(self) -> Arrays:
        """For each dynamic collection, its keys in ascending order."""
        # Key 0 keeps a table from being empty. If it has no row, it gets the zeros that it would get anyway.
        return {
            name: np.sort(np.concatenate([*(part.keys for part in stored.parts), np.zeros(1, np.int64)]))
            for name, stored in self._collections.items()
            if stored.collection.is_dynamic
        }

    def tables(self, scratch: Path) -> Arrays:
        """The tables, as files in `scratch`. They may be too large for the exporter, and join the graph after it."""
        arrays = {}
        for name, stored in self._collections.items():
            vectors_input, keys_input = self._table_inputs(name)
            keys = self.dynamic_keys.get(name)
            arrays[vectors_input] = _copy_vectors(stored, keys, scratch / f".table-{name}")
            if keys is not None:
                arrays[keys_input] = keys[:, None]
        return arrays

    def _table_inputs(self, collection: str) -> tuple[str, str]:
        """The graph's names for a collection's vectors and, if it is dynamic, for its keys."""
        if len(self._collections) == 1:
            return "table", "table_keys"
        return f"table/{collection}", f"table_keys/{collection}"


def are_close(values: np.ndarray, reference: np.ndarray) -> bool:
    """Whether an exported graph's values count as equal to the original's."""
    return np.allclose(values, reference, rtol=1e-3, atol=1e-5)


def padded(values: np.ndarray, lengths: np.ndarray, filler: int) -> np.ndarray:
    """Lists that lie one after another, as [lists, longest]. The result is at least one wide."""
    mask = length_mask(lengths)
    result = np.full(mask.shape, filler, np.float32 if values.dtype.kind == "f" else np.int64)
    result[mask] = values
    return result


def _search(keys: torch.Tensor, sorted_keys: torch.Tensor, vectors: torch.Tensor, num_keys: int) -> torch.Tensor:
    """The vectors of `keys` by binary search, as ONNX has no map that can hold a table. Unknown keys get zeros."""
    gather = nn.functional.embedding
    rows = torch.zeros_like(keys)
    remaining = num_keys
    while remaining > 1:
        middle = rows + remaining // 2
        rows = torch.where(gather(middle, sorted_keys)[..., 0] <= keys, middle, rows)
        remaining -= remaining // 2
    return gather(rows, vectors) * (gather(rows, sorted_keys) == keys[..., None])


def _copy_vectors(stored: StoredCollection, keys: np.ndarray | None, file: Path) -> np.ndarray:
    """The vectors of `keys`, or of all rows, in a mapped file. They are copied a part at a time."""
    count = int(stored.collection.table_rows.sum()) if keys is None else len(keys)
    dim = stored.collection.dim
    vectors = np.memmap(file, np.float32, "w+", shape=(count, dim))
    step = PART_BYTES // (4 * dim)
    for start in range(0, count, step):
        rows = np.arange(start, min(start + step, count))
        vectors[start : start + step] = stored.read(rows if keys is None else keys[rows])
    return np.asarray(vectors)
