"""A session model's encoded rows as tensors."""

from typing import NamedTuple

import numpy as np
import torch

from rayrec.data.rows import Rows
from rayrec.embeddings.initial_values import initial_values
from rayrec.models.session import Clicks
from rayrec.tasks.base import StepSeed
from rayrec.tasks.catalogue.softmax import Candidates
from rayrec.tasks.session.items import WantedItems


class SessionBatch(NamedTuple):
    """Sessions with the items that follow them."""

    clicks: Clicks
    items: WantedItems
    """Each item that the step reads, once."""
    click_places: torch.Tensor
    """The place of each click among `items`."""
    candidate_places: torch.Tensor | None
    """Likewise for the targets and then the negatives. None if the softmax is over all items."""
    candidates: Candidates
    num_targets: int


def collate_clicks(rows: Rows, wanted: np.ndarray | None = None) -> Clicks:
    """A model's input, for predicting the next item after the `wanted` clicks; by default after each row's last."""
    clicks = rows["clicks"]
    if wanted is None:
        wanted = clicks.offsets[1:] - 1
    positions = clicks.positions()

    def optional(name: str) -> torch.Tensor | None:
        return torch.from_numpy(rows[name].values) if name in rows else None

    return Clicks(
        items=torch.from_numpy(clicks.values.astype(np.int64)),
        sessions=torch.from_numpy(clicks.row_numbers()),
        positions=torch.from_numpy(positions),
        wanted=torch.from_numpy(wanted),
        nodes=optional("nodes"),
        edge_weights=optional("edge_weights"),
        num_pairs=int(positions[wanted].sum()) + len(wanted),
        offsets=torch.from_numpy(clicks.offsets),
        longest=int(clicks.lengths.max(initial=1)),
        gaps=optional("gaps"),
        types=optional("types"),
    )


def later_targets(rows: Rows, chance: float, seed: StepSeed) -> np.ndarray:
    """A causal model's `targets`, some replaced by later ones of their row. See `model.look_ahead`.

    The draws are hashes of the step and of the clicks at hand, so they do not depend on the rank that has the row.
    """
    targets = rows["targets"]
    num_later = np.repeat(targets.lengths, targets.lengths) - 1 - targets.positions()
    keys = (rows["clicks"].values.astype(np.int64) << 32) + targets.values + (num_later << 53)
    whether, how_far = (1 - initial_values(*seed, keys, 2, 1).T) / 2  # uniform in (0, 1]
    skipped = np.where(whether <= chance, 1 - np.log2(how_far), 0).astype(np.int64)
    return targets.values[np.arange(len(keys)) + np.where(skipped <= num_later, skipped, 0)]


def clicks_so_far(clicks: Clicks) -> torch.Tensor:
    """For each wanted click, its own index and those of its session's earlier ones, [wanted, longest]. Some repeat."""
    distances = torch.arange(clicks.longest, device=clicks.wanted.device)
    return clicks.wanted[:, None] - distances.minimum(clicks.positions[clicks.wanted, None])
