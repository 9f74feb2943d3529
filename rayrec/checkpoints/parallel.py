"""Sharing the reading and writing of a snapshot's files among threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rayrec.checkpoints.free_memory import FreeMemory
from rayrec.storage import Location

Item = TypeVar("Item")
T = TypeVar("T")

_DISK_THREADS = 3
_STORE_THREADS = 8  # one connection to an object store carries about 100 MB/s
_FREE_BYTES_PER_THREAD = 2**29  # a thread holds a part up to three times, and other ranks have threads too


def threads_for(folder: Location) -> int:
    """How many files of `folder` a rank holds in memory at once, to read or to write them."""
    if folder.is_local:
        return _DISK_THREADS
    return max(1, min(_STORE_THREADS, FreeMemory.here().in_container // _FREE_BYTES_PER_THREAD))


def map_in_threads(function: Callable[[Item], T], items: Iterable[Item], threads: int) -> Generator[T, None, None]:
    """Like `map`, with up to `threads` calls under way. The caller's thread takes the items, each only when it is due.

    No call outlasts the generator, even after an error, so none can write after its fence has been taken down.
    """
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "rayrec-files") as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) == threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
