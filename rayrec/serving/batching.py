"""Scoring concurrent requests together, without making a lone one wait."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from rayrec.serving.failures import internal_error
from rayrec.serving.limits import Limits
from rayrec.serving.replies import ClientGone, Overloaded
from rayrec.serving.requests import Answer, RequestError

Outcome = Answer | RequestError
Score = Callable[[Sequence[Any]], list[Outcome]]
"""`predict` or `recommend` of one `Service`."""

BATCH_ROWS = 2048
"""Requests are added to a batch up to this many rows. A larger request is a batch by itself."""
INLINE_SECONDS = 0.025
"""A batch that is expected to end within this time runs on the event loop."""
_MAX_GROWTH = 16  # how many times larger than a timed batch another may be, and still be judged by it
_STALE_SECONDS = 0.25  # after this wait, a request is scored only if its client is still there


class Job(NamedTuple):
    """A request that waits to be scored."""

    request: Any
    num_rows: int
    num_bytes: int
    has_client_left: Callable[[], Awaitable[bool]]
    arrived: float
    outcome: "asyncio.Future[Outcome]"


@dataclass
class Pace:
    """How large a batch of one kind can be scored within `INLINE_SECONDS`, as far as earlier batches show."""

    rows: float = 0
    size: float = 0

    def is_quick(self, num_rows: int, num_bytes: int) -> bool:
        return num_rows <= self.rows and num_bytes <= self.size

    def learn(self, num_rows: int, num_bytes: int, seconds: float, was_scored: bool) -> None:
        """Take in a batch's time. One that was refused or empty is quick for reasons that say nothing of the model."""
        factor = INLINE_SECONDS / max(seconds, 1e-9)
        if factor < 1 or was_scored:
            self.rows = min(num_rows * factor, max(self.rows, num_rows * _MAX_GROWTH))
            self.size = min(num_bytes * factor, max(self.size, num_bytes * _MAX_GROWTH))


class RequestBatcher:
    """Scores one batch at a time, made of the requests that arrived while the last one ran.

    There is no timer: a lone request is scored in the event loop's next turn. Quick batches run on the loop itself,
    since a second thread would fight it for the interpreter at every tensor operation. Others, and those of a model
    that has not been timed yet, run in a thread, so that the loop goes on answering health checks and shedding load.
    """

    def __init__(self, limits: Limits, on_batch: Callable[[int, int, float], None]) -> None:
        """`on_batch` is told each batch's requests, rows and seconds."""
        self._limits = limits
        self._on_batch = on_batch
        self._queues: dict[Score, deque[Job]] = {}  # which take turns, and go when empty so as not to hold a model
        self._version = ""
        self._paces: dict[str, Pace] = {}
        self._thread = ThreadPoolExecutor(1, "rayrec-scoring")
        self._draining: asyncio.Task[None] | None = None
        self._waiting_rows = 0
        self._last_rows, self._last_seconds = 0, 0.0
        self.num_waiting = 0

    def check_room(self) -> None:
        """Raise Overloaded if too many requests wait, or a new one is sure to wait too long."""
        if self.num_waiting >= self._limits.waiting_requests:
            raise Overloaded
        longest = self._limits.waiting_seconds
        if self._waiting_rows >= BATCH_ROWS:
            batches_ahead = self._waiting_rows // max(self._last_rows, BATCH_ROWS)
            if batches_ahead * self._last_seconds > longest:
                raise Overloaded
        for queue in self._queues.values():
            if perf_counter() - queue[0].arrived > longest:
                raise Overloaded

    def submit(
        self, score: Score, version: str, request: Any, num_bytes: int, has_client_left: Callable[[], Awaitable[bool]]
    ) -> "asyncio.Future[Outcome]":
        """Queue a decoded request for the model of this `version`, or raise Overloaded."""
        self.check_room()
        if version != self._version:
            self._version, self._paces = version, {}
        loop = asyncio.get_running_loop()
        job = Job(request, _count_rows(request), num_bytes, has_client_left, perf_counter(), loop.create_future())
        if (queue := self._queues.get(score)) is None:
            queue = self._queues[score] = deque()
        queue.append(job)
        self.num_waiting += 1
        self._waiting_rows += job.num_rows
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return job.outcome

    async def _drain(self) -> None:
        try:
            while self._queues:
                await self._score_next_batch()
                if self._queues:
                    await asyncio.sleep(0)
        finally:
            self._draining = None

    async def _score_next_batch(self) -> None:
        score, jobs = self._take_batch()
        if perf_counter() - jobs[0].arrived > _STALE_SECONDS:
            jobs = [job for job in jobs if await _is_still_wanted(job)]
            if not jobs:
                return
        requests = [job.request for job in jobs]
        num_rows, num_bytes = sum([job.num_rows for job in jobs]), sum([job.num_bytes for job in jobs])
        pace = self._paces.get(score.__name__) or self._paces.setdefault(score.__name__, Pace())

        started = perf_counter()
        if pace.is_quick(num_rows, num_bytes):
            outcomes = _outcomes_of(score, requests)
        else:
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, _outcomes_of, score, requests)
        seconds = perf_counter() - started

        was_scored = num_rows > 0
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, RequestError):
                was_scored = False
            if not job.outcome.cancelled():
                job.outcome.set_result(outcome)
        pace.learn(num_rows, num_bytes, seconds, was_scored)
        self._last_rows, self._last_seconds = num_rows, seconds
        self._on_batch(len(jobs), num_rows, seconds)

    def _take_batch(self) -> tuple[Score, list[Job]]:
        score = next(iter(self._queues))
        queue = self._queues.pop(score)
        jobs = [queue.popleft()]
        num_rows = jobs[0].num_rows
        while queue and num_rows + queue[0].num_rows <= BATCH_ROWS:
            jobs.append(queue.popleft())
            num_rows += jobs[-1].num_rows
        if queue:
            self._queues[score] = queue
        self.num_waiting -= len(jobs)
        self._waiting_rows -= num_rows
        return score, jobs


def _count_rows(request: Any) -> int:
    """The rows of a request that has not been checked yet. One for recommendations counts as one."""
    if type(request) is not dict:
        return 1
    rows = request.get("rows")
    if type(columns := request.get("columns")) is dict:
        rows = next(iter(columns.values()), None)
    return len(rows) if hasattr(rows, "__len__") else 1  # type: ignore[arg-type]


async def _is_still_wanted(job: Job) -> bool:
    """Whether a client waits for the job. Ray Serve cancels the request of one that left, and uvicorn must be asked."""
    if not job.outcome.done() and await job.has_client_left() and not job.outcome.done():
        job.outcome.set_result(ClientGone())
    return not job.outcome.done()


def _outcomes_of(score: Score, requests: list[Any]) -> list[Outcome]:
    """Score a batch. If that raises, as the user's own code may, only the requests that raise by themselves fail."""
    try:
        return score(requests)
    except Exception as error:
        if len(requests) == 1:
            return [internal_error(error)]
    middle = len(requests) // 2
    return _outcomes_of(score, requests[:middle]) + _outcomes_of(score, requests[middle:])
