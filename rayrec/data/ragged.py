"""Arrays whose rows have different lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths: row i is values[offsets[i] : offsets[i + 1]]. Offsets start at zero."""

    offsets: np.ndarray
    values: np.ndarray

    @classmethod
    def of_lengths(cls, lengths: np.ndarray, values: np.ndarray) -> "Ragged":
        """`values` cut into consecutive rows of these lengths."""
        return cls(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values)

    @classmethod
    def of_ranges(cls, values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Ragged":
        """A copy in which row i is values[starts[i] : stops[i]]. The ranges may overlap."""
        lengths = stops - starts
        index = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return cls.of_lengths(lengths, values.take(index, axis=0))

    @classmethod
    def concat(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls.of_lengths(lengths, np.concatenate([part.values for part in parts]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + self.values.nbytes

    def row_numbers(self) -> np.ndarray:
        """For each value, its row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def positions(self) -> np.ndarray:
        """For each value, its place in its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def take(self, index: np.ndarray, axis: int = 0) -> "Ragged":
        """The rows at `index`. `axis` is there only so that it can be called as `ndarray.take` is."""
        return Ragged.of_ranges(self.values, self.offsets[index], self.offsets[index + 1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        start, stop, _ = rows.indices(len(self))
        offsets = self.offsets[start : max(start, stop) + 1]
        return Ragged(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])
