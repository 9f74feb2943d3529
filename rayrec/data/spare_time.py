"""Reading in the time that training leaves unused.

A step's threads wait for each other many times a millisecond, so a reader that takes the core of one stalls them all.
Yet between its parallel parts, a step runs on one thread. Linux runs a thread of the idle class only in such gaps, and
gives the core back the moment that another thread wants it. If training has to wait for rows, all cores are idle.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_PROBE_SECONDS = 0.05  # a core that is not idle once in so long is busy with more than a step
_BUSY_SECONDS = 3.0  # until the next probe
_busy_until = 0.0


def in_spare_time(function: Callable[..., Iterator[T]], *arguments: Any, **keywords: Any) -> Iterator[T]:
    """Yield the items of `function(...)`, none of which is None, and make them on idle cores where there are any.

    Other programs may leave no core idle. Then the items are made in the calling thread, with its fair share.
    """
    items = function(*arguments, **keywords)
    # A thread of its own, since only a privileged one could leave the idle class again.
    pool = ThreadPoolExecutor(1, "rayrec-spare-time", _join_idle_class)
    try:
        while (item := pool.submit(next, items, None).result() if _gets_time(pool) else next(items, None)) is not None:
            yield item
            del item  # or two would be in memory while the next is made
    finally:
        pool.shutdown(wait=False)


def _join_idle_class() -> None:
    with suppress(AttributeError, OSError):  # other systems have no such class, and a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _gets_time(pool: ThreadPoolExecutor) -> bool:
    """Whether the pool's thread is given a core soon, each of several times that it asks."""
    global _busy_until
    if time.monotonic() < _busy_until:
        return False
    if wait([pool.submit(_take_turns)], _PROBE_SECONDS).done:
        return True
    _busy_until = time.monotonic() + _BUSY_SECONDS
    return False


def _take_turns() -> None:
    for _ in range(4):
        time.sleep(1e-4)
