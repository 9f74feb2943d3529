"""The users and the items that a model knows. They are its fitted state, and so are stored with its weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayrec.data.ids.vocabulary import IdVocabulary
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, as_plain_arrays, from_plain_arrays
from rayrec.tasks.catalogue.search import are_among
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.tasks.retrieval.towers import part_of, under

UNKNOWN = -1
"""The number of a user or an item that the model does not know."""


def item_sets(rows: np.ndarray, items: np.ndarray, num_rows: int) -> Ragged:
    """For each row, its distinct items in ascending order, given pairs in any order. UNKNOWN items are left out."""
    pairs = np.sort(((rows.astype(np.int64) << 32) + items)[items != UNKNOWN])
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]  # np.unique hashes, which takes ten times as long
    return Ragged.of_lengths(np.bincount(pairs >> 32, minlength=num_rows), (pairs & 0xFFFFFFFF).astype(np.int32))


def united(*lists: Ragged) -> Ragged:
    """For each row, the items that any of the `lists` has in it, as `item_sets` gives them."""
    rows = np.concatenate([part.row_numbers() for part in lists])
    return item_sets(rows, np.concatenate([part.values for part in lists]), len(lists[0]))


def filtered(lists: Ragged, is_kept: np.ndarray) -> Ragged:
    """The lists with only those values that `is_kept` marks."""
    return Ragged(np.append(0, np.cumsum(is_kept))[lists.offsets], lists.values[is_kept])


def no_items(num_rows: int) -> Ragged:
    return Ragged(np.zeros(num_rows + 1, np.int64), np.zeros(0, np.int32))


@dataclass(frozen=True)
class Items:
    """The catalogue. Those that were trained on come first. The others have only their features to go by."""

    vocabulary: Vocabulary
    """Their ids, and as `clicks` the number of users who had each in training."""
    features: Rows
    """What the item tower's encoder gave for each, or nothing if the tower has no features."""

    @classmethod
    def from_state(cls, state: FittedState) -> "Items":
        arrays = part_of("items", state)
        vocabulary = Vocabulary.from_arrays(arrays) if arrays else Vocabulary.empty()
        return cls(vocabulary, from_plain_arrays(part_of("item_features", state)))

    def to_state(self) -> FittedState:
        return under("items", self.vocabulary.to_arrays()) | under("item_features", as_plain_arrays(self.features))

    def __len__(self) -> int:
        return len(self.vocabulary)

    @cached_property
    def num_trained(self) -> int:
        return int(np.count_nonzero(self.vocabulary.clicks))


@dataclass(frozen=True)
class Users:
    """The users of `data.train`, numbered from 0, with their items."""

    keys: np.ndarray
    """A 64-bit key for the id of each. The ids themselves are not kept."""
    trained: Ragged
    """The items on which each was trained."""
    held_out: Ragged
    """Their other items, which validate the run. See `seen`."""

    @classmethod
    def from_state(cls, state: FittedState) -> "Users":
        arrays = from_plain_arrays(part_of("users", state))
        return cls(**arrays) if arrays else cls(np.zeros(0, np.int64), no_items(0), no_items(0))

    def to_state(self) -> FittedState:
        return under("users", as_plain_arrays({"keys": self.keys, "trained": self.trained, "held_out": self.held_out}))

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def index(self) -> IdVocabulary:
        return IdVocabulary(self.keys)

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        """The number of the user with each key, or UNKNOWN."""
        return self.index.find(keys) - 1

    def were_trained(self, users: np.ndarray) -> np.ndarray:
        starts, stops = _spans(self.trained, users)
        return stops > starts

    def seen(self, users: np.ndarray, targets: Ragged | None = None) -> Ragged:
        """The items of each of these users. An UNKNOWN one has none.

        A user who has a held-out item among their `targets` is being validated, and so has only those of training.
        """
        trained = Ragged.of_ranges(self.trained.values, *_spans(self.trained, users))
        held_out = Ragged.of_ranges(self.held_out.values, *_spans(self.held_out, users))
        if targets is not None:
            is_validated = filtered(targets, are_among(targets, held_out)).lengths > 0
            held_out = filtered(held_out, ~is_validated[held_out.row_numbers()])
        return united(trained, held_out)


def _spans(lists: Ragged, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the list of each user begins and ends. That of UNKNOWN is from 0 to 0."""
    return lists.offsets[users.clip(min=0)], lists.offsets[users + 1]
