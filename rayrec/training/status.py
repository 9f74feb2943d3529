"""What a command is doing at the moment, on standard error.

On a terminal that is a line at the bottom, which is drawn again as it changes and is gone at the end. Elsewhere, each
thing that is waited for gets one plain line. A process has one standard error, and so one status.
"""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from rayrec.inspection.wording import one_line

TITLE_WIDTH = 12
_WIDEST = 120


@dataclass
class _Status:
    """The state of the display."""

    live: Live | None  # None without a terminal
    writes_lines: bool = False
    waiting_for: str = ""
    told: set[str] = field(default_factory=set)


_status: _Status | None = None


def say(text: str) -> None:
    """Print a message to stderr, which leaves stdout to the command's result."""
    if _status and _status.live:  # the terminal folds a long line, so that a command or a path can be copied whole
        _status.live.console.out(text, highlight=False)
    else:
        print(text, file=sys.stderr, flush=True)


def titled(title: str, text: str) -> str:
    """A line of a summary or a result, with its text in the second column."""
    return f"{title:<{TITLE_WIDTH - 1}} {one_line(text)}"


def columns_of(stream: IO[str]) -> int | None:
    """How long the lines on `stream` may be. None for a file or a pipe, in which no line is broken."""
    return min(Console(file=stream).width, _WIDEST) if stream.isatty() else None


def folded(line: str, stream: IO[str], indent: int = TITLE_WIDTH) -> str:
    """A line that is too long for the terminal of `stream`, broken into several. In a file or a pipe it stays one.

    The part after `indent` is broken between its entries, which two spaces separate, or else between its words.
    """
    columns = columns_of(stream)
    if columns is None:
        return line
    width = max(20, columns - indent)
    gap = "  " if "  " in line[indent:] else " "
    rows: list[str] = []
    for entry in line[indent:].split(gap):
        if rows and len(rows[-1] + gap + entry) <= width:
            rows[-1] += gap + entry
        else:
            rows += textwrap.wrap(entry, width, break_long_words=False, break_on_hyphens=False)
    return line[:indent] + f"\n{' ' * indent}".join(rows)


def say_folded(line: str, indent: int = TITLE_WIDTH) -> None:
    """As `say`, for a line that may be broken to fit a terminal."""
    say(folded(line, _status.live.console.file if _status and _status.live else sys.stderr, indent))


@contextmanager
def showing() -> Iterator[None]:
    """Show the status for the length of the block. Outside such a block, the other functions here show none."""
    global _status
    if _status:
        yield
        return
    console = Console(stderr=True)
    live = None
    with ExitStack() as stack:
        if console.is_terminal and not console.is_dumb_terminal:
            live = Live(console=console, refresh_per_second=4, transient=True, redirect_stdout=False)
            stack.enter_context(live)
        _status = _Status(live)
        try:
            yield
        finally:
            _status = None


def is_live() -> bool:
    """Whether the status is drawn on a terminal."""
    return bool(_status and _status.live)


def width() -> int:
    """The columns of the terminal."""
    return _status.live.console.width if _status and _status.live else _WIDEST


def begin_lines() -> None:
    """From now on, tell of waits without a terminal too. Until then a refusal is all that a script gets to read."""
    if _status:
        _status.writes_lines = True


def spinner(text: str, suffix: str = "") -> RenderableType:
    """The line that stands for a wait."""
    return Spinner("dots", Text(f"{text}...{suffix}"))


def waiting_for(text: str) -> None:
    """Show what the command is busy with, such as `Starting Ray`."""
    status = _status
    if status is None:
        return
    status.waiting_for = text
    if status.live:
        status.live.update(spinner(text))
    elif status.writes_lines and text not in status.told:
        status.told.add(text)
        say(f"{text}...")


def show_fraction(fraction_done: float) -> None:
    """Add to what the command is busy with how far it has come, if there is a terminal."""
    if _status:
        draw(spinner(_status.waiting_for, f" {fraction_done:.0%}"))


def draw(picture: RenderableType) -> None:
    """Show a bar or a table as the status, if there is a terminal."""
    if _status and _status.live:
        _status.live.update(picture)


def keep(picture: RenderableType) -> None:
    """Print the last state of a table above the status, where it stays, and empty the status."""
    if _status and _status.live:
        _status.live.update("", refresh=True)
        _status.live.console.print(picture)
