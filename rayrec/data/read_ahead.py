"""Starting on a group's remote splits side by side, so that their requests do not wait for each other."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

SPLITS_AT_ONCE = 16


def started_ahead(streams: Sequence[Iterator[T]]) -> list[Iterator[T]]:
    """The same streams. Asking one for its first item has threads fetch that of the next few too.

    Items and errors come in the same order as without it. At most 1.5 * SPLITS_AT_ONCE items are held early.
    """
    first_items: dict[int, Future[list[T]]] = {}
    num_started = 0

    def resumed(index: int) -> Iterator[T]:
        nonlocal num_started
        # Streams start in batches, because those of one file then share the request that checks it.
        if num_started <= index + SPLITS_AT_ONCE // 2:
            batch = range(num_started, min(max(index, num_started) + SPLITS_AT_ONCE, len(streams)))
            pool = ThreadPoolExecutor(SPLITS_AT_ONCE, "rayrec-read-ahead")
            first_items.update({at: pool.submit(list, islice(streams[at], 1)) for at in batch})
            pool.shutdown(wait=False)
            num_started = batch.stop
        first = first_items.pop(index).result()
        if first:
            yield first.pop()
            yield from streams[index]

    return [resumed(index) for index in range(len(streams))]
