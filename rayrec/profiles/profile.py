"""A model's profile as it is stored: shares of rows for each feature, and no row's own values."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.errors import UserError
from rayrec.tasks.watched import Watched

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

    @cached_property
    def share(self) -> float:
        """The share of the slots that are in the set."""
        return np.count_nonzero(self.is_member) / self.size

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
    """The counts of the training rows, and then those of any validation rows. Drift is a departure from all."""

    @property
    def free_share(self) -> float:
        """The share of new ids that show as unseen. The others are hashed to the slot of one that was seen."""
        return 1 - self.seen.share if self.seen else 1


class Profile(BaseModel):
    """The features and scores of a sample of rows."""

    version: int = VERSION
    rows: int
    features: dict[str, FeatureProfile]
    """By `Watched.key`."""
    scores: dict[str, FeatureProfile] = {}
    """By output column."""
    scores_are_held_out: bool = False
    """Whether scores were also measured on rows that were not trained on, and so show what fresh rows get."""

    def by_name(self, features: Sequence[Watched]) -> dict[str, FeatureProfile]:
        """The profiles of those `features` that have one, by their present names."""
        return {feature.name: self.features[feature.key] for feature in features if feature.key in self.features}

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """The inverse of `to_bytes`. Raises UserError for a profile of a later version."""
        fields = json.loads(content)
        if fields["version"] != VERSION:
            raise UserError(
                f"The model's profile has version {fields['version']}, and this rayrec reads {VERSION}. Upgrade rayrec."
            )
        return cls.model_validate(fields)


def usable_profile(snapshot: Snapshot) -> Profile | None:
    """The profile of a model, for scoring, which goes on without one that is absent, damaged or of a later version."""
    try:
        content = snapshot.read_profile()
        return Profile.from_bytes(content) if content else None
    except UserError:
        return None
