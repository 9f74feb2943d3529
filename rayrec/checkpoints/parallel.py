"""Sharing the reading and writing of a snapshot's files among threads and ranks."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, cast

from rayrec.checkpoints.free_memory import FreeMemory
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Unavailable, UserError, is_outage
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


def on_every_rank(group: ProcessGroup, function: Callable[[], T]) -> list[T]:
    """Run `function` on all ranks, and return all results. If storage or a file fails one rank, all raise its error."""
    if group.size == 1:
        return [function()]
    result, failure = None, None
    try:
        result = function()
    except (UserError, OSError) as error:
        failure = error
        # An outage is known by the errors behind it, which would not survive the way to the other ranks.
        if is_outage(error) and (type(error) is UserError or isinstance(error, OSError)):
            failure = Unavailable(str(error))
    outcomes = group.all_gather((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [cast(T, result) for result, _ in outcomes]


def on_first_rank(group: ProcessGroup, function: Callable[[], T]) -> T:
    """Like `on_every_rank`, but only rank 0 runs `function`. The others wait for its result or its error."""
    return cast(T, on_every_rank(group, function if group.rank == 0 else lambda: None)[0])
