"""A bound on the time that a check may take beside the work that it watches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE_OF_TIME = 0.01
_SAVED_SECONDS = 0.5


class TimeBudget:
    """Earns 1% of the time that passes, and saves up to half a second. A check that is seldom asked for always runs."""

    def __init__(self) -> None:
        self._spent_until = 0.0

    @property
    def is_spent(self) -> bool:
        return time.time() < self._spent_until

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Charge the CPU time of a block."""
        began = time.thread_time()
        yield
        earliest = time.time() - _SAVED_SECONDS / _SHARE_OF_TIME
        self._spent_until = max(self._spent_until, earliest) + (time.thread_time() - began) / _SHARE_OF_TIME
