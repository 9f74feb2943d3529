"""Copying ranges of values, by index for short rows and by a kernel for long ones."""

import numpy as np
import pytest

from rayrec.data.ragged import Ragged


@pytest.mark.parametrize("longest", [4, 90])
@pytest.mark.parametrize(("dtype", "shape"), [(np.int32, ()), (np.float64, (3,)), (bool, ()), (object, ())])
@pytest.mark.parametrize("stride", [1, 2])
def test_ranges_are_the_slices_of_the_values(longest, dtype, shape, stride):
    random = np.random.default_rng(0)
    values = random.integers(3, size=(600, *shape)).astype(dtype)[::stride]
    starts = random.integers(200, size=50).astype(np.int32)
    stops = starts + random.integers(longest, size=50)
    rows = Ragged.of_ranges(values, starts, stops)
    assert (rows.values.dtype, rows.lengths.tolist()) == (values.dtype, (stops - starts).tolist())
    assert np.array_equal(rows.values, np.concatenate([values[a:b] for a, b in zip(starts, stops, strict=True)]))
    assert values.flags.writeable


@pytest.mark.parametrize("length", [2, 40])
def test_a_range_past_the_end_is_an_error(length):
    with pytest.raises(IndexError):
        Ragged.of_ranges(np.arange(50), np.array([49]), np.array([49 + length]))
