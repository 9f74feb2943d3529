"""A model's profile as it is stored: shares of rows for each feature, and no row's own values."""

import base64
import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.errors import UserError

VERSION = 1
Measure = Literal["missing", "unseen", "values", "familiar"]
"""What is counted. `values` are the numbers below each cut, or the rows of each common id."""


class Shares(NamedTuple):
    """The shares of some rows that have each of a few properties."""

    shares: list[float]
    rows: float
    """How many independent rows they are worth, which is fewer than there were if rows came in clumps."""


Counts = dict[Measure, Shares]


@dataclass(frozen=True)
class IdSet:
    """A set of slots, as compressed bits. An id's slot is its encoded number modulo `size`."""

    size: int
    bits: str

    @classmethod
    def of(cls, is_member: np.ndarray) -> Self:
        return cls(len(is_member), base64.b64encode(zlib.compress(np.packbits(is_member).tobytes(), 1)).decode())

    @cached_property
    def is_member(self) -> np.ndarray:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        return np.unpackbits(packed, count=self.size).view(bool)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        return self.is_member[ids % self.size]


class FeatureProfile(BaseModel):
    """What is known of one feature or score."""

    cuts: list[float] = []
    """For numbers: encoded values that lie between those of the rows, at about even shares."""
    typical: float | None = None
    """For numbers: their median size in the user's units, to three digits."""
    seen: IdSet | None = None
    """For ids without a vocabulary: those of the profiled rows."""
    familiar: IdSet | None = None
    """For ids: the most frequent ones, which make up about half of the rows."""
    common: list[int] = []
    """For ids: the slots of the few that each make up a sizeable share."""
    is_diverse: bool = False
    """Whether two rows rarely have the same value by chance, so that repeats are a sign of a clump."""
    clump: float = 1
    """How many of the training rows were worth one independent row."""
    likeness: float | None = None
    """How alike neighbouring training rows were, from 0 to 1. None if no feature came in clumps."""
    baselines: list[Counts] = []
    """The counts of the training rows, and then those of any validation rows. Drift is a departure from all of them."""


class Profile(BaseModel):
    """The features and scores of a sample of rows."""

    version: int = VERSION
    rows: int
    features: dict[str, FeatureProfile]
    """By `Watched.name`."""
    scores: dict[str, FeatureProfile] = {}
    """By output column."""
    scores_are_held_out: bool = False
    """Whether scores were also measured on rows that were not trained on, and so show what fresh rows get."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


def stored_profile(snapshot: Snapshot) -> Profile | None:
    """The profile of a model, or None if it has none. Raises UserError if it is damaged or of a later version."""
    content = snapshot.read_profile()
    if content is None:
        return None
    fields = json.loads(content)
    if fields["version"] != VERSION:
        raise UserError(
            f"The profile in {snapshot.folder} has version {fields['version']}, and this rayrec reads {VERSION}. "
            "Upgrade rayrec."
        )
    return Profile.model_validate(fields)


def usable_profile(snapshot: Snapshot) -> Profile | None:
    """As `stored_profile`, for scoring, which goes on without a profile that it cannot read."""
    try:
        return stored_profile(snapshot)
    except UserError:
        return None
