"""How long a run that was asked to stop may take to save."""

import time
from collections.abc import Callable

from rayrec import retries
from rayrec.errors import UserError
from rayrec.storage import Location

STOP_SECONDS = 60.0
"""How long a stopping run may show no progress, if its files are small."""
OUTAGE_SECONDS = retries.STOPPING_PATIENCE_SECONDS
"""How long after the request to stop a failing store still excuses the workers, who retry for as long."""
_SLOWEST_BYTES_PER_SECOND = 2**22
_SLOW_LISTING_SECONDS = 10.0


class StopDeadline:
    """The time by which a stopping run must have saved.

    It is put off for as long as checkpoint files keep appearing or being pruned, so that a large checkpoint is never
    cut short. A file shows only once it is whole, so each wait also allows for writing the largest file seen.
    """

    def __init__(self, checkpoints: Location | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._checkpoints = checkpoints
        self._clock = clock
        self._last_excuse_at = clock() + OUTAGE_SECONDS
        self._sizes = self._list_sizes() or {}
        self._end = clock() + self._patience()

    def has_passed(self) -> bool:
        asked_at = self._clock()
        if asked_at < self._end:
            return False
        sizes = self._list_sizes()
        # A listing that is slow has been retried, and the workers' writes with it. A store may also fail writes alone.
        had_outage = sizes is None or self._clock() - asked_at > _SLOW_LISTING_SECONDS or retries.may_be_waiting()
        if sizes is not None and sizes != self._sizes:
            self._sizes = sizes
        elif not had_outage or asked_at > self._last_excuse_at:
            return True
        self._end = self._clock() + self._patience()
        return False

    def _patience(self) -> float:
        return STOP_SECONDS + max(self._sizes.values(), default=0) / _SLOWEST_BYTES_PER_SECOND

    def _list_sizes(self) -> dict[Location, int] | None:
        """The bytes of each file of the checkpoints, or None if they cannot be listed now."""
        if self._checkpoints is None:
            return {}
        try:
            with retries.without_waiting():  # the driver must go on passing the stop to the workers
                return {file: info.size or 0 for file, info in self._checkpoints.children(recursive=True).items()}
        except (OSError, UserError):
            return None
