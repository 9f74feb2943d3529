"""Cutting text cells at a separator. A compiled scan does that for one byte, several times as fast as Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int64, uint64

from rayrec.data.columns.cells import text_buffers
from rayrec.kernels.jit import serial
from rayrec.kernels.words import copy16, match64, trailing_zeros

_PADDING = 64  # bytes after the text that the scan may read, and after the values that it may write


def split_at(text: pa.Array, separator: str) -> pa.Array:
    """Each binary cell as the list of the values between its separators. A null has none."""
    if len(separator.encode()) != 1:
        return pc.split_pattern(text, separator)
    offsets, data = text_buffers(text)
    padded = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(_PADDING, np.uint8)])
    is_valid = text.is_valid().to_numpy(zero_copy_only=False)
    list_offsets = np.empty(len(text) + 1, np.int32)
    value_offsets = np.empty(np.count_nonzero(padded == ord(separator)) + len(text) + 1, np.int32)
    content = np.empty_like(padded)
    _split(padded, offsets - offsets[0], is_valid, ord(separator), list_offsets, value_offsets, content)
    buffers = [None, pa.py_buffer(value_offsets), pa.py_buffer(content)]
    return pa.ListArray.from_arrays(list_offsets, pa.Array.from_buffers(pa.binary(), list_offsets[-1], buffers))


@serial
def _split(
    data: np.ndarray,
    offsets: np.ndarray,
    is_valid: np.ndarray,
    separator: int,
    list_offsets: np.ndarray,
    value_offsets: np.ndarray,
    content: np.ndarray,
) -> None:
    """Copy the cells to `content` without their separators, and note where each value and each list ends."""
    count = size = list_offsets[0] = value_offsets[0] = 0
    for row in range(len(is_valid)):
        start, end = int64(offsets[row]), int64(offsets[row + 1])
        for window in range(start, end + 1 if is_valid[row] else start, 64):
            borders = match64(data, window, separator)
            if end - window < 64:  # the cell's end closes its last value, and what follows is another cell's
                last = uint64(1) << uint64(end - window)
                borders = borders & (last - uint64(1)) | last
            while borders:
                stop = window + int64(trailing_zeros(borders))
                borders &= borders - uint64(1)
                copy16(data, start, content, size)
                for done in range(16, stop - start, 16):
                    copy16(data, start + done, content, size + done)
                size += stop - start
                count += 1
                value_offsets[uint64(count)] = size
                start = stop + 1
        list_offsets[row + 1] = count
