"""The vector intrinsics against NumPy."""

import numba
import numpy as np
import pytest
import torch

from rayrec.kernels.simd import LANES, exp, load, splat, sqrt, store, total, transpose


@numba.njit
def exp_and_root(values, count, result):
    vector = load(values, 1, count)
    store(result, 1, count, exp(vector) + sqrt(splat(0) - vector))
    return total(vector)


@numba.njit
def transpose_block(source, height, width, target):
    transpose(source, 0, source.shape[1], (height, width), target, 0, target.shape[1])


@pytest.mark.parametrize("count", [-3, 0, 1, 15, 16, 40])
def test_only_the_first_lanes_are_read_and_written(count):
    values = -np.geomspace(200, 1e-3, 25, dtype=np.float32)
    result = np.full_like(values, 9)
    used = slice(1, 1 + np.clip(count, 0, LANES))
    expected = result.copy()
    expected[used] = np.exp(values[used]) + np.sqrt(-values[used])
    assert exp_and_root(values, count, result) == pytest.approx(values[used].sum(), rel=1e-5)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize(("height", "width"), [(16, 16), (3, 16), (16, 5), (1, 1), (0, 4), (4, 0)])
def test_transpose_touches_only_its_block(height, width):
    source = np.arange(20 * 18, dtype=np.float32).reshape(20, 18)
    target = np.full((18, 20), -1, np.float32)
    expected = target.copy()
    expected[:width, :height] = source[:height, :width].T
    transpose_block(source, height, width, target)
    np.testing.assert_array_equal(target, expected)


@numba.njit
def copy(source, target):
    for at in range(0, len(source), LANES):
        store(target, at, len(source) - at, load(source, at, len(source) - at))


def test_bfloat16_is_rounded_and_read_as_torch_does():
    upper_halves = np.arange(2**16, dtype=np.uint32)[:, None] << 16  # with infinities and every kind of NaN
    lower_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)  # around a tie
    values = (upper_halves | lower_halves).view(np.float32).ravel()[:-3]
    halves, read = np.empty(len(values), np.int16), np.empty_like(values)
    copy(values, halves)
    copy(halves, read)
    np.testing.assert_array_equal(read, torch.from_numpy(values).bfloat16().float())
