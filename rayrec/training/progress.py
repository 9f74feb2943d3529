"""What the loop tells the user: notes, progress, and the lines of metrics.jsonl."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import nn

from rayrec.checkpoints.history import History
from rayrec.checkpoints.state import RunState
from rayrec.embeddings.spec import TableSpec
from rayrec.kernels.numba_compat import watching_compilation
from rayrec.storage import Location
from rayrec.training.events import LineEvent, ProgressEvent, SizeEvent, WaitEvent
from rayrec.training.plan import Reporter

_SECONDS_BETWEEN_PROGRESS_EVENTS = 0.25


@contextmanager
def telling_of_waits(reporter: Reporter, rank: int) -> Iterator[None]:
    """A block in which a worker builds its model and trains it. Rank 0 says so, and also if it has to compile."""

    def tell(text: str) -> None:
        if rank == 0:
            reporter.emit(WaitEvent(kind="wait", text=text))

    tell("Building the model")
    with telling_of_compilation(tell):
        yield


@contextmanager
def telling_of_compilation(tell: Callable[[str], None], afterwards: str | None = None) -> Iterator[None]:
    """Call `tell` with a text for the user whenever numba compiles a kernel that its cache lacks.

    When the kernel is ready, it is called with `afterwards`, if there is such a text.
    """

    def on_start(module: str) -> None:
        if module.startswith("rayrec."):
            tell("Compiling kernels, which later runs will reuse")

    def on_end() -> None:
        if afterwards:
            tell(afterwards)

    with watching_compilation(on_start, on_end):
        yield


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

    def show_start(self, model: nn.Module, tables: Sequence[TableSpec]) -> None:
        """Send the size of the model, and say that only the rows are still missing."""
        if self._history is None:
            return
        size = SizeEvent(
            kind="size",
            dense_weights=sum(parameter.numel() for parameter in model.parameters()),
            tables=len(tables),
            table_weights=sum((table.rows or 0) * table.dim for table in tables),
            dynamic_tables=sum(table.rows is None for table in tables),
        )
        self._reporter.emit(size)
        self.show_wait("Reading the first rows")

    def show_wait(self, text: str) -> None:
        """Say what is done instead of steps, until the next progress event."""
        if self._history is not None:
            self._reporter.emit(WaitEvent(kind="wait", text=text))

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
