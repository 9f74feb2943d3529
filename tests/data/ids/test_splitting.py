"""The compiled cut at a separator, against Python's."""

import numpy as np
import pyarrow as pa
import pytest

from rayrec.data.ids.splitting import split_at


@pytest.mark.parametrize("separator", ["^", "\0", "é", "^^"])
@pytest.mark.parametrize("share", [0.01, 0.2, 0.9])
def test_cells_of_every_length_are_cut_as_python_cuts_them(separator, share):
    random = np.random.default_rng(0)
    odds = [share, *[(1 - share) / 3] * 3]
    parts = [separator, "a", "7", "ü"]
    cells = ["".join(parts[at] for at in random.choice(4, size, p=odds)).encode() for size in range(200)]
    cells[5::7] = [None] * len(cells[5::7])
    for start in (0, 3, len(cells)):
        lists = split_at(pa.array(cells, pa.binary())[start:], separator)
        lists.validate(full=True)
        expected = [[] if cell is None else cell.split(separator.encode()) for cell in cells[start:]]
        assert [values or [] for values in lists.to_pylist()] == expected
