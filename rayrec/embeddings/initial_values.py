"""The values that a table's rows start with, which do not depend on the rank that holds them."""

from typing import NamedTuple

import numpy as np

from rayrec.kernels.jit import mix64, serial

_BLOCK_ROWS = 256


class GivenRows(NamedTuple):
    """First vectors that a task has worked out for some ids of a table, to be used in place of random ones."""

    ids: np.ndarray
    """Ascending, and at least one."""
    vectors: np.ndarray

    def overwrite(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Put the given vectors among the `values` of these `ids`."""
        places = self.ids.searchsorted(ids).clip(max=len(self.ids) - 1)
        is_given = self.ids[places] == ids
        values[is_given] = self.vectors[places[is_given]]


def initial_values(seed: int, table: int, ids: np.ndarray, width: int, bound: float) -> np.ndarray:
    """The first vector of each id, uniform in (-bound, bound). It depends only on the seed, the table and the id."""
    values = np.empty((len(ids), width), np.float32)
    _fill_uniform(np.uint64(seed), np.uint64(table), ids, np.float32(bound), values)
    return values


@serial
def _fill_uniform(seed: int, table: int, ids: np.ndarray, bound: float, values: np.ndarray) -> None:
    """Hash a counter for each value, and take the hash's top 24 bits as a signed fraction."""
    salt = mix64(mix64(seed + np.uint64(1)) + table)
    width = values.shape[1]
    counters = np.empty(_BLOCK_ROWS * width, np.uint64)
    for first in range(0, len(ids), _BLOCK_ROWS):
        block = values[first : first + _BLOCK_ROWS].reshape(-1)
        for row in range(len(block) // width):
            start = mix64(np.uint64(ids[first + row]) + salt)
            for column in range(width):
                counters[row * width + column] = start + np.uint64(column)
        for at in range(len(block)):  # one long loop, which vectorises
            block[at] = np.float32(np.int64(mix64(counters[at])) >> 40) * np.float32(2.0**-23) * bound
