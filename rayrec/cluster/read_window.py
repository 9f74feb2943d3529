"""Which reading tasks may start, and which may hand over a result, when results are used in the order of the tasks.

The head is the task whose results are in use. It is held only by a slow consumer. The tasks behind it, its followers,
go on while the head is slow or long, until their waiting results fill the pool's part of the object store. That room
goes to the nearest followers, since a task that is only partly read ahead is again a slow head when its turn comes.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rayrec.cluster.reader_sizing import PoolSize

_HEAD_RESULTS = 2  # that may wait for a slow consumer
_TASKS_AHEAD_PER_READER = 2  # while the consumer is the slower side


@dataclass
class _Task:
    waiting: deque[int] = field(default_factory=deque)  # the bytes of each result that the consumer has yet to take
    waiting_bytes: int = 0
    total_bytes: int = 0
    is_finished: bool = False
    is_unbounded: bool = False


class ReadWindow:
    """The state that Ray Data's schedulers and the consumer share. Tasks are numbered from 0, and start in order."""

    def __init__(self, num_tasks: int, size: PoolSize, result_bytes: int) -> None:
        """`result_bytes` is about the size of a result, or of those that are used together."""
        self.size = size
        self.head = 0
        self.num_started = 0
        self.num_running = 0
        self.num_handed_over = 0
        self.consumer_waits = False
        self._num_tasks = num_tasks
        self._result_bytes = result_bytes
        self._tasks: dict[int, _Task] = {}
        self._waiting_bytes = 0
        self._last_task_bytes = 0  # what the task that finished last gave in all; the next are expected to be alike
        self._changed = threading.Condition()

    # For the scheduler

    def may_start(self, number: int) -> bool:
        with self._changed:
            if number != self.num_started or self.num_running >= self.size.readers:
                return False
            is_near = number - self.head <= _TASKS_AHEAD_PER_READER * self.size.readers
            return number == self.head or ((is_near or self._is_starved()) and self._has_room_for(number))

    def may_hand_over(self, number: int) -> bool:
        with self._changed:
            task = self._tasks[number]
            if number == self.head:
                return task.waiting_bytes < _HEAD_RESULTS * self._result_bytes
            return task.is_unbounded or self._has_room_for(number)

    def started(self) -> None:
        with self._changed:
            self._tasks[self.num_started] = _Task()
            self.num_started += 1
            self.num_running += 1

    def handed_over(self, number: int, nbytes: int) -> None:
        with self._changed:
            task = self._tasks[number]
            task.waiting.append(nbytes)
            task.waiting_bytes += nbytes
            task.total_bytes += nbytes
            self._waiting_bytes += nbytes
            self.num_handed_over += 1
            self._changed.notify_all()

    def finished(self, number: int) -> None:
        with self._changed:
            self._tasks[number].is_finished = True
            self._last_task_bytes = self._tasks[number].total_bytes
            self.num_running -= 1
            self._advance()

    def resize(self, size: PoolSize) -> None:
        """Running tasks go on, so a smaller number of readers holds as they finish."""
        with self._changed:
            self.size = size
            self._changed.notify_all()

    def release_follower(self) -> None:
        """Let the nearest held follower run to its end, so that its CPUs come free for a head that has none."""
        with self._changed:
            running = [(number, task) for number, task in self._tasks.items() if not task.is_finished]
            if any(task.is_unbounded for _, task in running):
                return
            for number, task in running:
                if number != self.head and not self.may_hand_over(number):
                    task.is_unbounded = True
                    return

    def lacks_readers(self) -> bool:
        """Whether more readers would help now: the consumer waits, all are busy, and one more has work and room."""
        with self._changed:
            is_full = self.num_running >= self.size.readers
            has_more = self.num_started < self._num_tasks
            return self._is_starved() and is_full and has_more and self._has_room_for(self.num_started)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait until a change of the window, or a call of `wake`, makes the condition true."""
        with self._changed:
            self._changed.wait_for(condition, seconds)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    # For the consumer

    def num_ready(self) -> int:
        """How many results can be taken without waiting for a task."""
        with self._changed:
            count = 0
            for task in self._tasks.values():
                count += len(task.waiting)
                if not task.is_finished:
                    break
            return count

    def wait_until_ready(self, count: int, seconds: float) -> bool:
        """Whether `count` results can be taken, now or within these seconds. It does not wait after the last task."""

        def is_settled() -> bool:
            return self.num_ready() >= count or (self.num_started == self._num_tasks and not self.num_running)

        with self.waiting(), self._changed:
            self._changed.wait_for(is_settled, seconds)
            return self.num_ready() >= count

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The consumer is inside this block while it asks for the next result."""
        self.consumer_waits = True
        self.wake()
        try:
            yield
        finally:
            self.consumer_waits = False

    def took_result(self) -> None:
        with self._changed:
            task = next(task for task in self._tasks.values() if task.waiting)
            nbytes = task.waiting.popleft()
            task.waiting_bytes -= nbytes
            self._waiting_bytes -= nbytes
            self._advance()

    def _is_starved(self) -> bool:
        head = self._tasks.get(self.head)
        return self.consumer_waits and not (head and head.waiting)

    def _has_room_for(self, follower: int) -> bool:
        kept_for_nearer_followers = (follower - self.head - 1) * self._last_task_bytes
        return max(self._waiting_bytes, kept_for_nearer_followers) < self.size.store_bytes

    def _advance(self) -> None:
        while (task := self._tasks.get(self.head)) and task.is_finished and not task.waiting:
            del self._tasks[self.head]
            self.head += 1
        self._changed.notify_all()
