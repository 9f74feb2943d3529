"""A step's random choices: which of a user's items are targets, and which ids are hidden.

Each is a hash of the step's seed and of what it is about, and so is the same on whichever rank makes it.
"""

from typing import NamedTuple

import numpy as np

from rayrec.data.ids.hashing import combine_keys
from rayrec.data.ragged import Ragged
from rayrec.tasks.base import StepSeed
from rayrec.tasks.retrieval.known import filtered

MOST_ITEMS = 1000
"""A query's history is drawn from at most this many of the user's items, however many queries the user has."""
_STEPS = 2**30  # between 0 and 1


class StepDraws:
    """Numbers from 0 to 1 for one step."""

    def __init__(self, seed: StepSeed) -> None:
        self._seed = seed

    def of(self, purpose: str, *numbers: np.ndarray) -> np.ndarray:
        """One for each row of the `numbers`. Each `purpose` has its own."""
        seed = np.random.default_rng([*self._seed, *purpose.encode()]).integers(2**63)
        draws = np.empty(len(numbers[0]), np.int32)
        combine_keys(np.array(numbers, np.int64), int(seed), _STEPS, draws)
        return draws / _STEPS


class Divided(NamedTuple):
    """For each query, items of which none is in both lists."""

    history: Ragged
    targets: Ragged


def some_items(trained: Ragged, users: np.ndarray, draws: StepDraws) -> Ragged:
    """The items of each of the `users` or, if those are over MOST_ITEMS, that many in a run from a random one."""
    starts = trained.offsets[users]
    lengths = trained.offsets[users + 1] - starts
    taken = np.minimum(lengths, MOST_ITEMS)
    shifts = (draws.of("first item", users) * lengths).astype(np.int64) * (taken < lengths)
    lists = Ragged.of_lengths(taken, np.empty(taken.sum(), np.int32))
    rows = lists.row_numbers()
    return Ragged(lists.offsets, trained.values[starts[rows] + (shifts[rows] + lists.positions()) % lengths[rows]])


def divide(users: np.ndarray, seen: Ragged, own: Ragged, history_share: float, draws: StepDraws) -> Divided:
    """Draw a history from the items that each query's user has `seen`. The query's `own` other items are its targets.

    The own item with the highest draw is always a target, so that every query has one.
    """

    def draws_for(lists: Ragged) -> np.ndarray:
        return draws.of("history", users[lists.row_numbers()], lists.values)

    own_draws, rows = draws_for(own), own.row_numbers()
    highest = np.zeros(len(own))
    np.maximum.at(highest, rows, own_draws)
    targets = filtered(own, own_draws >= np.minimum(history_share, highest)[rows])
    seen_draws = draws_for(seen)
    return Divided(filtered(seen, (seen_draws < history_share) & (seen_draws != highest[seen.row_numbers()])), targets)
