"""What a sample says of the whole: distinct ids, their collisions, and whether a column gives the label away."""

import math
from dataclasses import dataclass

import numpy as np

from rayrec.tasks.click.metrics import auc

LEAK_AUC = 0.98


@dataclass(frozen=True)
class Diversity:
    """Fisher's gamma-Poisson model (Fisher, Corbet and Williams, 1943), fitted to the ids met once, twice and thrice.

    It spans a fixed set of equally likely ids, a power law, and ids that never repeat.
    """

    seen: int
    met_once: int
    share_met_once: float  # of the cells
    exponent: float
    pace: float

    @classmethod
    def of(cls, keys: np.ndarray, pieces: np.ndarray) -> "Diversity":
        """An id counts once in each piece of the sample: in a file sorted by user, neighbours tell nothing new."""
        _, ids, cells = np.unique(keys, return_inverse=True, return_counts=True)
        span = int(pieces.max(initial=0)) + 1
        by_piece = np.bincount(np.unique(ids * span + pieces) // span) if len(np.unique(pieces)) >= 8 else cells
        once, twice, thrice = (int((by_piece == times).sum()) for times in (1, 2, 3))
        first, second = 2 * (twice + 1) / max(1, once), 3 * (thrice + 1) / (twice + 1)
        # Where counts are small, both err towards more ids, which costs only memory.
        first, doubt = first / (1 + (twice + 1) ** -0.5), second * math.sqrt(1 / (thrice + 1) + 1 / (twice + 1))
        pace = min(1, max(0.001, second - first + 2 * doubt))
        return cls(len(cells), once, cells[by_piece == 1].sum() / max(1, len(keys)), 1 - first / pace, pace)

    def distinct(self, growth: float) -> float:
        """In `growth` times as many rows."""
        span = math.log1p(self.pace * (growth - 1))
        integral = math.expm1(self.exponent * span) / self.exponent if self.exponent else span
        return self.seen + self.met_once * integral / self.pace

    def still_unseen(self, share: float, growth: float) -> float:
        """Of other rows, `share` have an id that the sample lacks. More rows cure that part which is due to chance."""
        cured = 1 - (1 + self.pace * (growth - 1)) ** (self.exponent - 1)
        return share - min(share, self.share_met_once) * cured


def colliding_share(distinct: float, table_rows: int) -> float:
    """Of ids that are hashed at random, those that share their row."""
    return 1 - (1 - 1 / table_rows) ** max(0, distinct - 1)


class LeakTest:
    """How well one column alone ranks rows that it was not fitted to. An id that never repeats scores a half."""

    def __init__(self, labels: np.ndarray, row_keys: np.ndarray) -> None:
        """Rows with equal `row_keys` are copies, and stay on one side, or any column would seem to know them."""
        self.labels, self.halves = labels, np.zeros(len(labels), bool)
        sizes = []
        for side in (labels, ~labels):
            distinct, numbers = np.unique(row_keys[side], return_inverse=True)
            self.halves[side] = numbers % 2
            sizes.append(int(side.sum()) if len(distinct) > 1 else 0)
        self.rarer = min(sizes)

    @property
    def is_possible(self) -> bool:
        return self.rarer >= 20 or (self.rarer >= 4 and len(self.labels) >= 50)

    def of_ids(self, keys: np.ndarray, rows: np.ndarray | None = None) -> float | None:
        """The AUC, if it is that of a leak. `rows` has the row of each key, where a cell holds several."""
        if not self.is_possible:
            return None
        rows = np.arange(len(keys)) if rows is None else rows
        distinct, ids = np.unique(keys, return_inverse=True)
        if self.rarer < 20 and len(distinct) > 2:
            return None
        slots, rate = 2 * ids + self.halves[rows], self.labels.mean()
        surplus = np.bincount(slots, self.labels[rows] - rate, 2 * len(distinct))
        leanings = (surplus / (np.bincount(slots, minlength=len(surplus)) + 1))[slots ^ 1]
        return self._verdict(auc(np.bincount(rows, leanings, len(self.labels)), self.labels))

    def of_numbers(self, values: np.ndarray) -> float | None:
        """By their order, or by their interval, with missing ones apart."""
        missing = np.isnan(values)
        if not self.is_possible or missing.all():
            return None
        ordered = auc(np.where(missing, -np.inf, values), self.labels) or 0.0
        bounds = np.quantile(values[~missing], np.linspace(0, 1, 33), method="lower")
        return self._verdict(max(ordered, 1 - ordered)) or self.of_ids(
            np.where(missing, -1, bounds.searchsorted(values))
        )

    def _verdict(self, found: float | None) -> float | None:
        return found if found is not None and found >= (LEAK_AUC if self.rarer >= 20 else 1) else None
