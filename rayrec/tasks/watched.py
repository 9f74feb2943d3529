"""What a task tells the check for drift: where each feature lies in encoded rows, and which rows to profile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from rayrec.data.source import Source


@dataclass(frozen=True)
class Watched:
    """One feature of encoded rows. Its array has a value for each row or, if it is Ragged, a list of them."""

    name: str
    """What the user calls it, which is usually its column."""
    kind: Literal["number", "id", "length", "score"]
    """A `length` is that of the lists in the array."""
    array: str
    place: int | None = None
    """Its place along the second axis of the values, if they have one."""
    missing: float | None = None
    """The value that an empty cell is encoded as. An empty list is always missing."""
    missing_flag: int | None = None
    """Instead of `missing`, the place of a flag in the same array."""
    unknown: int | None = None
    """The id that a vocabulary gives to all that it lacks. A hashed field has none."""
    num_ids: int | None = None
    """How many different ids there can be, if that is bounded."""
    dropped: str | None = None
    """An array that counts the unknown ids which the encoder left out of each list."""
    start_marks: int = 0
    end_marks: int = 0
    """How many values at the start and at the end of every list are the encoder's own."""
    is_detail: bool = False
    """Whether its lists describe the ids of another feature. An empty one is then not missing, but left out."""
    new_share: float | None = None
    """The share of ids that are unknown in fresh rows but not in the training rows, if the task can work it out."""
    only_unseen: bool = False
    """Whether nothing else of it is compared, since the rows of training and of scoring hold it in different ways."""
    unscaled: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns encoded numbers back into the user's units."""
    role: str | None = None
    """Its name in a profile, if its column may be called otherwise when scoring."""

    @property
    def key(self) -> str:
        """Its name in a profile."""
        return self.role or self.name


class ProfiledSources(NamedTuple):
    """The rows that a profile is made of. Their encoders give the arrays that `TaskInputs.watched` names."""

    trained: Source
    held_out: Source | None
    """Rows like those that the model will meet, among which some ids are unknown."""


def rarest_share(counts: np.ndarray, least_count: int = 1) -> float:
    """The share of fresh ids that a vocabulary lacks, given how often training met each id (Good and Turing).

    They are the ids that would be under `least_count`, and so out of the vocabulary, if one occurrence were left out.
    """
    return float(counts[counts <= least_count].sum() / max(1, counts.sum()))
