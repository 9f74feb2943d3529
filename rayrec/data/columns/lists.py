"""Cells that hold several values, as a list or as text with separators."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells
from rayrec.data.columns.layouts import without_views
from rayrec.data.rows import Problem

_BETWEEN_VALUES = r"\s*[,;|^]\s*|\s+"
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether a column holds lists, of any of Arrow's layouts."""
    return is_list_type(column.type)


def is_list_type(data_type: pa.DataType) -> bool:
    """Whether a type is a list, of any of Arrow's layouts. A map is none."""
    return isinstance(data_type, _LIST_TYPES) and not isinstance(data_type, pa.MapType)


def split(column: pa.Array | pa.ChunkedArray, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """How many values each cell has, and all of them. Without a separator, text is cut at any of the usual ones."""
    lists = cells.plain(column)
    if cells.is_text(lists):
        # Brackets and quotes are what a list leaves behind when pandas writes it to CSV.
        text = pc.ascii_trim(lists.cast(pa.binary()).view(pa.string()), "[] ")
        text = pc.if_else(pc.equal(text, ""), None, text).view(pa.binary())
        lists = pc.split_pattern(text, separator) if separator else pc.split_pattern_regex(text, _BETWEEN_VALUES)
        return lengths_of(lists), pc.ascii_trim(lists.flatten().view(pa.string()), " '\"").view(pa.binary())
    if not is_list(lists):
        return lists.is_valid().to_numpy(zero_copy_only=False).astype(np.int64), lists.drop_null()
    lengths = lengths_of(lists)
    values = lists.flatten()
    while is_list(values):  # sub-sequences are joined
        lengths = np.diff(offsets_of(lengths_of(values))[offsets_of(lengths)])
        values = values.flatten()
    return lengths, without_views(values)


def places(column: pa.ChunkedArray, name: str, wanted: list[int]) -> tuple[list[pa.Array], list[Problem]]:
    """A column for each wanted index of a vector, and the vectors that are too short. An empty one gives nulls."""
    lengths, values = split(column, None)
    starts = np.cumsum(lengths) - lengths
    short = lengths <= max(wanted)
    problems = [
        Problem(row, name, f"the vector has {lengths[row]} values, but place {max(wanted)} (from 0) is wanted")
        for row in np.flatnonzero(short & (lengths > 0)).tolist()
    ]
    return [values.take(pa.array(starts + place, mask=short if short.any() else None)) for place in wanted], problems


def single(column: pa.ChunkedArray, name: str, advice: str = "") -> tuple[pa.Array, list[Problem]]:
    """Lists of one value as that value, which is how many formats store it, and the lists that have several."""
    lengths, values = split(column, None)
    too_long = cells.problems(
        cells.plain(column), lengths > 1, name, f"holds several values, where one is wanted{advice}"
    )
    return values.take(pa.array(np.cumsum(lengths) - lengths, mask=lengths == 0)), too_long


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each list starts among the values of all, and lastly where they end."""
    return np.concatenate([[0], np.cumsum(lengths)])


def lengths_of(lists: pa.Array) -> np.ndarray:
    """The length of each list. That of a null is 0."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
