"""The drift of a server's recent traffic."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.rows import Rows, concat_rows, count_rows, rows_bytes
from rayrec.profiles.comparison import Figures, compare
from rayrec.profiles.profile import Profile, usable_profile
from rayrec.profiles.sampling import thinned
from rayrec.profiles.time_budget import TimeBudget
from rayrec.profiles.values import Predictions, score_arrays
from rayrec.tasks.base import Task
from rayrec.tasks.watched import Watched

SECONDS = 900
_MOST_BATCHES = 2048
_MOST_BYTES = 2**23
_MOST_ROWS_OF_A_BATCH = 2048
_COMPARED_ROWS = 8192
_FEWEST_BATCHES_FOR_TYPICAL = 10  # the rows of one request may all repeat the values of one user


class RecentFigures(Figures):
    """The figures of `rayrec drift`, for the rows of the window."""

    rows: int


class _Batch(NamedTuple):
    time: float
    nbytes: int
    rows: Rows
    scores: Predictions


class DriftWindow:
    """Holds on to the latest batches that a model has scored, and compares them with its profile when asked.

    The window has the last 2,048 batches or 8 MB, if they are at most `SECONDS` old. Any thread may call either method.
    """

    def __init__(self, features: Sequence[Watched], profile: Profile, seconds: float = SECONDS) -> None:
        self._features = features
        self._profile = profile
        self._seconds = seconds
        self._lock = threading.Lock()
        self._batches: deque[_Batch] = deque()
        self._nbytes = 0
        self._budget = TimeBudget()
        self._figures = _no_figures()

    @classmethod
    def of(cls, snapshot: Snapshot, task: Task) -> Self | None:
        """The window for a model. None if it has no profile."""
        profile = usable_profile(snapshot)
        return cls(task.inputs.watched(), profile) if profile else None

    def observe(self, rows: Rows, predictions: Predictions | None = None) -> None:
        """Take note of rows that were encoded for `predict`. It only keeps them, so they must not be changed later."""
        scores = predictions or {}
        if count_rows(rows) > _MOST_ROWS_OF_A_BATCH:
            rows = thinned(rows, _MOST_ROWS_OF_A_BATCH)
            scores = thinned(score_arrays(scores), _MOST_ROWS_OF_A_BATCH)
        batch = _Batch(time.monotonic(), rows_bytes(rows) + rows_bytes(dict(scores)), rows, scores)
        with self._lock:
            self._batches.append(batch)
            self._nbytes += batch.nbytes
            while len(self._batches) > _MOST_BATCHES or (self._nbytes > _MOST_BYTES and len(self._batches) > 1):
                self._nbytes -= self._batches.popleft().nbytes

    def figures(self) -> RecentFigures:
        """Compare the window with the profile. It takes tens of milliseconds, so call it beside the serving thread.

        A caller who asks so often that this would take over 1% of the time gets the earlier figures.
        """
        if not self._budget.is_spent:
            with self._budget.spending():
                self._figures = self._compared()
        return self._figures

    def _compared(self) -> RecentFigures:
        with self._lock:
            while self._batches and self._batches[0].time < time.monotonic() - self._seconds:
                self._nbytes -= self._batches.popleft().nbytes
            batches = list(self._batches)
        rows = concat_rows([batch.rows for batch in batches]) if batches else {}
        if not rows or not count_rows(rows):
            return _no_figures()
        scored = [score_arrays(batch.scores) for batch in batches if batch.scores]
        scores = thinned(concat_rows(scored), _COMPARED_ROWS) if scored else {}
        figures = compare(self._features, self._profile, thinned(rows, _COMPARED_ROWS), scores)
        if len(batches) < _FEWEST_BATCHES_FOR_TYPICAL:
            for entry in (*figures["features"].values(), *figures["scores"].values()):
                entry["typical"] = None
        return RecentFigures(rows=count_rows(rows), **figures)


def _no_figures() -> RecentFigures:
    return RecentFigures(rows=0, drifted=False, features={}, scores={})
