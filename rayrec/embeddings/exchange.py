"""The all-to-all exchanges of a lookup: keys go to their owners, vectors come back, and gradients go there again."""

from typing import NamedTuple

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.routing import Route, deduplicate
from rayrec.ops.gather_scatter import sum_by_index, take
from rayrec.ops.segments import Segments


class Delivery(NamedTuple):
    """The keys of one lookup, as they were sent to their owners and as this rank received them. All is on the host."""

    sent: Route
    received_counts: list[int]
    """How many keys each rank asked of this one."""
    keys: np.ndarray
    """The distinct keys that all ranks asked of this one."""
    received_inverse: np.ndarray | None
    """For each key as it was received, its place in `keys`. None with one rank."""

    @classmethod
    def of(cls, sent: Route, group: ProcessGroup) -> "Delivery":
        """Send the keys to their owners. It is a collective."""
        received_counts = group.all_to_all_counts(sent.counts)
        if group.size == 1:
            return cls(sent, received_counts, sent.keys, None)
        received = deduplicate(group.all_to_all(torch.from_numpy(sent.keys), sent.counts, received_counts).numpy())
        return cls(sent, received_counts, received.keys, received.inverse)

    def count_at_owners(self, places: np.ndarray, group: ProcessGroup) -> np.ndarray:
        """How often each of `keys` occurs among all ranks' `places` in their `sent.keys`."""
        counts = np.bincount(places.ravel(), minlength=len(self.sent.keys))
        if self.received_inverse is None:
            return counts
        received = group.all_to_all(torch.from_numpy(counts), self.sent.counts, self.received_counts)
        return np.bincount(self.received_inverse.ravel(), received.numpy()).astype(np.int64)


class Exchange(NamedTuple):
    """The paths of a Delivery, along which values on the device can travel."""

    group: ProcessGroup
    sent: Route
    received_counts: list[int]
    keys: np.ndarray
    received_inverse: torch.Tensor | None
    received_segments: Segments | None

    def to_senders(self, values: torch.Tensor) -> torch.Tensor:
        """Answer the senders: `values` has a row for each of `keys`, the result one for each of `sent.keys`."""
        values = self.group.to_device(values)
        if self.received_inverse is None:
            return values
        return self.group.all_to_all(take(values, self.received_inverse[:, 0]), self.received_counts, self.sent.counts)

    def sum_at_owners(self, values: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks: `values` has a row for each of `sent.keys`, the result one for each of `keys`."""
        if self.received_inverse is None:
            return values
        received = self.group.all_to_all(values, self.sent.counts, self.received_counts)
        return sum_by_index(received[:, None], self.received_inverse, len(self.keys), self.received_segments)
