import numpy as np
import pyarrow as pa
import pytest

from rayrec.data.ids.integers import integer_text, is_printable


@pytest.mark.parametrize("kind", [np.int8, np.uint32, np.int64])
def test_integers_are_printed_as_python_prints_them(kind):
    random = np.random.default_rng(0)
    limits = np.iinfo(kind)
    edges = [sign * 10**power + step for power in range(19) for sign in (1, -1) for step in (-1, 0, 1)]
    drawn = random.integers(limits.min, limits.max, 20_000) >> random.integers(0, limits.bits, 20_000)
    values = [value for value in [*edges, *range(10_001), *drawn.tolist()] if limits.min <= value <= limits.max]
    values += [limits.min, limits.max]
    text = integer_text(pa.array(np.array([5, *values], kind))[1:])
    text.validate(full=True)
    assert text.to_pylist() == [b"%d" % value for value in values]


def test_other_columns_are_left_to_arrow():
    assert not any(map(is_printable, [pa.array([1, None]), pa.array([1], pa.uint64()), pa.array([1.0])]))
    assert len(integer_text(pa.array([], pa.int64()))) == 0
