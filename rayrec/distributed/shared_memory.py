"""All-to-all and all-reduce of host arrays through shared memory, for workers on one machine.

A step of a click model has five collectives, and on busy cores gloo takes about a millisecond for each. With two
workers on two cores, a step of `criteo-light` takes 4.2 ms this way and 7.0 ms through gloo.

A rank writes its message to its outbox, which all its peers have mapped, and then writes a byte to one pipe for each
rank. Once it has read a byte from every rank, all outboxes are full. A pipe that ends shows that a peer has died.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rayrec.errors import PeerLost

MAX_RANKS = 16  # every rank reads every other's gradients; beyond this a ring does better
_OUTBOX_BYTES = 2**34  # address space: only pages that are written take memory
_HEADER_BYTES = 256  # for an all-to-all, the offsets at which each rank's part of the message starts and ends


class _Paths(NamedTuple):
    """Where other processes can open one rank's memory and pipes."""

    memory: str
    pipes: list[str]  # the pipe that each rank is to read


class SharedMemory:
    """One rank's connection to the outboxes and pipes of all ranks, its own included."""

    def __init__(self, rank: int, memories: list[mmap.mmap], write_ends: list[int], read_ends: list[int]) -> None:
        self._rank = rank
        self._write_ends = write_ends
        self._read_ends = read_ends
        # Each rank uses two outboxes in turn, as it can be one collective ahead of the peers that are still reading.
        self._outboxes = [np.frombuffer(memory, np.uint8).reshape(2, _OUTBOX_BYTES) for memory in memories]
        self._turn = 0

    @classmethod
    def connect(cls, rank: int, size: int, all_gather: Callable[[Any], list[Any]]) -> "SharedMemory | None":
        """Connect the ranks, all of which must call this. All get None if the system does not allow it for one."""
        if not hasattr(os, "memfd_create") or size > MAX_RANKS:
            return None
        memory = os.memfd_create("rayrec")
        os.ftruncate(memory, 2 * _OUTBOX_BYTES)
        pipes = [os.pipe() for _ in range(size)]
        folder = f"/proc/{os.getpid()}/fd"
        peers: list[_Paths] = all_gather(_Paths(f"{folder}/{memory}", [f"{folder}/{end}" for end, _ in pipes]))
        try:
            memories = [_map(peer.memory) for peer in peers]
            read_ends = [os.open(peer.pipes[rank], os.O_RDONLY) for peer in peers]
            connection = cls(rank, memories, [write_end for _, write_end in pipes], read_ends)
        except OSError:
            connection = None
        return connection if all(all_gather(connection is not None)) else None

    def all_to_all(self, rows: np.ndarray, sent: Sequence[int], result: np.ndarray) -> None:
        """Send the next `sent[r]` rows to rank r, and fill `result` with the rows from all ranks, in rank order."""
        row_bytes = rows.nbytes // max(1, len(rows))
        offsets = [row_bytes * start for start in (0, *accumulate(sent))]
        target = _bytes_of(result)
        filled = 0
        for outbox in self._exchange(rows, offsets):
            start, stop = outbox[:_HEADER_BYTES].view(np.int64)[self._rank : self._rank + 2].tolist()
            target[filled : filled + stop - start] = outbox[_HEADER_BYTES + start : _HEADER_BYTES + stop]
            filled += stop - start

    def all_reduce(self, array: np.ndarray) -> None:
        """Replace `array` by its sum over the ranks. They are added in rank order, so all get the same bits."""
        first, second, *rest = (
            outbox[_HEADER_BYTES : _HEADER_BYTES + array.nbytes].view(array.dtype).reshape(array.shape)
            for outbox in self._exchange(array, [])
        )
        with np.errstate(all="ignore"):  # the step deals with gradients that are not finite
            np.add(first, second, out=array)
            for other in rest:
                array += other

    def _exchange(self, message: np.ndarray, header: list[int]) -> list[np.ndarray]:
        """Fill this rank's outbox, wait until all ranks have filled theirs, and return them all."""
        self._turn ^= 1
        outboxes = [pair[self._turn] for pair in self._outboxes]
        outboxes[self._rank][: 8 * len(header)].view(np.int64)[:] = header
        outboxes[self._rank][_HEADER_BYTES : _HEADER_BYTES + message.nbytes] = _bytes_of(message)
        for write_end in self._write_ends:
            os.write(write_end, b"!")
        for read_end in self._read_ends:
            if not os.read(read_end, 1):
                raise PeerLost("Another worker has gone.")
        return outboxes


def _map(path: str) -> mmap.mmap:
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 2 * _OUTBOX_BYTES)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
