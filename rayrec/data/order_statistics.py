"""Whether chunks from different places of an input differ more than chunks of shuffled rows would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rayrec.data.ragged import Ragged
from rayrec.data.rows import LABEL, Rows, count_rows, take_rows

_KEPT_ROWS = 256
_SIGMAS = 5  # how far beyond chance a difference must lie
_VARIANCE_SHARE = 0.1  # of a feature, that lies between chunks
_COLLISION_RATIO = 1.5
_LEAST_COLLISION_GAP = 0.002  # below it, an id's rows are too few for their order to count
_LEAST_COLLISIONS = 100


@dataclass(frozen=True)
class ChunkSample:
    """A chunk's label rates, and the features of some of its rows. A list counts as its length and its middle value."""

    num_rows: int
    label_rates: np.ndarray
    numbers: np.ndarray  # [rows, columns]
    ids: np.ndarray  # [rows, columns]

    @classmethod
    def of(cls, rows: Rows) -> Self:
        num_rows = count_rows(rows)
        # The labels of a regression are float64. They have no rate, and are judged as any other number is.
        labels = [name for name in rows if name.partition("/")[0] == LABEL and rows[name].dtype != np.float64]
        kept = np.random.default_rng(0).permutation(num_rows)[:_KEPT_ROWS]
        numbers = [np.empty((len(kept), 0))]
        ids = [np.empty((len(kept), 0), np.int64)]
        for array in take_rows({name: rows[name] for name in rows if name not in labels}, kept).values():
            if isinstance(array, Ragged):
                numbers.append(array.lengths[:, None])
            values = _middle_values(array) if isinstance(array, Ragged) else array
            columns = values.reshape(len(kept), math.prod(values.shape[1:]))
            if values.dtype.kind == "f":
                numbers.append(columns)
            else:
                ids.append(columns)
        rates = np.array([rows[name].mean(dtype=np.float64) for name in labels])
        return cls(num_rows, rates, np.nan_to_num(np.hstack(numbers), posinf=0, neginf=0), np.hstack(ids))


def _middle_values(lists: Ragged) -> np.ndarray:
    """The middle value of each list, or zero for an empty one."""
    middles = np.zeros((len(lists), *lists.values.shape[1:]), lists.values.dtype)
    has_values = lists.lengths > 0
    middles[has_values] = lists.values[(lists.offsets[:-1] + lists.lengths // 2)[has_values]]
    return middles


def label_spread(samples: Sequence[ChunkSample]) -> float:
    """The standard deviation of a label's rate between chunks, beyond chance, over the rate of its rarer class.

    With several labels, the largest.
    """
    counts = np.array([sample.num_rows for sample in samples])
    spread = 0.0
    for rates in np.array([sample.label_rates for sample in samples]).T:
        mean = np.average(rates, weights=counts)
        if not 0 < mean < 1:
            return math.inf  # the other class lies together somewhere that the sample missed
        variance = mean * (1 - mean)
        share = _share_between_chunks(counts @ (rates - mean) ** 2 / variance, counts)
        spread = max(spread, math.sqrt(share * variance) / min(mean, 1 - mean))
    return spread


def features_are_clustered(samples: Sequence[ChunkSample]) -> bool:
    """Whether some feature is much more alike within a chunk than between chunks, as it is after sorting by it."""
    counts = np.array([len(sample.ids) for sample in samples])
    chunk_of = np.repeat(np.arange(len(samples)), counts)
    numbers = np.vstack([sample.numbers for sample in samples])
    ids = np.vstack([sample.ids for sample in samples])
    if any(_number_is_clustered(column, chunk_of, counts) for column in numbers.T):
        return True
    return any(_id_is_clustered(column, chunk_of, counts) for column in ids.T)


def _number_is_clustered(values: np.ndarray, chunk_of: np.ndarray, counts: np.ndarray) -> bool:
    """Whether values differ between chunks, by the Kruskal-Wallis test. A heavy tail cannot hide an order of ranks."""
    _, distinct_of, ties = np.unique(values, return_inverse=True, return_counts=True)
    if len(ties) < 2:
        return False
    ranks = (np.cumsum(ties) - ties / 2)[distinct_of]
    means = np.bincount(chunk_of, ranks) / counts
    return _share_between_chunks(counts @ (means - ranks.mean()) ** 2 / ranks.var(), counts) > _VARIANCE_SHARE


def _share_between_chunks(chi_squared: float, counts: np.ndarray) -> float:
    """The share of a variance that lies between chunks; zero if chance explains `chi_squared`."""
    freedom = len(counts) - 1
    if chi_squared <= freedom + _SIGMAS * math.sqrt(2 * freedom):
        return 0.0
    return float((chi_squared - freedom) / counts.sum())


def _id_is_clustered(ids: np.ndarray, chunk_of: np.ndarray, counts: np.ndarray) -> bool:
    """Whether two rows have the same id much more often when they are of one chunk than when they are not."""
    _, distinct_of, totals = np.unique(ids, return_inverse=True, return_counts=True)
    equal_within = _pairs(np.unique(distinct_of * len(counts) + chunk_of, return_counts=True)[1])
    if equal_within < _LEAST_COLLISIONS:
        return False
    within = equal_within / _pairs(counts)
    between = (_pairs(totals) - equal_within) / (_pairs(counts.sum()) - _pairs(counts))
    return within - between > _VARIANCE_SHARE or within > _COLLISION_RATIO * between + _LEAST_COLLISION_GAP


def _pairs(counts: np.ndarray) -> int:
    """The number of pairs that can be formed within groups of these sizes."""
    return int(np.sum(counts * (counts - 1) // 2))
