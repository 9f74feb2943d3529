"""The export graph of a session model: from padded item numbers to its top items."""

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.rows import Rows
from rayrec.models.session import SessionModel
from rayrec.tasks.export import Arrays, Graph, Tensors, are_close, padded
from rayrec.tasks.network import Network
from rayrec.tasks.session.inputs import SessionInputs
from rayrec.tasks.session.popularity import PopularItems


class SessionGraph(Graph):
    """Takes `clicks`, where -1 is padding or an unknown item, and gives the top `k` `items` with their `scores`."""

    dense_part: SessionModel

    def __init__(self, network: Network, inputs: SessionInputs, k: int) -> None:
        super().__init__(network)
        self.features = inputs.features
        self.vocabulary = inputs.vocabulary
        self.encoder = inputs.encoder("predict")
        self.k = k
        self.axes = {"clicks": ["rows", "length"]}
        self.outputs = ["items", "scores"]
        self.popular_items, self.popular_scores = map(torch.tensor, PopularItems.of(self.vocabulary.clicks, k))

    def forward(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        clicks = given["clicks"]
        is_known = (clicks >= 0).long()
        num_known = is_known.sum(1, keepdim=True)
        ages = num_known - is_known.cumsum(1)
        is_counted = (clicks >= 0) & (ages < self.features.max_length)
        sessions = self.dense_part.forward_padded(clicks.clamp(min=0), torch.where(is_counted, ages, -1))
        scores, items = (sessions @ self.dense_part.item_vectors().T).softmax(1).topk(self.k)
        return (
            torch.where(num_known > 0, items, self.popular_items),
            torch.where(num_known > 0, scores, self.popular_scores),
        )

    def inputs(self, rows: Rows) -> Arrays:
        return {"clicks": padded(rows["seen"].values, rows["seen"].lengths, -1)}

    def example_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Sessions that go back and forth among a few items. Some are empty, and some too long."""
        sessions = []
        for length in random.choice([0, 1, 2, 3, 5, 8, self.features.max_length + 3], count):
            numbers = random.choice(random.integers(len(self.vocabulary), size=2 + length // 2), length)
            sessions.append(self.vocabulary.items.take(numbers).to_pylist())
        return self.encoder.encode(pa.table({self.features.items: pa.array(sessions, pa.list_(pa.string()))}))[0]

    def agrees(self, outputs: Arrays, predicted: pa.Table) -> bool:
        """Whether the recommendations agree. Items with nearly equal scores may change places, even across the cut."""
        for row, numbers, scores in zip(predicted.to_pylist(), outputs["items"], outputs["scores"], strict=True):
            score_of = dict(zip(row["items"], row["scores"], strict=True))
            items = self.vocabulary.original_ids(numbers).to_pylist()
            by_item = np.array([score_of.get(item, row["scores"][-1]) for item in items])
            if not (are_close(scores, row["scores"]) and are_close(scores, by_item)):
                return False
        return True

    def spec(self) -> dict[str, object]:
        return {
            "max_length": self.features.max_length,
            "top_k": self.k,
            "spelling": self.features.spelling,
            "items": self.vocabulary.items.to_pylist(),
            "own_spellings": dict(self.vocabulary.spellings),
        }
