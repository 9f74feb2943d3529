"""Showing a run's events to the user: a progress bar or plain lines, and TensorBoard."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rayrec.checkpoints.history import Line
from rayrec.errors import UserError
from rayrec.inspection.wording import counted
from rayrec.reports.numbers import metric_text
from rayrec.retries import without_waiting
from rayrec.storage import Location
from rayrec.training import status
from rayrec.training.events import Event, ProgressEvent, SizeEvent
from rayrec.training.status import say, titled

_SPEED_WINDOW = 40  # progress events, about ten seconds


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    """Metrics on one line, such as `auc 0.7512  gauc undefined`."""
    return "  ".join(f"{name} {metric_text(value)}" for name, value in metrics.items())


def size_text(size: SizeEvent) -> str:
    """A model's size in words."""
    text = counted(size["dense_weights"] + size["table_weights"], "weight")
    if fixed := size["tables"] - size["dynamic_tables"]:
        share = f"{size['table_weights']:,}" if size["dense_weights"] else "all"
        text += f", {share} in {counted(fixed, 'embedding table')}"
    if size["dynamic_tables"]:
        text += f", and {counted(size['dynamic_tables'], 'table')} that will grow with the ids"
    return text


def _upload(local: Path, remote: Location) -> None:
    """Copy TensorBoard's files to the run folder. metrics.jsonl has the same numbers, so a failure is only told."""
    try:
        with without_waiting():
            for file in local.iterdir():
                (remote / file.name).write(file.read_bytes())
    except (OSError, UserError) as error:
        say(f"TensorBoard's files were not uploaded. {error}")


class Monitor(ExitStack):
    """Shows the events of one run. Leaving it closes the TensorBoard writer."""

    def __init__(self, board_folder: Location | None) -> None:
        """Without a `board_folder`, nothing is written for TensorBoard."""
        super().__init__()
        self._board_folder = board_folder
        self._board: Any = None
        self._recent_progress: list[ProgressEvent] = []

    def emit(self, event: Event) -> None:
        if event["kind"] == "note":
            self._recent_progress.clear()
            say(event["text"])
        elif event["kind"] == "wait" and self._recent_progress:
            self._draw_bar(status.spinner(event["text"]))
        elif event["kind"] == "wait":
            status.waiting_for(event["text"])
        elif event["kind"] == "size":
            status.say_folded(titled("model size", size_text(event)))
        elif event["kind"] == "progress":
            self._recent_progress = [*self._recent_progress[-_SPEED_WINDOW:], event]
            self._draw_bar(Text(self._status(), no_wrap=True, overflow="ellipsis"))
        else:
            self._show_line(event["line"])

    def _draw_bar(self, below: RenderableType) -> None:
        """The bar has a line to itself, since the figures `below` it fill one of 80 columns."""
        done = self._recent_progress[-1]["done"]
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(total=1, completed=done, width=60), f"{min(done, 1):.0%}")
        status.draw(Group(bar, below))

    def _show_line(self, line: Line) -> None:
        values = {name: value for name, value in line.items() if name not in ("step", "epoch")}
        is_validation = "loss" not in values
        if is_validation:
            title = f"step {line['step']}  validation  "
            status.say_folded(title + format_metrics(values), len(title))
        elif not status.is_live():
            say(self._status(line["rows_per_second"]))
        if self._board_folder:
            self._board = self._board or self._open_board(self._board_folder, line["step"])
            prefix = "valid" if is_validation else "train"
            for name, value in values.items():
                if value is not None:
                    self._board.add_scalar(f"{prefix}/{name}", value, line["step"])

    def _status(self, speed: float | None = None) -> str:
        """The step, loss, speed and time left. Without a `speed`, that of the recent progress is shown."""
        first, last = self._recent_progress[0], self._recent_progress[-1]
        parts = [f"step {last['step']}", f"epoch {last['epoch']:.2f}", format_metrics({"loss": last["loss"]})]
        seconds = last["time"] - first["time"]
        if speed or seconds > 0:
            parts.append(f"{speed or (last['rows'] - first['rows']) / seconds:,.0f} rows/s")
        if last["done"] > first["done"]:
            left = seconds * max(0, 1 - last["done"]) / (last["done"] - first["done"])
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def _open_board(self, folder: Location, first_step: int) -> Any:
        """A TensorBoard writer. For a remote folder it writes to a local one, which is uploaded at the end."""
        from tensorboardX import SummaryWriter

        path = folder.path
        if not folder.is_local:
            path = self.enter_context(tempfile.TemporaryDirectory())
            self.callback(_upload, Path(path), folder)
        # purge_step hides what an earlier start logged for the steps that are now taken again.
        return self.enter_context(SummaryWriter(path, purge_step=first_step, flush_secs=10))
