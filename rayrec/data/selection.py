"""Which of a source's rows an epoch uses: its side of a hold-out, a random sample, and fewer negatives."""

from dataclasses import dataclass, replace

import numpy as np

from rayrec.data.config import Holdout
from rayrec.data.holdout import is_held_out
from rayrec.data.rows import TIME, WEIGHT, Rows, count_rows, take_rows

Place = tuple[int, int, int]
"""Where a chunk lies: its input in the source, its split in that input, and its number in that split.

Random draws are seeded with it, so they do not depend on who reads the chunk, and equal rows are drawn independently.
"""


@dataclass(frozen=True)
class Selection:
    """A filter on encoded rows. It is applied after the cache, so each epoch can draw afresh. The default keeps all."""

    holdout: Holdout | None = None
    held_out: bool = False
    """Whether the held-out rows are kept, or all the others."""
    sample: float = 1
    """The probability that a row is kept."""
    keep_negatives: float = 1
    """A further factor on that probability, for rows whose `label` array is 0."""
    label: str | None = None
    """The name of the array that tells negatives from positives. Without one, no row is a negative."""
    weighted: bool = False
    """Whether rows get a WEIGHT that makes up for dropped negatives. If one source of a mix needs it, all do."""
    seed: int = 0

    def with_cutoff(self, cutoff: float) -> "Selection":
        """This selection with the first time that its `last:` hold-out takes, if it has one."""
        if self.holdout is None or not self.holdout.is_latest:
            return self
        return replace(self, holdout=self.holdout._replace(after=cutoff))

    def is_on_side(self, rows: Rows, place: Place) -> np.ndarray:
        """For each row of a chunk, whether it is on this selection's side of the hold-out."""
        if self.holdout is None:
            return np.ones(count_rows(rows), bool)
        return is_held_out(self.holdout, count_rows(rows), rows.get(TIME), place) == self.held_out

    def apply(self, rows: Rows, place: Place, epoch: int) -> Rows:
        """The rows of a chunk that `epoch` uses, without the TIME that served to split them."""
        if self.holdout is None and self.sample == 1 and self.keep_negatives == 1 and not self.weighted:
            return rows
        keep_rates = np.ones(count_rows(rows))
        if self.label:
            keep_rates[rows[self.label] == 0] = self.keep_negatives
        draws = np.random.default_rng([self.seed, *place, 2, epoch]).random(len(keep_rates))
        chosen = np.flatnonzero(self.is_on_side(rows, place) & (draws < self.sample * keep_rates))
        if self.weighted:  # each kept negative stands for the dropped ones, so scores stay calibrated
            rows = rows | {WEIGHT: (rows.get(WEIGHT, 1) / keep_rates).astype(np.float32)}
        return take_rows({name: array for name, array in rows.items() if name != TIME}, chosen)
