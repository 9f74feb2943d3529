"""Where the work that reads a source runs: here, or as the caller arranges."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rayrec.data.preparation import Work, run_here
from rayrec.data.source import Source

Runner = Callable[[Sequence[Work], Source], Iterator[Any]]
"""Runs the work that reads a source, and yields its results in order."""


def in_this_process(work: Sequence[Work], source: Source) -> Iterator[Any]:
    return run_here(work)
