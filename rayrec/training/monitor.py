"""Showing a run's events to the user: a progress bar or plain lines, and TensorBoard."""

import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rayrec.checkpoints.history import Line
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.schema import Config
from rayrec.storage import Location
from rayrec.training.plan import Event

_SPEED_WINDOW = 40  # progress events, about ten seconds


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {'undefined' if value is None else f'{value:.4f}'}" for name, value in metrics.items())


def _upload(local: Path, remote: Location) -> None:
    for file in local.iterdir():
        (remote / file.name).write(file.read_bytes())


class Monitor(ExitStack):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._board_folder = RunFolder.of(config).root / "tensorboard" if config.run.tensorboard else None
        self._board: Any = None
        self._recent: list[Event] = []
        console = Console(stderr=True)
        columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=1)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self.enter_context(self._bar)
        return self

    def emit(self, event: Event) -> None:
        if event["kind"] == "note":
            self._recent.clear()
            say(event["text"])
        elif event["kind"] == "progress":
            self._recent = [*self._recent[-_SPEED_WINDOW:], event]
            self._bar.update(self._task, completed=event["done"], description=self._status())
        else:
            self._show_line(event["line"])

    def _show_line(self, line: Line) -> None:
        values = {name: value for name, value in line.items() if name not in ("step", "epoch")}
        if "loss" not in values:
            say(f"step {line['step']}  validation  {format_metrics(values)}")
        elif self._bar.disable:
            say(self._status(line["rows_per_second"]))
        if self._board_folder:
            self._board = self._board or self._open_board(self._board_folder, line["step"])
            for name, value in values.items():
                if value is not None:
                    self._board.add_scalar(f"{'train' if 'loss' in values else 'valid'}/{name}", value, line["step"])

    def _status(self, speed: float | None = None) -> str:
        first, last = self._recent[0], self._recent[-1]
        parts = [f"step {last['step']}", f"epoch {last['epoch']:.2f}", format_metrics({"loss": last["loss"]})]
        seconds = last["time"] - first["time"]
        if speed or seconds > 0:
            parts.append(f"{speed or (last['rows'] - first['rows']) / seconds:,.0f} rows/s")
        if last["done"] > first["done"]:
            left = seconds * max(0, 1 - last["done"]) / (last["done"] - first["done"])
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def _open_board(self, folder: Location, first_step: int) -> Any:
        from tensorboardX import SummaryWriter

        path = folder.path
        if not folder.is_local:
            path = self.enter_context(tempfile.TemporaryDirectory())
            self.callback(_upload, Path(path), folder)
        # purge_step hides what an earlier start logged for the steps that are now taken again.
        return self.enter_context(SummaryWriter(path, purge_step=first_step, flush_secs=10))
