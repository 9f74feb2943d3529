"""A session model from padded item numbers to its top items."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.rows import Rows
from rayrec.inference.model import Model
from rayrec.models.session import SessionModel
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.export import TOLERANCE, Arrays, Graph, padded
from rayrec.tasks.session.task import DEFAULT_TOP_K, SessionTask


class SessionGraph(Graph):
    def __init__(self, model: Model, top_k: int | None) -> None:
        super().__init__()
        assert isinstance(model.task, SessionTask) and isinstance(model.network.model, SessionModel)
        self.original, self.features, self.vocabulary = model, model.task.features, model.task.vocabulary
        self.dense_part, self.k = model.network.model, min(top_k or DEFAULT_TOP_K, len(self.vocabulary))
        self.axes, self.outputs = {"clicks": ["rows", "length"]}, ["items", "scores"]
        self.shares = torch.from_numpy(self.vocabulary.clicks / self.vocabulary.clicks.sum()).float()

    def forward(self, given: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        clicks = given["clicks"]
        known = (clicks >= 0).long()
        ages = known.sum(1, keepdim=True) - known.cumsum(1)
        counted = (clicks >= 0) & (ages < self.features.max_length)
        sessions = self.dense_part.forward_padded(clicks.clamp(min=0), torch.where(counted, ages, -1))
        chances = (sessions @ self.dense_part.item_vectors().T).softmax(1)
        scores, items = torch.where(known.sum(1, keepdim=True) > 0, chances, self.shares).topk(self.k)
        return items, scores

    def inputs(self, rows: Rows) -> Arrays:
        return {"clicks": padded(rows["seen"].values, rows["seen"].lengths, -1)}

    def made_up_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Sessions go back and forth among a few items, and some are too long."""
        lengths = random.choice([0, 1, 2, 3, 5, 8, self.features.max_length + 3], count)
        numbers = [random.choice(random.integers(len(self.vocabulary), size=2 + size // 2), size) for size in lengths]
        sessions = pa.array([self.vocabulary.items.take(each).to_pylist() for each in numbers], pa.list_(pa.string()))
        return self.original.encoder.encode(pa.table({self.features.items: sessions}))[0]

    def agrees(self, rows: Rows, outputs: Arrays) -> bool:
        """Items with all but equal scores may change places, even across the cut."""
        expected = self.original.predict_rows(rows, PredictOptions(self.k)).to_pylist()
        for row, numbers, scores in zip(expected, outputs["items"], outputs["scores"], strict=True):
            by_item = dict(zip(row["items"], row["scores"], strict=True))
            theirs = [by_item.get(item, row["scores"][-1]) for item in self.vocabulary.own_ids(numbers).to_pylist()]
            if not np.allclose([scores, scores], [row["scores"], theirs], **TOLERANCE):
                return False
        return True

    def spec(self) -> dict[str, Any]:
        return {
            "max_length": self.features.max_length,
            "top_k": self.k,
            "spelling": self.features.spelling,
            "items": self.vocabulary.items.to_pylist(),
            "own_spellings": dict(self.vocabulary.spellings),
        }
