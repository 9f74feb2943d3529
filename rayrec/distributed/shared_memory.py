"""Exchanges between the workers of a one-machine cluster.

A step has five exchanges, and on busy cores gloo takes about a millisecond for each. Here a rank writes its message
to memory that its peers have mapped, and rings them through pipes, which also tell when a peer has died.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from rayrec.errors import PeerLost

MAX_RANKS = 16  # every rank reads every other's gradients; beyond this a ring does better
_OUTBOX_BYTES = 2**34  # address space: only pages that are written take memory
_HEADER_BYTES = 256


class SharedMemory:
    def __init__(self, rank: int, memories: list[mmap.mmap], bells: list[int], ears: list[int]) -> None:
        self._rank, self._bells, self._ears = rank, bells, ears
        # Two outboxes in turn: a rank can be only one exchange ahead of the peers that are still reading.
        self._outboxes = [np.frombuffer(memory, np.uint8).reshape(2, _OUTBOX_BYTES) for memory in memories]
        self._turn = 0

    @classmethod
    def connect(cls, rank: int, size: int, share: Callable[[Any], list[Any]]) -> "SharedMemory | None":
        """Every rank calls this. None, on all of them, where the system does not allow it."""
        if not hasattr(os, "memfd_create") or size > MAX_RANKS:
            return None
        memory, pipes = os.memfd_create("rayrec"), [os.pipe() for _ in range(size)]
        os.ftruncate(memory, 2 * _OUTBOX_BYTES)
        offers = share((f"/proc/{os.getpid()}/fd", memory, [ear for ear, _ in pipes]))
        try:
            memories = [_map(f"{folder}/{theirs}") for folder, theirs, _ in offers]
            ears = [os.open(f"{folder}/{theirs[rank]}", os.O_RDONLY) for folder, _, theirs in offers]
            link = cls(rank, memories, [bell for _, bell in pipes], ears)
        except OSError:
            link = None
        return link if all(share(link is not None)) else None

    def all_to_all(self, rows: np.ndarray, sent: Sequence[int], result: np.ndarray) -> None:
        row_bytes, target, at = rows.nbytes // max(1, len(rows)), _bytes_of(result), 0
        for box in self._post(rows, [row_bytes * start for start in (0, *accumulate(sent))]):
            start, stop = box[:_HEADER_BYTES].view(np.int64)[self._rank : self._rank + 2].tolist()
            target[at : at + stop - start] = box[_HEADER_BYTES + start : _HEADER_BYTES + stop]
            at += stop - start

    def all_reduce(self, array: np.ndarray) -> None:
        """In rank order, so every rank gets the same bits."""
        first, second, *rest = (
            box[_HEADER_BYTES : _HEADER_BYTES + array.nbytes].view(array.dtype).reshape(array.shape)
            for box in self._post(array, [])
        )
        with np.errstate(all="ignore"):
            np.add(first, second, out=array)
            for other in rest:
                array += other

    def _post(self, message: np.ndarray, header: list[int]) -> list[np.ndarray]:
        """Every rank's outbox, once all have filled theirs."""
        self._turn ^= 1
        boxes = [outbox[self._turn] for outbox in self._outboxes]
        boxes[self._rank][: 8 * len(header)].view(np.int64)[:] = header
        boxes[self._rank][_HEADER_BYTES : _HEADER_BYTES + message.nbytes] = _bytes_of(message)
        for bell in self._bells:
            os.write(bell, b"!")
        if not all(os.read(ear, 1) for ear in self._ears):
            raise PeerLost("Another worker has gone.")
        return boxes


def _map(path: str) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 2 * _OUTBOX_BYTES)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
