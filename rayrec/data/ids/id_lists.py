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
    """The values of all the cells of a column of lists, one after another."""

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
    """Split the cells of a column into ids, and mark those that are missing or padding.

    Cells that cannot be read are added to `problems`. Without that list, the first of them is an error.
    """
    column = cells.plain(column)
    lengths, stored = split_cells(column, name, separator, spelling)
    value_problems: list[Problem] = []
    text = id_text(stored, name, spelling, value_problems)
    is_real = np.diff(cells.text_buffers(text)[0]) > 0
    if padding == AUTO:
        refuse_padding(lengths, text, name)
    elif filler := padding_id(padding):
        is_real &= pc.not_equal(text, filler.encode()).to_numpy(zero_copy_only=False)
    id_lists = IdLists(lengths, stored, text, is_real)
    row_problems = for_rows(value_problems, id_lists)
    if spelling == "canonical" and cells.is_text(column):
        row_problems += abridged_rows(cells.id_text(column, name), lengths, name)
    if problems is not None:
        problems += row_problems
    elif row_problems:
        raise UserError(f"Column {name}: {row_problems[0].reason}.")
    return id_lists


def split_cells(column: Column, name: str, separator: str | None, spelling: Spelling) -> tuple[np.ndarray, pa.Array]:
    """How many values each cell has, and all of them as they are stored."""
    column = cells.plain(column)
    if spelling == "canonical" and cells.is_text(column):
        return split_text(cells.id_text(column, name), separator)
    return lists.split(column, separator)


def check_separator_is_known(column: Column, name: str, id_lists: IdLists) -> None:
    """Refuse text that lists several ids without brackets, for a field that names no separator.

    An id may itself hold a space or a comma, so only the user can say what separates them.
    """
    if example := list_without_brackets(column, name, id_lists.lengths):
        raise UserError(f"Column {name} is text, as in {example!r}. Set the separator of its field.")


def list_without_brackets(column: Column, name: str, lengths: np.ndarray) -> str | None:
    """The start of the first cell that is text without brackets, and yet was split into several values."""
    if cells.is_text(column := cells.plain(column)):
        for cell in cells.id_text(column, name).take(np.flatnonzero(lengths > 1)).to_pylist():
            if not is_printed(cell):
                return cell.decode(errors="replace")[:60]
    return None


def for_rows(value_problems: list[Problem], id_lists: IdLists) -> list[Problem]:
    """Turn problems that name a value by its index into problems that name its row."""
    if not value_problems:
        return []
    rows = id_lists.row_numbers()
    return [problem._replace(row=int(rows[problem.row])) for problem in value_problems]
