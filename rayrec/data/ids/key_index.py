"""Finding hashed keys in a vocabulary. They are spread evenly, so a key's top bits say nearly where it is."""

import numpy as np

from rayrec.kernels.jit import serial


class KeyIndex:
    def __init__(self, known: np.ndarray) -> None:
        order = known.view(np.uint64).argsort()
        bits = len(known).bit_length() + 1
        self._keys, self._places, self._shift = known.view(np.uint64)[order], order + 1, np.uint64(64 - bits)
        counts = np.bincount((self._keys >> self._shift).astype(np.int64), minlength=2**bits)
        self._starts = np.append(0, counts.cumsum()).astype(np.uint32)

    def find(self, keys: np.ndarray, out: np.ndarray) -> None:
        """Each key's place from 1, or 0 if it is unknown."""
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
