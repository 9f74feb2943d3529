"""One Arrow column as sentences, or as lists of token ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.features import cells
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem


def sentences(column: pa.ChunkedArray, name: str) -> tuple[list[str], list[Problem]]:
    """With single spaces between the words. The items of a list are words."""
    whole = column.combine_chunks()
    if "list" in str(whole.type).partition("<")[0]:
        lengths = pc.list_value_length(whole).fill_null(0).to_numpy()
        offsets = Ragged.of_lengths(lengths, lengths).offsets.astype(np.int32)
        whole = pc.binary_join(pa.ListArray.from_arrays(offsets, cells.id_text(whole.flatten(), name)), b" ")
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
    lists = column.combine_chunks()
    if "list" not in str(lists.type).partition("<")[0]:
        lists = pa.array([text.split() for text in sentences(column, name)[0]], pa.list_(pa.string()))
    flat = lists.flatten()
    values = cells.numbers(pa.chunked_array([flat]), name)[0]
    wrong = ~((values >= 0) & (values < limit) & (values == np.floor(values)))
    found = Ragged.of_lengths(pc.list_value_length(lists).fill_null(0).to_numpy(), np.where(wrong, 0, values))
    problems = cells.problems(flat, wrong, name, f"is not a whole number from 0 to {limit - 1}{hint}")
    rows = found.row_numbers()
    return Ragged(found.offsets, found.values.astype(np.int32)), [p._replace(row=int(rows[p.row])) for p in problems]
