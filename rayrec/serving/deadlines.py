"""One timer for the time limits of many tasks."""

import asyncio
from time import monotonic
from types import TracebackType


class SharedTimeout:
    """A `with` block that raises TimeoutError in a task that stays in it too long. Many tasks may be in it at once.

    `asyncio.timeout` makes and cancels a timer for each use, which costs four times as much.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._entered: dict[asyncio.Task[object], float] = {}  # oldest first
        self._has_timer = False

    def __enter__(self) -> None:
        self._entered[asyncio.current_task()] = monotonic()  # type: ignore[index]
        if not self._has_timer:
            self._has_timer = True
            asyncio.get_running_loop().call_later(self._seconds, self._cancel_overdue)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        task = asyncio.current_task()
        assert task
        is_overdue = self._entered.pop(task, None) is None
        if is_overdue and task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError

    def _cancel_overdue(self) -> None:
        for task, entered in list(self._entered.items()):
            if (remaining := entered + self._seconds - monotonic()) > 0:
                asyncio.get_running_loop().call_later(remaining, self._cancel_overdue)
                return
            del self._entered[task]
            task.cancel()
        self._has_timer = False
