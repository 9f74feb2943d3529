"""The values that a table's rows start with, which do not depend on the rank that holds them."""

import numpy as np

from rayrec.kernels.jit import mix64, serial


def initial_values(seed: int, table: int, ids: np.ndarray, width: int, bound: float) -> np.ndarray:
    """Uniform in (-bound, bound), and a function of the seed, the table and the row's id alone."""
    values = np.empty((len(ids), width), np.float32)
    _fill_uniform(np.uint64(seed), np.uint64(table), ids, np.float32(bound), values)
    return values


@serial
def _fill_uniform(seed: int, table: int, ids: np.ndarray, bound: float, values: np.ndarray) -> None:
    salt, width = mix64(mix64(seed + np.uint64(1)) + table), values.shape[1]
    counters = np.empty(256 * width, np.uint64)
    for first in range(0, len(ids), 256):
        block = values[first : first + 256].reshape(-1)
        for row in range(len(block) // width):
            start = mix64(np.uint64(ids[first + row]) + salt)
            for column in range(width):
                counters[row * width + column] = start + np.uint64(column)
        for at in range(len(block)):  # one long loop, which vectorises
            block[at] = np.float32(np.int64(mix64(counters[at])) >> 40) * np.float32(2.0**-23) * bound
