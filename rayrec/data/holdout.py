"""Deciding which training rows are held out for validation.

`random:` draws each row by itself. `after:` and `last:` both hold out the rows from some time on: `after:` names
that time. For `last:`, `with_cutoff` finds it among the times of sessions, and `cutoff.py` among those of clicks.
"""

from collections.abc import Sequence

import numpy as np

from rayrec.data.config import Holdout
from rayrec.errors import UserError

SECONDS_PER_DAY = 86_400


def is_held_out(
    holdout: Holdout | None, num_rows: int, times: np.ndarray | None = None, place: Sequence[int] = ()
) -> np.ndarray:
    """For each row of a chunk, whether it validates. A cutoff needs the rows' `times`; `place` seeds random draws."""
    if holdout is None:
        return np.zeros(num_rows, bool)
    if holdout.after is not None:
        assert times is not None, f"{holdout} needs the times of the rows"
        return times >= holdout.after
    assert not holdout.is_latest, f"{holdout} must be given its cutoff first"
    draws = np.random.default_rng([holdout.seed, *place, 1]).random(num_rows)
    return draws < holdout.percent / 100


def with_cutoff(holdout: Holdout | None, times: np.ndarray, are_seconds: bool) -> Holdout | None:
    """A `last:` hold-out with its first time filled in as `after`, given the `times` of all rows.

    Unless they `are_seconds`, the times only put the rows in order. A number of days then holds out nothing.
    """
    if holdout is None or (holdout.days and not are_seconds):
        return None
    if holdout.days:
        cutoff = times.max() - holdout.days * SECONDS_PER_DAY
    else:
        num_trained = round(len(times) * (1 - holdout.percent / 100))
        cutoff = np.sort(times)[min(len(times) - 1, num_trained)]
    if cutoff <= times.min():
        span = f" The log spans {np.ptp(times) / SECONDS_PER_DAY:.1f} days." if are_seconds else ""
        raise UserError(f"data.valid={holdout} leaves nothing to train on.{span} Hold out less, as in last:10%.")
    return holdout._replace(after=float(cutoff))
