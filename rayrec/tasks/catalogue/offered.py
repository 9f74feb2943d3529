"""Which items may be offered: a caller's lists of allowed and of excluded items, as item numbers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

_MOST_SKIPPED = 1024  # a search looks this much deeper at most. A longer list is turned into one of allowed items
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class ItemSet:
    """Some of a catalogue's items. What searches derive from them is computed once."""

    numbers: np.ndarray = field(repr=False)
    """Distinct and ascending."""
    num_items: int
    """The size of the catalogue."""

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def bitmap(self) -> np.ndarray:
        """A bit for each item of the catalogue, the lowest of a byte first."""
        return np.packbits(self._mask(), bitorder="little")

    @cached_property
    def complement(self) -> "ItemSet":
        return ItemSet(np.flatnonzero(~self._mask()), self.num_items)

    def places_of(self, items: np.ndarray) -> np.ndarray:
        """The place of each of `items` in this set, which must not be empty, or -1 if it is not there."""
        places = self.numbers.searchsorted(items).clip(max=len(self) - 1)
        return np.where(self.numbers[places] == items, places, -1)

    def without(self, other: "ItemSet") -> "ItemSet":
        return ItemSet(self.numbers[~other._mask()[self.numbers]], self.num_items)

    def _mask(self) -> np.ndarray:
        mask = np.zeros(self.num_items, bool)
        mask[self.numbers] = True
        return mask


class Offered(NamedTuple):
    """The items that all the queries of a call may be offered."""

    allowed: ItemSet | None = None
    """The items to search, if not all."""
    skipped: np.ndarray = _NONE
    """A few that are to be dropped from what is found. That needs no work in proportion to the catalogue."""

    @classmethod
    def of(cls, allowed: ItemSet | None, excluded: ItemSet | None) -> "Offered":
        if excluded is None:
            return cls(allowed)
        if len(excluded) <= _MOST_SKIPPED:
            return cls(allowed, excluded.numbers)
        return cls(excluded.complement if allowed is None else allowed.without(excluded))
