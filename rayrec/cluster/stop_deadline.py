"""How long a run that was asked to stop may take to save."""

import time
from collections.abc import Callable
from contextlib import suppress

from rayrec.errors import UserError
from rayrec.storage import Location

STOP_SECONDS = 60.0


class StopDeadline:
    """The time by which a stopping run must have saved.

    It is put off for as long as checkpoint files keep appearing, so that a large checkpoint is never cut short.
    """

    def __init__(self, checkpoints: Location | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._checkpoints = checkpoints
        self._clock = clock
        self._files = self._list_files()
        self._end = clock() + STOP_SECONDS

    def has_passed(self) -> bool:
        if self._clock() < self._end:
            return False
        files = self._list_files()
        if files <= self._files:
            return True
        self._files |= files
        self._end = self._clock() + STOP_SECONDS
        return False

    def _list_files(self) -> set[Location]:
        with suppress(OSError, UserError):
            if self._checkpoints:
                return set(self._checkpoints.children(recursive=True))
        return set()
