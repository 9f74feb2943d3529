"""What a pass over files notices about the rows beside their scores."""

from dataclasses import dataclass, field

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.joins.unmatched import Unmatched
from rayrec.data.passes import EncodedChunk
from rayrec.data.rows import Purpose
from rayrec.profiles.lost import COMPARED_ROWS, LostFeatures
from rayrec.profiles.sampling import Sampler
from rayrec.tasks.base import Task


@dataclass
class Noticed:
    """Of some chunks: the count of the rows that side tables lack, and a bounded sample of the encoded rows."""

    unmatched: Unmatched = field(default_factory=Unmatched)
    sampler: Sampler = field(default_factory=lambda: Sampler(COMPARED_ROWS))

    @classmethod
    def of(cls, encoded: EncodedChunk, source_bytes: int, sample_rows: int = COMPARED_ROWS) -> "Noticed":
        """For one chunk of a source of `source_bytes`."""
        return cls(Unmatched.of(encoded.group.encoder, encoded), Sampler.of_chunk(encoded, source_bytes, sample_rows))

    def add(self, other: "Noticed") -> None:
        self.unmatched.add(other.unmatched)
        self.sampler.merge(other.sampler)

    def warn_of_lost_features(self, snapshot: Snapshot, task: Task, purpose: Purpose) -> None:
        if sample := self.sampler.sample():
            LostFeatures(snapshot, task.inputs.watched(purpose)).check(sample.rows)
