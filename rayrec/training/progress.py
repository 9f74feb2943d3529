"""What the loop tells the user: notes, progress, and the lines of metrics.jsonl."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rayrec.checkpoints.history import History
from rayrec.checkpoints.state import RunState
from rayrec.storage import Location
from rayrec.training.events import LineEvent, ProgressEvent
from rayrec.training.plan import Reporter

_SECONDS_BETWEEN_PROGRESS_EVENTS = 0.25


class ProgressLog:
    """Writes metrics.jsonl and sends events to the driver. Every rank has one, but only that of rank 0 has output."""

    def __init__(self, file: Location, state: RunState, reporter: Reporter, rank: int) -> None:
        """`state` is the loop's own, which it goes on changing."""
        self._state = state
        self._reporter = reporter
        self._history = History(file, state.step) if rank == 0 else None
        self._progress_sent_at = time.monotonic()
        # The speed is measured over an interval that begins at the last line with a loss.
        self._interval_started_at = time.monotonic()
        self._rows_before_interval = state.rows_trained

    def show_progress(self, fraction_done: float, force: bool = False) -> None:
        """Send a progress event, unless one was sent a moment ago."""
        now = time.monotonic()
        is_due = force or now - self._progress_sent_at > _SECONDS_BETWEEN_PROGRESS_EVENTS
        if self._history is None or not is_due:
            return
        self._progress_sent_at = now
        state = self._state
        event = ProgressEvent(
            kind="progress",
            done=fraction_done,
            loss=state.loss_sum / state.loss_targets if state.loss_targets else state.loss,
            step=state.step,
            rows=state.rows_trained,
            epoch=state.epochs_done,
            time=time.time(),
        )
        self._reporter.emit(event)

    def end_interval(self) -> float:
        """Return the rows trained per second since the last call."""
        now = time.monotonic()
        speed = (self._state.rows_trained - self._rows_before_interval) / (now - self._interval_started_at)
        self._interval_started_at = now
        self._rows_before_interval = self._state.rows_trained
        return speed

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time of this block out of the training speed."""
        began = time.monotonic()
        yield
        self._interval_started_at += time.monotonic() - began

    def add_line(self, values: Mapping[str, float | None]) -> None:
        """Add a line for the current step to metrics.jsonl, and send it to the driver."""
        if self._history is not None:
            line = {"step": self._state.step, "epoch": round(self._state.epochs_done, 4), **values}
            self._history.add(line)
            self._reporter.emit(LineEvent(kind="line", line=line))

    def flush(self) -> None:
        if self._history is not None:
            self._history.flush()
