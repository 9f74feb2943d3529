"""For export graphs that give the top `items` of a catalogue with their `scores`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.catalogue.search import Catalogue
from rayrec.tasks.export import Arrays, are_close


def item_table(catalogue: Catalogue, dim: int, scratch: Path) -> np.ndarray:
    """The finished vector of every item, in a mapped file in `scratch`."""
    vectors = np.memmap(scratch / ".table", np.float32, "w+", shape=(catalogue.num_items, dim))
    for items, block in catalogue.blocks():
        vectors[items] = block.numpy()
    return np.asarray(vectors)


def top_items_agree(outputs: Arrays, predicted: pa.Table, ids_of: Callable[[np.ndarray], pa.Array]) -> bool:
    """Whether the recommendations agree. Items with nearly equal scores may change places, even across the cut."""
    for row, numbers, scores in zip(predicted.to_pylist(), outputs["items"], outputs["scores"], strict=True):
        numbers, scores = numbers[numbers != NO_ITEM], scores[numbers != NO_ITEM]
        if len(numbers) != len(row["items"]):
            return False
        score_of = dict(zip(row["items"], row["scores"], strict=True))
        items = ids_of(numbers).to_pylist()
        by_item = np.array([score_of.get(item, row["scores"][-1]) for item in items])
        if not (are_close(scores, row["scores"]) and are_close(scores, by_item)):
            return False
    return True
