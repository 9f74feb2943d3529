"""The drift of a server's recent traffic."""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.rows import Rows, concat_rows, count_rows, take_rows
from rayrec.profiles.comparison import Figures, compare
from rayrec.profiles.profile import Profile, usable_profile
from rayrec.profiles.sampling import evenly_spread
from rayrec.profiles.values import score_arrays
from rayrec.tasks.base import Task
from rayrec.tasks.watched import Watched

Predictions = pa.Table | Mapping[str, pa.Array | np.ndarray]
"""The columns of `predict`, for the rows of a batch."""

SECONDS = 900
_MOST_BATCHES = 2048
_MOST_HELD_ROWS = 2**16
_MOST_ROWS_OF_A_BATCH = 1024
_COMPARED_ROWS = 8192


class RecentFigures(Figures):
    """The figures of `rayrec drift`, for the rows of the window."""

    rows: int


class _Batch(NamedTuple):
    time: float
    num_rows: int
    rows: Rows
    predictions: Predictions | None


class DriftWindow:
    """Holds on to the latest batches that a model has scored, and compares them with its profile when asked.

    The window has the last 2,048 batches or 65,536 rows, if they are at most `SECONDS` old. Any thread may call either
    method.
    """

    def __init__(self, features: Sequence[Watched], profile: Profile, seconds: float = SECONDS) -> None:
        self._features = features
        self._profile = profile
        self._seconds = seconds
        self._lock = threading.Lock()
        self._batches: deque[_Batch] = deque()
        self._num_rows = 0

    @classmethod
    def of(cls, snapshot: Snapshot, task: Task) -> Self | None:
        """The window for a model, as in `DriftWindow.of(model.snapshot, model.task)`. None if it has no profile."""
        profile = usable_profile(snapshot)
        return cls(task.inputs.watched(), profile) if profile else None

    def observe(self, rows: Rows, predictions: Predictions | None = None) -> None:
        """Take note of rows that were encoded for `predict`. It only keeps them, so they must not be changed later."""
        num_rows = count_rows(rows)
        if num_rows > _MOST_ROWS_OF_A_BATCH:
            kept = evenly_spread(num_rows, _MOST_ROWS_OF_A_BATCH)
            rows, num_rows = take_rows(rows, kept), len(kept)
            if predictions is not None:
                predictions = take_rows(score_arrays(predictions), kept)
        with self._lock:
            self._batches.append(_Batch(time.monotonic(), num_rows, rows, predictions))
            self._num_rows += num_rows
            while len(self._batches) > _MOST_BATCHES or self._num_rows > _MOST_HELD_ROWS:
                self._num_rows -= self._batches.popleft().num_rows

    def figures(self) -> RecentFigures:
        """Compare the window with the profile. It takes tens of milliseconds, so call it beside the serving thread."""
        with self._lock:
            while self._batches and self._batches[0].time < time.monotonic() - self._seconds:
                self._num_rows -= self._batches.popleft().num_rows
            batches = [batch for batch in self._batches if batch.num_rows]
        if not batches:
            return RecentFigures(rows=0, drifted=False, features={}, scores={})
        arrays = set.intersection(*(set(batch.rows) for batch in batches))
        rows = concat_rows([{name: batch.rows[name] for name in arrays} for batch in batches])
        scored = [score_arrays(batch.predictions) for batch in batches if batch.predictions is not None]
        scores = concat_rows(scored) if scored else {}
        figures = compare(self._features, self._profile, _thinned(rows), _thinned(scores) if scores else {})
        return RecentFigures(rows=count_rows(rows), **figures)


def _thinned(rows: Rows) -> Rows:
    return take_rows(rows, evenly_spread(count_rows(rows), _COMPARED_ROWS))
