"""A sampled column of unknown meaning, as text: the one form that every format's cells can take."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.tasks.click.drafting.estimates import Diversity

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NO_NUMBER = pa.array(sorted(cells.MISSING), pa.binary())


@dataclass(frozen=True)
class Column:
    name: str
    values: pa.Array
    """Binary. One for each row, empty where missing; or with `lengths`, those of all rows."""
    pieces: np.ndarray
    """For each row, which piece of the sample it is from."""
    lengths: np.ndarray | None = None
    stored: pa.DataType = pa.binary()  # noqa: RUF009

    @classmethod
    def of(cls, name: str, parts: list[pa.ChunkedArray]) -> "Column | None":
        """None for a type that no feature can be made of."""
        pieces = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        cut = [_cut(cells.plain(part)) for part in parts]
        stored = next((values.type for _, values in cut if len(values)), pa.binary())
        try:
            values = pa.concat_arrays([_as_text(values) for _, values in cut])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None
        return cls(name, values, pieces, stored=stored)._with_lengths(np.concatenate([each for each, _ in cut]), values)

    def split(self, separator: str | None) -> "Column":
        lengths, values = lists.split(self.values, separator)
        return replace(self, lengths=lengths, values=values)

    def _with_lengths(self, lengths: np.ndarray, values: pa.Array) -> "Column":
        if lengths.max(initial=0) > 1:
            return replace(self, lengths=lengths)
        return replace(self, values=values.take(pa.array(lengths.cumsum() - 1, mask=lengths == 0)).fill_null(b""))

    @cached_property
    def words(self) -> list[str]:
        """Of the name: `userId` and `user_id` alike."""
        return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).lower())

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
        return np.repeat(np.arange(len(self.pieces)), 1 if self.lengths is None else self.lengths)

    @cached_property
    def filled(self) -> np.ndarray:
        """Which values are neither empty nor a word such as NA."""
        return ~pc.is_in(self.distinct, _NO_NUMBER).to_numpy(zero_copy_only=False)[self.codes]

    @cached_property
    def num_distinct(self) -> int:
        return int(np.count_nonzero(np.bincount(self.codes[self.filled])))

    def matches(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self.distinct, pattern).to_numpy(zero_copy_only=False)[self.codes]

    def share(self, pattern: str) -> float:
        """Of the filled values."""
        return float(self.matches(pattern)[self.filled].mean()) if self.filled.any() else 0.0

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN where a value is missing or no number."""
        text = pc.if_else(pc.match_substring_regex(self.distinct, _NUMBER), self.distinct, None)
        numbers = text.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(numbers), numbers, np.nan)[self.codes]

    @cached_property
    def numeric_share(self) -> float:
        return float(np.isfinite(self.numbers[self.filled]).mean()) if self.filled.any() else 0.0

    @cached_property
    def known_numbers(self) -> np.ndarray:
        return self.numbers[np.isfinite(self.numbers)]

    @property
    def diversity(self) -> Diversity:
        return Diversity.of(self.codes, self.pieces[self.rows])

    def text(self, at: int) -> str:
        return self.values[int(at)].as_py().decode(errors="replace")


def _cut(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    return lists.split(column, None) if lists.is_list(column) else (np.ones(len(column), np.int64), column)


def _as_text(values: pa.Array) -> pa.Array:
    values = cells.plain(values)
    text = (values if cells.is_text(values) else values.cast(pa.string())).cast(pa.binary())
    return pc.ascii_trim(text.view(pa.string()), " ").view(pa.binary()).fill_null(b"")
