"""Counting the rows whose key a side table lacks."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from rayrec.data.blocks import Encoded
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.joins.index import UNMATCHED
from rayrec.data.passes import chunks_of
from rayrec.data.rows import Encoder
from rayrec.data.source import Source

_WHOLE_BYTES = 2**28  # of a larger source, about this much is looked at
_SAMPLED_SPLITS = 128


@dataclass
class Unmatched:
    """How many rows were seen, and how many of them have no row in each side table."""

    num_rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, encoder: Encoder, encoded: Encoded, is_counted: np.ndarray | None = None) -> "Unmatched":
        """The counts for the good rows of a chunk, or for those that `is_counted` marks."""
        matches = encoder.matches(encoded.table) if isinstance(encoder, JoiningEncoder) else {}
        counted = np.ones(len(encoded.table), bool) if is_counted is None else is_counted
        counts = {name: int(((found == UNMATCHED) & counted).sum()) for name, found in matches.items()}
        return cls(int(counted.sum()), Counter(counts))

    def add(self, other: "Unmatched") -> None:
        self.num_rows += other.num_rows
        self.counts.update(other.counts)

    @property
    def shares(self) -> dict[str, float]:
        """By side table, the fraction of the rows that are unmatched."""
        return {name: count / self.num_rows for name, count in self.counts.items()} if self.num_rows else {}


def describe_share(join: str, share: float, rows: str = "the rows") -> str:
    """A sentence for the user about the unmatched rows of one join."""
    if not share:
        return f"The side table {join} has the keys of all {rows}."
    amount = "Under 0.1%" if share < 0.001 else f"{share:.1%}"
    return f"{amount} of {rows} have no match in the side table {join}, so its columns are missing for them."


def is_sampled(source: Source) -> bool:
    """Whether `count_unmatched` looks at only some of the source's rows."""
    return source.nbytes > _WHOLE_BYTES


def count_unmatched(source: Source) -> Unmatched:
    """Count on the source's side of its hold-out: all rows or, if there are many, some from evenly spread places."""
    groups = source.replace(seed=None).groups(0)
    max_chunks = None
    if is_sampled(source):
        splits = [split for group in groups for split in group.splits]
        chosen = np.unique(np.linspace(0, len(splits) - 1, _SAMPLED_SPLITS).astype(int))
        groups = [replace(groups[0], splits=[splits[number]]) for number in chosen]
        max_chunks = max(1, _WHOLE_BYTES // len(groups) // source.config.chunk_bytes)
    total = Unmatched()
    for group in groups:
        for pending in islice(chunks_of(group), max_chunks):
            encoded = pending.encode()
            total.add(Unmatched.of(source.encoder, encoded, source.selection.is_on_side(encoded.rows, encoded.place)))
    return total
