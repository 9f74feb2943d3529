"""A sampled column of unknown meaning, as text: the one form that every format's cells can take."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.inspection.wording import words_of
from rayrec.tasks.click.drafting.estimates import Diversity

MOSTLY = 0.95
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NO_NUMBER = pa.array(sorted(cells.MISSING), pa.binary())


@dataclass(frozen=True)
class Column:
    """The sampled cells of one column, with the statistics by which its role is guessed."""

    name: str
    values: pa.Array
    """The text of each row as bytes, empty where it is missing. With `lengths`, the items of all rows' lists."""
    chunks: np.ndarray
    """For each row, the chunk of the sample that it is from."""
    lengths: np.ndarray | None = None
    """The length of each row's list. None if no row has more than one value."""
    stored: pa.DataType = pa.binary()  # noqa: RUF009
    """The type that the values have in the files."""

    @classmethod
    def of(cls, name: str, parts: list[pa.ChunkedArray]) -> "Column | None":
        """A column from its part of each chunk, or None if no feature can be made of its type."""
        chunks = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        flattened = [_flatten(cells.plain(part)) for part in parts]
        stored = next((values.type for _, values in flattened if len(values)), pa.binary())
        try:
            values = pa.concat_arrays([_as_text(values) for _, values in flattened])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None
        lengths = np.concatenate([lengths for lengths, _ in flattened])
        if lengths.max(initial=0) > 1:
            return cls(name, values, chunks, lengths, stored)
        one_for_each_row = values.take(pa.array(lengths.cumsum() - 1, mask=lengths == 0)).fill_null(b"")
        return cls(name, one_for_each_row, chunks, None, stored)

    def split(self, separator: str | None) -> "Column":
        """The column with the text of each cell read as a list."""
        lengths, values = lists.split(self.values, separator)
        return replace(self, lengths=lengths, values=values)

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.name)

    @cached_property
    def _coded(self) -> pa.DictionaryArray:
        return self.values.dictionary_encode()

    @property
    def distinct(self) -> pa.Array:
        return self._coded.dictionary

    @cached_property
    def codes(self) -> np.ndarray:
        """Each value's place in `distinct`."""
        return self._coded.indices.to_numpy().astype(np.int64)

    @cached_property
    def rows(self) -> np.ndarray:
        """Each value's row."""
        return np.repeat(np.arange(len(self.chunks)), 1 if self.lengths is None else self.lengths)

    @cached_property
    def filled(self) -> np.ndarray:
        """Which values are neither empty nor a word such as NA."""
        return ~pc.is_in(self.distinct, _NO_NUMBER).to_numpy(zero_copy_only=False)[self.codes]

    @cached_property
    def num_distinct(self) -> int:
        return int(np.count_nonzero(np.bincount(self.codes[self.filled])))

    def matches(self, pattern: str) -> np.ndarray:
        """For each value, whether it contains the regular expression."""
        return pc.match_substring_regex(self.distinct, pattern).to_numpy(zero_copy_only=False)[self.codes]

    def fraction_matching(self, pattern: str) -> float:
        """The fraction of the filled values that contain the regular expression."""
        return float(self.matches(pattern)[self.filled].mean()) if self.filled.any() else 0.0

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each value as a number, or NaN where it is missing or not a number."""
        text = pc.if_else(pc.match_substring_regex(self.distinct, _NUMBER), self.distinct, None)
        numbers = text.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(numbers), numbers, np.nan)[self.codes]

    @cached_property
    def numeric_fraction(self) -> float:
        """The fraction of the filled values that are numbers."""
        return float(np.isfinite(self.numbers[self.filled]).mean()) if self.filled.any() else 0.0

    @cached_property
    def known_numbers(self) -> np.ndarray:
        return self.numbers[np.isfinite(self.numbers)]

    @property
    def is_partition(self) -> bool:
        """Whether each chunk has one value, as when folders or a table's partitions give it."""
        return self.lengths is None and not np.diff(self.codes)[np.diff(self.chunks) == 0].any()

    @property
    def diversity(self) -> Diversity:
        return Diversity.of(self.codes, self.chunks[self.rows])

    def text(self, at: int) -> str:
        return self.values[int(at)].as_py().decode(errors="replace")


def _flatten(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The number of values in each cell, and all the values."""
    return lists.split(column, None) if lists.is_list(column) else (np.ones(len(column), np.int64), column)


def _as_text(values: pa.Array) -> pa.Array:
    values = cells.plain(values)
    text = (values if cells.is_text(values) else values.cast(pa.string())).cast(pa.binary())
    return pc.ascii_trim(text.view(pa.string()), " ").view(pa.binary()).fill_null(b"")
