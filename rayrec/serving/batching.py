"""Scoring concurrent requests together, without making a lone one wait."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from rayrec.serving.failures import internal_error
from rayrec.serving.limits import Limits
from rayrec.serving.replies import ClientGone, Overloaded
from rayrec.serving.requests import Answer, OverLimit, RequestError

Outcome = Answer | RequestError
Score = Callable[[Sequence[Any]], list[Outcome]]
"""`predict` or `recommend` of one `Service`."""

BATCH_ROWS = 2048
"""Requests are added to a batch up to this many rows. A larger request is a batch by itself."""
BATCH_SECONDS = 0.5
"""The batches of a slow model are cut to take about this long, so that a queue shows and can be shed."""
INLINE_SECONDS = 0.025
"""A batch that is expected to end within this time runs on the event loop."""
_MIN_BATCH_ROWS = 16  # or a model whose every call is slow would never show what batching saves
_MAX_GROWTH = 16  # how many times larger than a timed batch another may be, and still be judged by it
_TURNS_TO_ARRIVE = 2  # the event loop reads a request in one turn, and queues it in the next
_TAKE_IN_SECONDS = 0.005
_STALE_SECONDS = 0.25  # after this wait, a request is scored only if its client is still there


@dataclass(slots=True)
class Job:
    """A request that waits to be scored."""

    request: Any
    num_rows: int
    num_bytes: int
    has_client_left: Callable[[], Awaitable[bool]]
    arrived: float
    outcome: "asyncio.Future[Outcome]"


@dataclass
class Pace:
    """How quickly one kind of request is scored, as far as earlier batches show."""

    batch_rows: int = _MIN_BATCH_ROWS
    """The rows up to which requests are added to a batch."""
    inline_rows: float = 0
    inline_bytes: float = 0
    last_rows: int = 0
    last_seconds: float = 0

    def is_quick(self, num_rows: int, num_bytes: int) -> bool:
        """Whether a batch of this size can be scored within `INLINE_SECONDS`."""
        return num_rows <= self.inline_rows and num_bytes <= self.inline_bytes

    def least_seconds_for(self, num_rows: int) -> float:
        """A low estimate of the time to score so many rows: each full batch takes as long as the last one."""
        return num_rows // max(self.last_rows, self.batch_rows) * self.last_seconds

    def learn(self, num_rows: int, num_bytes: int, seconds: float, was_scored: bool) -> None:
        """Take in a batch's time. One that was empty or mostly refused is quick whatever the model."""
        if seconds < INLINE_SECONDS and not was_scored:
            return
        self.last_rows, self.last_seconds = num_rows, seconds
        rows_per_second, bytes_per_second = num_rows / seconds, num_bytes / seconds
        self.batch_rows = min(max(int(rows_per_second * BATCH_SECONDS), _MIN_BATCH_ROWS), BATCH_ROWS)
        self.inline_rows = min(rows_per_second * INLINE_SECONDS, max(self.inline_rows, num_rows * _MAX_GROWTH))
        self.inline_bytes = min(bytes_per_second * INLINE_SECONDS, max(self.inline_bytes, num_bytes * _MAX_GROWTH))


@dataclass
class Queue:
    """The waiting requests of one kind, oldest first."""

    pace: Pace
    jobs: deque[Job] = field(default_factory=deque)
    num_rows: int = 0

    def take_batch(self) -> list[Job]:
        batch = [self.jobs.popleft()]
        num_rows = batch[0].num_rows
        while self.jobs and num_rows + self.jobs[0].num_rows <= self.pace.batch_rows:
            batch.append(self.jobs.popleft())
            num_rows += batch[-1].num_rows
        self.num_rows -= num_rows
        return batch


class RequestBatcher:
    """Scores one batch at a time, made of the requests that arrived while the last one ran.

    There is no timer: a batch starts as soon as no more requests are there to be read. Quick batches run on the event
    loop itself, since a second thread would fight it for the interpreter at every tensor operation. Others, and the
    first, run in a thread, so that the loop goes on answering health checks and shedding load.
    """

    def __init__(self, limits: Limits, on_batch: Callable[[int, int, float], None]) -> None:
        """`on_batch` is told each batch's requests, rows and seconds."""
        self._limits = limits
        self._on_batch = on_batch
        self._queues: dict[Score, Queue] = {}  # which take turns, and go when empty so as not to hold a model
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)  # by the name of the `Score`, so they outlast a swap
        self._thread = ThreadPoolExecutor(1, "rayrec-scoring")
        self._draining: asyncio.Task[None] | None = None
        self.num_waiting = 0

    def check_room(self) -> None:
        """Raise Overloaded if too many requests wait, or a new one is sure to wait too long."""
        if self.num_waiting >= self._limits.waiting_requests:
            raise Overloaded
        for queue in self._queues.values():
            waited, ahead = perf_counter() - queue.jobs[0].arrived, queue.pace.least_seconds_for(queue.num_rows)
            if max(waited, ahead) > self._limits.waiting_seconds:
                raise Overloaded

    def submit(
        self, score: Score, request: Any, num_bytes: int, has_client_left: Callable[[], Awaitable[bool]]
    ) -> "asyncio.Future[Outcome]":
        """Queue a decoded request, or raise Overloaded."""
        self.check_room()
        if (num_rows := _count_rows(request)) > self._limits.rows:  # which must not count as load
            raise OverLimit(f"The request has {num_rows:,} rows, and the limit is {self._limits.rows:,} (--max-rows).")
        loop = asyncio.get_running_loop()
        job = Job(request, num_rows, num_bytes, has_client_left, perf_counter(), loop.create_future())
        if (queue := self._queues.get(score)) is None:
            queue = self._queues[score] = Queue(self._paces[score.__name__])
        queue.jobs.append(job)
        queue.num_rows += num_rows
        self.num_waiting += 1
        if self._draining is None:
            self._draining = loop.create_task(self._drain())
        return job.outcome

    async def _drain(self) -> None:
        try:
            while self._queues:
                await self._take_in_arrivals()
                await self._score_next_batch()
        finally:
            self._draining = None

    async def _take_in_arrivals(self) -> None:
        """Let the event loop run while it finds further requests, since a batch costs far more than one of its rows.

        The loop never sleeps meanwhile, so a lone request is held up only by two empty turns, of some microseconds.
        """
        deadline = perf_counter() + _TAKE_IN_SECONDS
        empty_turns = 0
        while empty_turns < _TURNS_TO_ARRIVE:
            num_before = self.num_waiting
            await asyncio.sleep(0)
            empty_turns = empty_turns + 1 if self.num_waiting == num_before else 0
            if perf_counter() > deadline or 2 * self.num_waiting > self._limits.waiting_requests:
                return

    async def _score_next_batch(self) -> None:
        score = next(iter(self._queues))
        queue = self._queues.pop(score)
        jobs = queue.take_batch()
        self.num_waiting -= len(jobs)
        if queue.jobs:
            self._queues[score] = queue
        if perf_counter() - jobs[0].arrived > _STALE_SECONDS:
            jobs = [job for job in jobs if await _is_still_wanted(job)]
            if not jobs:
                return
        requests = [job.request for job in jobs]
        num_rows, num_bytes = sum([job.num_rows for job in jobs]), sum([job.num_bytes for job in jobs])

        started = perf_counter()
        if queue.pace.is_quick(num_rows, num_bytes):
            outcomes = _outcomes_of(score, requests)
        else:
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, _outcomes_of, score, requests)
        seconds = perf_counter() - started

        num_scored = 0
        for job, outcome in zip(jobs, outcomes, strict=True):
            if not isinstance(outcome, RequestError):
                num_scored += job.num_rows
            if not job.outcome.cancelled():
                job.outcome.set_result(outcome)
        queue.pace.learn(num_rows, num_bytes, seconds, was_scored=2 * num_scored > num_rows)
        self._on_batch(len(jobs), num_rows, seconds)


def _count_rows(request: Any) -> int:
    """The rows of a request that has not been checked yet. One for recommendations counts as one."""
    if type(request) is not dict:
        return 1
    rows = request.get("rows")
    if type(columns := request.get("columns")) is dict:
        rows = next(iter(columns.values()), None)
    return len(rows) if isinstance(rows, (list, np.ndarray)) else 1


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
