"""One Arrow column as sentences, or as lists of token ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem


def sentences(column: pa.ChunkedArray, name: str) -> tuple[list[str], list[Problem]]:
    """Each cell as a sentence, with single spaces between its words. The items of a list are taken as words."""
    values = cells.plain(column)
    if lists.is_list(values):
        lengths, items = lists.split(values, None)
        offsets = Ragged.of_lengths(lengths, lengths).offsets.astype(np.int32)
        values = pc.binary_join(pa.ListArray.from_arrays(offsets, cells.id_text(items, name)), b" ")
    texts = []
    problems = []
    for row, cell in enumerate(cells.id_text(values, name).to_pylist()):
        try:
            texts.append(" ".join(cell.decode().split()))
        except UnicodeDecodeError:
            texts.append("")
            problems.append(Problem(row, name, "it is not UTF-8"))
    return texts, problems


def whole_numbers(column: pa.ChunkedArray, name: str, limit: int, hint: str) -> tuple[Ragged, list[Problem]]:
    """Each cell as a list of whole numbers below `limit`. `hint` ends the complaint about any other value."""
    lengths, flat = lists.split(column, None)
    values = cells.numbers(pa.chunked_array([flat]), name)[0]
    wrong = ~((values >= 0) & (values < limit) & (values == np.floor(values)))
    numbers = Ragged.of_lengths(lengths, np.where(wrong, 0, values).astype(np.int32))
    problems = cells.problems(flat, wrong, name, f"is not a whole number from 0 to {limit - 1}{hint}")
    rows = numbers.row_numbers()
    return numbers, [problem._replace(row=int(rows[problem.row])) for problem in problems]
