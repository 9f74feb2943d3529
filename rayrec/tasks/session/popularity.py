"""What a session model recommends for a session that has no known click."""

from typing import NamedTuple

import numpy as np


class PopularItems(NamedTuple):
    """The most clicked items of training, the first being the most clicked."""

    items: np.ndarray
    scores: np.ndarray
    """Each item's share of all clicks."""

    @classmethod
    def of(cls, clicks: np.ndarray, k: int) -> "PopularItems":
        """The top `k`, where `clicks` counts the clicks of each item."""
        items = np.argsort(-clicks, kind="stable")[:k]
        return cls(items, (clicks[items] / clicks.sum()).astype(np.float32))
