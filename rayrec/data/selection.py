"""Which of a source's rows an epoch uses: its side of a validation split, a sample, and fewer negatives."""

from dataclasses import dataclass

import numpy as np

from rayrec.data.config import Holdout
from rayrec.data.rows import Rows, count_rows, take_rows

Place = tuple[int, int, int]
"""A chunk's input, its split of that, and its number in the split. Draws go by it, so equal rows are drawn apart."""


@dataclass(frozen=True)
class Selection:
    holdout: Holdout | None = None
    held_out: bool = False  # which side of it
    sample: float = 1
    keep_negatives: float = 1
    weighted: bool = False  # gives a `weight` in any case, to match the other sources of a mix
    seed: int = 0

    def on_its_side(self, rows: Rows, place: Place) -> np.ndarray:
        if self.holdout is None:
            return np.ones(count_rows(rows), bool)
        if self.holdout.after is not None:
            return (rows["time"] >= self.holdout.after) == self.held_out
        lots = np.random.default_rng([self.holdout.seed, *place, 1]).random(count_rows(rows))
        return (lots < self.holdout.percent / 100) == self.held_out

    def apply(self, rows: Rows, place: Place, epoch: int) -> Rows:
        if self == Selection(seed=self.seed):
            return rows
        chances = np.where(rows["label"] == 0, self.keep_negatives, 1)
        lots = np.random.default_rng([self.seed, *place, 2, epoch]).random(len(chances))
        chosen = np.flatnonzero(self.on_its_side(rows, place) & (lots < self.sample * chances))
        if self.weighted:  # each kept negative stands for the dropped ones, so scores stay calibrated
            rows = rows | {"weight": (rows.get("weight", 1) / chances).astype(np.float32)}
        return take_rows({name: array for name, array in rows.items() if name != "time"}, chosen)
