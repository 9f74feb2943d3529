"""A hash index over 64-bit keys. The keys are spread evenly, so their top bits serve as the bucket."""

import numpy as np

from rayrec.kernels.jit import serial


class KeyIndex:
    """Finds the place of a key among the `known` ones, in constant time on average."""

    def __init__(self, known: np.ndarray) -> None:
        order = known.view(np.uint64).argsort()
        bits = len(known).bit_length() + 1  # two to four buckets for each key
        self._keys = known.view(np.uint64)[order]
        self._places = order + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((self._keys >> self._shift).astype(np.int64), minlength=2**bits)
        self._starts = np.append(0, counts.cumsum()).astype(np.uint32)  # of each bucket in the sorted keys

    def find(self, keys: np.ndarray, out: np.ndarray) -> None:
        """Write each key's place into `out`, counted from 1, or 0 if the key is unknown."""
        _find(self._keys, self._places, self._starts, self._shift, keys.view(np.uint64), out)


@serial
def _find(
    known: np.ndarray, places: np.ndarray, starts: np.ndarray, shift: int, keys: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(keys)):
        bucket = np.intp(keys[row] >> shift)
        out[row] = 0
        for at in range(starts[bucket], starts[bucket + 1]):
            if known[at] == keys[row]:
                out[row] = places[at]
                break
