"""The export graph of a retrieval model: the user tower, and an exact search of the items' finished vectors."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import embedding, pad

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.models.retrieval.two_tower import TowerInputs
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.catalogue.export import item_table, top_items_agree
from rayrec.tasks.export import Arrays, Tensors, padded
from rayrec.tasks.features.fields import Fields
from rayrec.tasks.features.graph import FeatureGraph
from rayrec.tasks.network import Network
from rayrec.tasks.retrieval.known import UNKNOWN
from rayrec.tasks.retrieval.queries import HISTORY, USER
from rayrec.tasks.retrieval.towers import as_click_features, part_of, under
from rayrec.tasks.retrieval.vectors import feature_inputs

if TYPE_CHECKING:
    from rayrec.tasks.retrieval.task import RetrievalTask

_ITEM_VECTORS = "item_vectors"


class RetrievalGraph(FeatureGraph):
    """Gives the top `k` `items` with their `scores`, of those that are not `excluded`.

    Besides the user's features it takes `history` and, if users have vectors, `user`. Lists are padded with -1.
    """

    def __init__(self, network: Network, task: RetrievalTask, k: int) -> None:
        tables = task.user_tables
        features = as_click_features(task.features, "user")
        fields = tables.encoder.fields if tables.encoder else Fields(features, {})
        super().__init__(network, features, fields, tables.field_collection)
        self._collections = {
            spec.collection: self._collections[spec.collection] for spec in tables.specs if spec.collection
        }
        self.task = task
        self.catalogue = task.catalogue(network)
        self.k = k
        self.axes |= {"history": ["rows", "history_length"], "excluded": ["rows", "excluded_length"]}
        if tables.id_table:
            self.axes["user"] = ["rows"]
        self.outputs = ["items", "scores"]

    def forward(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        model, tables, items = self.task.model, self.task.user_tables, given[_ITEM_VECTORS]
        is_item = (given["history"] >= 0)[:, :, None]
        num_items = is_item.sum(1)
        history = (embedding(given["history"].clamp(min=0), items)[:, :, :-1] * is_item).sum(1)
        history = history * num_items.clamp(min=1).rsqrt() * bool(model.history_share)
        is_known = num_items * bool(model.history_share) > 0
        id_vectors = features = None
        if tables.id_table:
            has_id = given["user"][:, None] >= 0
            id_vectors = self.look_up(given, tables.id_table, given["user"].clamp(min=0)) * has_id
            is_known = is_known | has_id
        if tables.encoder:
            features = feature_inputs(*self.looked_up(given))
        users = self.dense_part("user", TowerInputs(id_vectors, features, history))
        scores = pad(model.scale * users, (0, 1), value=model.popularity) @ items.T
        if not tables.encoder:  # the last place of an item's vector is the logarithm of its count
            scores = torch.where(is_known, scores, items[:, -1].exp() / float(self.task.popularity.counts.sum()))
        # Further columns take the marks of padding, and let the few rows that stand in for the table fill a top k.
        scores = pad(scores, (self.k, 0), value=-torch.inf).scatter(1, given["excluded"] + self.k, -torch.inf)
        top_scores, columns = scores.topk(self.k)
        is_left = top_scores > -torch.inf
        return torch.where(is_left, columns - self.k, NO_ITEM), torch.where(is_left, top_scores, 0)

    def tables(self, scratch: Path) -> Arrays:
        return super().tables(scratch) | {_ITEM_VECTORS: item_table(self.catalogue, self.task.model.dim + 1, scratch)}

    def inputs(self, rows: Rows) -> Arrays:
        """Nothing is excluded. To leave the seen items out, give `history` as `excluded` too."""
        seen = self.task.seen_items(rows)
        arrays = super().inputs(part_of("user", rows)) if self.feature_axes else {}
        arrays |= {"history": padded(seen.values, seen.lengths, UNKNOWN), "excluded": np.full((len(seen), 2), UNKNOWN)}
        if "user" in self.axes:
            arrays["user"] = np.where(self.task.users.were_trained(rows[USER]), rows[USER], UNKNOWN).astype(np.int64)
        return arrays

    def example_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Known and unknown users, some of whom list items."""
        users = np.where(random.random(count) < 0.7, random.integers(len(self.task.users), size=count), UNKNOWN)
        lengths = random.choice([0, 0, 1, 4], count)
        history = Ragged.of_lengths(lengths, random.integers(len(self.task.items), size=lengths.sum()))
        return {USER: users, HISTORY: history} | under("user", super().example_rows(count, random))

    def agrees(self, outputs: Arrays, predicted: pa.Table) -> bool:
        return top_items_agree(outputs, predicted, self.task.vocabulary.original_ids)

    def spec(self) -> dict[str, object]:
        vocabulary = self.task.vocabulary
        return super().spec() | {
            "top_k": self.k,
            "spelling": self.task.features.spelling,
            "items": vocabulary.items.to_pylist(),
            "own_spellings": dict(vocabulary.spellings),
        }
