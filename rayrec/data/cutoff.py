"""Finding the time from which `last:1d` or `last:10%` holds rows out, in one pass and with bounded memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from rayrec.data.config import Holdout
from rayrec.data.holdout import SECONDS_PER_DAY
from rayrec.data.ids.vocabulary import Accumulator
from rayrec.data.passes import EncodedChunk, map_chunks
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import TIME
from rayrec.data.source import Source
from rayrec.errors import UserError

MAX_BINS = 2**17
_FINEST_BIN = 2.0**-22  # seconds, which keeps microseconds apart


@dataclass(frozen=True)
class TimeHistogram:
    """The rows' times, in bins that are as narrow as MAX_BINS allows. It does not depend on the order of the rows."""

    width: float
    firsts: np.ndarray
    """The earliest time in each bin that has rows, ascending."""
    lasts: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, times: np.ndarray) -> "TimeHistogram":
        return cls.merged([cls(_FINEST_BIN, times, times, np.ones(len(times), np.int64))])

    @classmethod
    def merged(cls, parts: Sequence["TimeHistogram"]) -> "TimeHistogram":
        width = max(part.width for part in parts)
        firsts = np.concatenate([part.firsts for part in parts])
        order = firsts.argsort()
        firsts = firsts[order]
        while len(starts := np.flatnonzero(np.diff(np.floor(firsts / width), prepend=-np.inf))) > MAX_BINS:
            width *= 2
        lasts = np.maximum.reduceat(np.concatenate([part.lasts for part in parts])[order], starts)
        counts = np.add.reduceat(np.concatenate([part.counts for part in parts])[order], starts)
        return cls(width, firsts[starts], lasts, counts)

    def __len__(self) -> int:
        return len(self.counts)

    def cutoff(self, holdout: Holdout) -> float | None:
        """The first time that `holdout` takes, or None if it would leave nothing. Rows of one time stay together."""
        if holdout.days:
            # The time exactly a day before the last is trained on: among whole dates, last:1d is the last date.
            latest_trained = self.lasts[-1] - round(holdout.days * SECONDS_PER_DAY, 6)
            if latest_trained < self.firsts[0]:
                return None
            first_bin = min(np.searchsorted(self.lasts, latest_trained, "right"), len(self) - 1)
            if self.firsts[first_bin] > latest_trained:
                return float(self.firsts[first_bin])
            return float(latest_trained + 1e-6)  # within a wide bin, where the next time is not known
        if len(self) < 2:
            return None
        rows_before = np.cumsum(self.counts[:-1])
        wanted = self.counts.sum() * (1 - holdout.percent / 100)
        return float(self.firsts[1 + np.abs(rows_before - wanted).argmin()])


def find_cutoff(source: Source, rejects: Rejects, run: RunWork) -> float:
    """The cutoff of the source's `last:` hold-out, from the TIME of all its good rows."""
    assert source.selection.holdout
    return cutoff_of(source.selection.holdout, map_chunks(_histogram_of, [source], rejects, run), source.name)


def cutoff_of(holdout: Holdout, parts: Iterable[TimeHistogram], name: str) -> float:
    """The cutoff for the times of the input `name`. Raises UserError if it would leave nothing to train on."""
    accumulator = Accumulator(TimeHistogram.merged)
    accumulator.add(TimeHistogram.of(np.zeros(0)))
    for part in parts:
        accumulator.add(part)
    times = accumulator.total()
    if not len(times):
        raise UserError(f"{name} holds no usable rows.")
    cutoff = times.cutoff(holdout)
    if cutoff is None:
        raise UserError(
            f"data.valid={holdout} leaves nothing of {name} to train on: its times run from "
            f"{time_text(times.firsts[0])} to {time_text(times.lasts[-1])}. Hold out less, as in last:10% or "
            "random:10%, or check features.time."
        )
    return cutoff


def time_text(seconds: float) -> str:
    """A time in UTC, as `data.valid=after:` reads it."""
    try:
        return (datetime(1970, 1, 1) + timedelta(seconds=float(seconds))).isoformat()
    except OverflowError:  # past the year 9999
        return f"{seconds:.0f}"


def _histogram_of(chunk: EncodedChunk) -> TimeHistogram:
    return TimeHistogram.of(chunk.rows[TIME])
