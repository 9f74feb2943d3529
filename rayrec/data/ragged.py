"""Arrays whose rows have different lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayrec.kernels.jit import serial

_LONG_ROW = 16  # values; from here on it is quicker to copy whole rows than to index each value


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
        if len(lengths) and lengths.mean() >= _LONG_ROW and values.flags.c_contiguous and not values.dtype.hasobject:
            return cls.of_lengths(lengths, _joined_ranges(values, starts, stops))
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


def _joined_ranges(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The ranges of contiguous `values`, one after another. They are copied as bytes, so one kernel serves any type."""
    if starts.min() < 0 or stops.max() > len(values) or (stops < starts).any():
        raise IndexError(f"A range does not lie within the {len(values):,} values.")
    joined = np.empty((int((stops - starts).sum()), *values.shape[1:]), values.dtype)
    source = values.reshape(-1).view(np.uint8)
    source.flags.writeable = False
    size = values[:1].nbytes
    _copy_ranges(source, starts.astype(np.int64) * size, stops.astype(np.int64) * size, joined.ravel().view(np.uint8))
    return joined


@serial
def _copy_ranges(source: np.ndarray, starts: np.ndarray, stops: np.ndarray, target: np.ndarray) -> None:
    to = 0
    for row in range(len(starts)):
        part, room = source[starts[row] : stops[row]], target[to:]
        for at in range(len(part)):
            room[at] = part[at]
        to += len(part)
