"""A faiss index of item vectors: cells found by k-means, in which each item is a code of two bits a dimension.

A graph index takes far longer to build and keeps the whole vectors. It also has no good answer to vectors without
structure, such as those of rarely seen items, or to a list of allowed items. Here both come down to scanning all cells.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.errors import import_extra
from rayrec.tasks.catalogue.approximate import MEASURED_DEPTH
from rayrec.tasks.catalogue.offered import ItemSet

_SAMPLE_PER_CELL = 64
_ITERATIONS = 10
_SHRINKAGE = 0.2  # of the directions that queries take, which come from a small sample
_EXACT_UP_TO = 8  # shortlists' worth of items
_CODE_BITS = 4  # for two dimensions, the size whose distances a CPU looks up within its registers


class Effort(NamedTuple):
    """How much work a search does."""

    cells: int
    """How many of the index's cells are scanned."""
    shortlist: int
    """How many of the best items by their codes are ranked by their own vectors."""


def has_library() -> bool:
    return find_spec("faiss") is not None


def library() -> Any:
    return import_extra("faiss", "index")


def num_cells(num_items: int) -> int:
    return math.ceil(math.sqrt(num_items))


def sample_size(num_items: int) -> int:
    """How many items `QuantizedIndex.fit` should be given."""
    return min(num_items, _SAMPLE_PER_CELL * num_cells(num_items))


@dataclass(frozen=True)
class QuantizedIndex:
    """An index with the effort that it searches with. Any number of threads may use it."""

    faiss_index: Any
    effort: Effort

    @classmethod
    def fit(
        cls, num_items: int, sample: np.ndarray, queries: np.ndarray, blocks: Iterable[np.ndarray]
    ) -> "QuantizedIndex":
        """Index the vectors of `blocks`, which are all items in order, given a `sample` of them and of `queries`."""
        faiss = library()
        faiss.omp_set_num_threads(torch.get_num_threads())
        for_items, for_queries = _transforms(queries)
        mean = np.nan_to_num(sample).mean(0)

        def transformed(vectors: np.ndarray) -> np.ndarray:
            # Moving all items alike changes no query's order of them.
            return (torch.from_numpy(np.nan_to_num(vectors) - mean) @ torch.from_numpy(for_items)).numpy()

        sample = transformed(sample)
        dim, count = sample.shape[1], num_cells(num_items)
        centres = faiss.IndexFlatIP(dim)
        centres.add(_centres(sample, count))
        cells = faiss.IndexIVFPQFastScan(centres, dim, count, dim // 2, _CODE_BITS, faiss.METRIC_INNER_PRODUCT)
        cells.by_residual = True
        cells.pq.cp.min_points_per_centroid = 1
        cells.train(sample)
        for block in blocks:
            cells.add(transformed(block))

        transform = faiss.LinearTransform(len(for_queries), dim, False)
        faiss.copy_array_to_vector(for_queries.T.ravel(), transform.A)
        transform.is_trained = True
        return cls(faiss.IndexPreTransform(transform, cells), Effort(1, MEASURED_DEPTH))

    @classmethod
    def from_bytes(cls, content: bytes, effort: Effort) -> "QuantizedIndex":
        return cls(library().deserialize_index(np.frombuffer(content, np.uint8)), effort)

    def to_bytes(self) -> bytes:
        return library().serialize_index(self.faiss_index).tobytes()

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedIndex":
        """Share the index with the copy. It never changes."""
        return self

    def shortlist(self, query: np.ndarray, depth: int, allowed: ItemSet | None) -> np.ndarray | None:
        """Items that should hold the best `depth` of the `allowed`, likeliest first. None if it saves no work."""
        faiss, num_items = library(), self.faiss_index.ntotal
        cells, length = (math.ceil(count * max(1, depth / MEASURED_DEPTH)) for count in self.effort)
        if (num_items if allowed is None else len(allowed)) <= _EXACT_UP_TO * length:
            return None
        all_cells = num_cells(num_items)  # asked for more, faiss gives wrong items and no error
        if allowed is None:
            parameters = faiss.SearchParametersIVF(nprobe=min(cells, all_cells))
        else:  # the allowed items may all lie far from the query, as those of one category do
            parameters = faiss.SearchParametersIVF(nprobe=all_cells, sel=faiss.IDSelectorBitmap(allowed.bitmap))
        threads = faiss.omp_get_max_threads()  # a setting of the calling thread, which torch may share
        faiss.omp_set_num_threads(1)  # others would cost more to wake than they save
        try:
            (items,) = self.faiss_index.search(query[None], length, params=parameters)[1]
        finally:
            faiss.omp_set_num_threads(threads)
        return items[items >= 0]


def _transforms(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices for items and for queries, [dim, even dim], that keep every dot product.

    They stretch the items along the directions that queries take, so that the codes spend their precision there, and
    then turn them at random, so that all parts of a code carry equally much.
    """
    dim = queries.shape[1]
    energies, axes = np.linalg.eigh(queries.T.astype(np.float64) @ queries)
    stretch = np.sqrt(energies.clip(min=0) / (energies.mean() or 1) + _SHRINKAGE)
    even_dim = dim + dim % 2
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((even_dim, even_dim)))[0][:dim]
    return ((axes * stretch) @ rotation).astype(np.float32), ((axes / stretch) @ rotation).astype(np.float32)


def _centres(sample: np.ndarray, count: int) -> np.ndarray:
    """The cells' centres. Equal lengths keep the cells even, and this length leaves the least for the codes to say."""
    means = library().Kmeans(sample.shape[1], count, niter=_ITERATIONS, spherical=True, min_points_per_centroid=1)
    means.train(sample)
    return means.centroids * means.index.search(sample, 1)[0].mean()
