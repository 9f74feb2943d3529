"""What a sample says of the whole: distinct ids, their collisions, and whether a column gives the label away."""

import math
from dataclasses import dataclass

import numpy as np

from rayrec.tasks.click.metrics import auc

LEAK_AUC = 0.98
_ENOUGH_OF_EACH_LABEL = 20  # with fewer rows of a label, only a perfect ranking counts as a leak


@dataclass(frozen=True)
class Diversity:
    """An estimate of how the number of distinct ids grows with the number of rows.

    It is the gamma-Poisson model of Fisher, Corbet and Williams (1943), fitted to how many ids are met once, twice and
    three times. The model spans a fixed set of equally likely ids, a power law, and ids that never repeat.
    """

    seen: int  # distinct ids in the sample
    met_once: int
    share_met_once: float  # of the cells
    exponent: float  # of the growth: 1 if ids never repeat, and below 0 if their number is bounded
    pace: float  # the model's scale, from 0 to 1

    @classmethod
    def of(cls, keys: np.ndarray, chunks: np.ndarray) -> "Diversity":
        """Fit the model to the sampled `keys`, given the chunk of the sample that each is from.

        With enough chunks, an id counts once in each: in a file that is sorted by user, neighbours tell nothing new.
        """
        _, ids, num_cells = np.unique(keys, return_inverse=True, return_counts=True)
        sightings = num_cells
        if len(np.unique(chunks)) >= 8:
            num_chunks = int(chunks.max()) + 1
            sightings = np.bincount(np.unique(ids * num_chunks + chunks) // num_chunks)
        once, twice, thrice = (int((sightings == times).sum()) for times in (1, 2, 3))
        # In the model, (k + 1) n[k + 1] / n[k] is linear in k, where n[k] ids are met k times. The slope is the pace.
        first_ratio = 2 * (twice + 1) / max(1, once)
        second_ratio = 3 * (thrice + 1) / (twice + 1)
        # Where counts are small, both are moved towards more ids, which costs only memory.
        first_ratio /= 1 + (twice + 1) ** -0.5
        standard_error = second_ratio * math.sqrt(1 / (thrice + 1) + 1 / (twice + 1))
        pace = min(1, max(0.001, second_ratio - first_ratio + 2 * standard_error))
        share_met_once = num_cells[sightings == 1].sum() / max(1, len(keys))
        return cls(len(num_cells), once, share_met_once, 1 - first_ratio / pace, pace)

    def distinct(self, growth: float) -> float:
        """The expected number of distinct ids in `growth` times as many rows as the sample has."""
        span = math.log1p(self.pace * (growth - 1))
        integral = math.expm1(self.exponent * span) / self.exponent if self.exponent else span
        return self.seen + self.met_once * integral / self.pace

    def still_unseen(self, share: float, growth: float) -> float:
        """The share of other rows whose id would be missing even from `growth` times the sample.

        `share` of them have an id that the sample lacks. More rows cure only the part of that which is due to chance.
        """
        cured = 1 - (1 + self.pace * (growth - 1)) ** (self.exponent - 1)
        return share - min(share, self.share_met_once) * cured


def colliding_share(distinct: float, table_rows: int) -> float:
    """The expected share of ids that have their table row in common with another, when they are hashed at random."""
    return 1 - (1 - 1 / table_rows) ** max(0, distinct - 1)


class LeakTest:
    """Tests whether one column alone gives the label away, by how well it ranks rows that it was not fitted to.

    The rows are split into two halves, and each is scored by the other. An id that never repeats so gets an AUC of 0.5.
    """

    def __init__(self, labels: np.ndarray, row_keys: np.ndarray) -> None:
        """Rows with equal `row_keys` are copies, and go into the same half, or any column would seem to know them."""
        self.labels = labels
        self.halves = np.zeros(len(labels), bool)
        sizes = []
        for side in (labels, ~labels):
            distinct, numbers = np.unique(row_keys[side], return_inverse=True)
            self.halves[side] = numbers % 2
            sizes.append(int(side.sum()) if len(distinct) > 1 else 0)
        self._rarer_label_rows = min(sizes)

    @property
    def is_possible(self) -> bool:
        """Whether there are enough rows of both labels to tell a leak from chance."""
        return self._rarer_label_rows >= _ENOUGH_OF_EACH_LABEL or (
            self._rarer_label_rows >= 4 and len(self.labels) >= 50
        )

    def of_ids(self, keys: np.ndarray, rows: np.ndarray | None = None) -> float | None:
        """The AUC of a column of ids if it is a leak, or None. Where cells hold lists, `rows` has each key's row."""
        if not self.is_possible:
            return None
        rows = np.arange(len(keys)) if rows is None else rows
        distinct, ids = np.unique(keys, return_inverse=True)
        if self._rarer_label_rows < _ENOUGH_OF_EACH_LABEL and len(distinct) > 2:
            return None
        slots = 2 * ids + self.halves[rows]  # one for each id in each half
        excess_positives = np.bincount(slots, self.labels[rows] - self.labels.mean(), 2 * len(distinct))
        slot_scores = excess_positives / (np.bincount(slots, minlength=len(excess_positives)) + 1)
        scores_by_other_half = slot_scores[slots ^ 1]
        return self._if_leak(auc(np.bincount(rows, scores_by_other_half, len(self.labels)), self.labels))

    def of_numbers(self, values: np.ndarray) -> float | None:
        """The AUC of a column of numbers if their order, or else their quantile bucket, is a leak, or None."""
        missing = np.isnan(values)
        if not self.is_possible or missing.all():
            return None
        ordered = auc(np.where(missing, -np.inf, values), self.labels) or 0.0
        bounds = np.quantile(values[~missing], np.linspace(0, 1, 33), method="lower")
        buckets = np.where(missing, -1, bounds.searchsorted(values))
        return self._if_leak(max(ordered, 1 - ordered)) or self.of_ids(buckets)

    def _if_leak(self, score: float | None) -> float | None:
        threshold = LEAK_AUC if self._rarer_label_rows >= _ENOUGH_OF_EACH_LABEL else 1
        return score if score is not None and score >= threshold else None
