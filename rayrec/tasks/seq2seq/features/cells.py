"""One Arrow column as sentences, or as lists of token ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem


def sentences(column: pa.ChunkedArray, name: str) -> tuple[list[str], list[Problem]]:
    """With single spaces between the words. The items of a list are words."""
    whole = cells.plain(column)
    if lists.is_list(whole):
        lengths, items = lists.split(whole, None)
        offsets = Ragged.of_lengths(lengths, lengths).offsets.astype(np.int32)
        whole = pc.binary_join(pa.ListArray.from_arrays(offsets, cells.id_text(items, name)), b" ")
    found, problems = [], []
    for row, cell in enumerate(cells.id_text(whole, name).to_pylist()):
        try:
            found.append(" ".join(cell.decode().split()))
        except UnicodeDecodeError:
            found.append("")
            problems.append(Problem(row, name, "it is not UTF-8"))
    return found, problems


def whole_numbers(column: pa.ChunkedArray, name: str, limit: int, hint: str) -> tuple[Ragged, list[Problem]]:
    """Lists of whole numbers below `limit`."""
    lengths, flat = lists.split(column, None)
    values = cells.numbers(pa.chunked_array([flat]), name)[0]
    wrong = ~((values >= 0) & (values < limit) & (values == np.floor(values)))
    found = Ragged.of_lengths(lengths, np.where(wrong, 0, values).astype(np.int32))
    problems = cells.problems(flat, wrong, name, f"is not a whole number from 0 to {limit - 1}{hint}")
    rows = found.row_numbers()
    return found, [problem._replace(row=int(rows[problem.row])) for problem in problems]
