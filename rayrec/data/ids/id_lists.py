"""A column whose cells each hold several ids: a bag, a history or a session."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.ids.config import AUTO, Spelling
from rayrec.data.ids.padding import padding_id, refuse_padding
from rayrec.data.ids.printed_lists import abridged_rows, is_printed, split_text
from rayrec.data.ids.spelling import Column, id_text
from rayrec.data.rows import Problem
from rayrec.errors import UserError


@dataclass(frozen=True)
class IdLists:
    """The values of all cells, one after another."""

    lengths: np.ndarray
    """For each row, the number of its values, real or not."""
    stored: pa.Array
    """The values in the type or spelling that the file has."""
    text: pa.Array
    """The values as `id_text` gives them."""
    is_real: np.ndarray
    """For each value, whether it is an id: neither missing nor padding."""

    def row_numbers(self) -> np.ndarray:
        """For each value, its row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)


def read_id_lists(
    column: Column,
    name: str,
    separator: str | None,
    spelling: Spelling,
    padding: str | None,
    problems: list[Problem] | None = None,
) -> IdLists:
    """Cells that cannot be read are added to `problems`. Without that list, the first of them is an error."""
    column = cells.plain(column)
    lengths, stored = split_cells(column, name, separator, spelling)
    of_values: list[Problem] = []
    text = id_text(stored, name, spelling, of_values)
    is_real = np.diff(cells.text_buffers(text)[0]) > 0
    if padding == AUTO:
        refuse_padding(lengths, text, name)
    elif filler := padding_id(padding):
        is_real &= pc.not_equal(text, filler.encode()).to_numpy(zero_copy_only=False)
    read = IdLists(lengths, stored, text, is_real)
    found = for_rows(of_values, read)
    if spelling == "canonical" and cells.is_text(column):
        found += abridged_rows(cells.id_text(column, name), lengths, name)
    if problems is not None:
        problems += found
    elif found:
        raise UserError(f"Column {name}: {found[0].reason}.")
    return read


def split_cells(column: Column, name: str, separator: str | None, spelling: Spelling) -> tuple[np.ndarray, pa.Array]:
    """How many values each cell has, and all of them as they are stored."""
    column = cells.plain(column)
    if spelling == "canonical" and cells.is_text(column):
        return split_text(cells.id_text(column, name), separator)
    return lists.split(column, separator)


def check_separator_is_known(column: Column, name: str, read: IdLists) -> None:
    """An id may hold a space or a comma, so where a field names no separator, only brackets make text a list."""
    if cells.is_text(column := cells.plain(column)):
        for cell in cells.id_text(column, name).take(np.flatnonzero(read.lengths > 1)).to_pylist():
            if not is_printed(cell):
                example = cell.decode(errors="replace")[:60]
                raise UserError(f"Column {name} is text, as in {example!r}. Set the separator of its field.")


def for_rows(of_values: list[Problem], read: IdLists) -> list[Problem]:
    """Problems that name a value's place, as problems that name its row."""
    if not of_values:
        return []
    rows = read.row_numbers()
    return [problem._replace(row=int(rows[problem.row])) for problem in of_values]
