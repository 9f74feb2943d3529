"""The export graph of a session model: from padded item numbers to its top items."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import embedding, pad

from rayrec.data.rows import Rows
from rayrec.models.session import PaddedClicks, SequenceModel, SessionModel
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.catalogue.export import item_table, top_items_agree
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.export import Arrays, Graph, Tensors, padded
from rayrec.tasks.network import Network
from rayrec.tasks.session.features.details import TIMES, TYPES
from rayrec.tasks.session.inputs import SessionInputs
from rayrec.tasks.session.items import ItemVectors

_TABLE = "table"


class SessionGraph(Graph):
    """Takes `clicks`, where -1 is padding or an unknown item, and gives the top `k` `items` with their `scores`.

    A model that sees details also takes `gaps` or `types`, in the shape of `clicks`.
    """

    dense_part: SequenceModel | SessionModel

    def __init__(self, network: Network, inputs: SessionInputs, items: ItemVectors, k: int) -> None:
        super().__init__(network)
        self.features = inputs.features
        self.vocabulary = inputs.vocabulary
        self.encoder = inputs.encoder("predict")
        self.catalogue = items.catalogue(network)
        self.dim = items.config.dim
        self.k = k
        is_input = {"clicks": True, "gaps": self.features.time_gaps, "types": self.features.event_types}
        self.axes = {name: ["rows", "length"] for name in is_input if is_input[name]}
        self.outputs = ["items", "scores"]
        popularity = Popularity(self.vocabulary.clicks)
        self.popular_items = torch.tensor(popularity.top(k))
        self.popular_scores = torch.tensor(popularity.shares(popularity.top(k)))

    def forward(self, given: Tensors) -> tuple[torch.Tensor, ...]:
        clicks = given["clicks"]
        is_known = (clicks >= 0).long()
        num_known = is_known.sum(1, keepdim=True)
        ages = num_known - is_known.cumsum(1)
        ages = torch.where((clicks >= 0) & (ages < self.features.max_length), ages, -1)
        known = clicks.clamp(min=0)
        if isinstance(self.dense_part, SessionModel):
            logits = self.dense_part.forward_padded(known, ages) @ self.dense_part.item_vectors().T
        else:
            inputs = PaddedClicks(known, ages, given.get("gaps"), given.get("types"))
            logits = self.dense_part.forward_padded(inputs, embedding(known, given[_TABLE])) @ given[_TABLE].T
        # Further columns take the marks of padding, and let the few rows that stand in for the table fill a top k.
        logits = pad(logits, (self.k, 0), value=-torch.inf)
        if self.features.exclude_seen:
            logits = logits.scatter(1, clicks + self.k, -torch.inf)
        top_logits, columns = logits.topk(self.k)
        is_left = top_logits > -torch.inf
        items = torch.where(is_left, columns - self.k, NO_ITEM)
        scores = torch.where(is_left, logits.softmax(1).gather(1, columns), 0)
        return (
            torch.where(num_known > 0, items, self.popular_items),
            torch.where(num_known > 0, scores, self.popular_scores),
        )

    def tables(self, scratch: Path) -> Arrays:
        """The finished vector of every item, so that the graph need not compute them for each call."""
        if isinstance(self.dense_part, SessionModel):
            return {}
        return {_TABLE: item_table(self.catalogue, self.dim, scratch)}

    def inputs(self, rows: Rows) -> Arrays:
        seen = rows["seen"]
        arrays = {"clicks": padded(seen.values, seen.lengths, -1)}
        is_counted = seen.positions() >= np.repeat(seen.lengths - rows["clicks"].lengths, seen.lengths)
        for name in list(self.axes)[1:]:
            values = np.zeros_like(seen.values)
            values[is_counted] = rows[name].values
            arrays[name] = padded(values, seen.lengths, 0)
        return arrays

    def example_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Sessions that go back and forth among a few items. Some are empty, and some too long."""
        sessions = []
        for length in random.choice([0, 1, 2, 3, 5, 8, self.features.max_length + 3], count):
            numbers = random.choice(random.integers(len(self.vocabulary), size=2 + length // 2), length)
            sessions.append(self.vocabulary.items.take(numbers).to_pylist())
        columns = {self.features.items: pa.array(sessions, pa.list_(pa.string()))}
        if self.features.time_gaps:
            columns[TIMES] = pa.array([np.cumsum(2 ** random.uniform(0, 25, len(each))) for each in sessions])
        if types := self.features.event_types:
            columns[TYPES] = pa.array([random.choice(types, len(each)).tolist() for each in sessions])
        return self.encoder.encode(pa.table(columns))[0]

    def agrees(self, outputs: Arrays, predicted: pa.Table) -> bool:
        return top_items_agree(outputs, predicted, self.vocabulary.original_ids)

    def spec(self) -> dict[str, object]:
        return {
            "max_length": self.features.max_length,
            "top_k": self.k,
            "exclude_seen": self.features.exclude_seen,
            "event_types": self.features.event_types,
            "spelling": self.features.spelling,
            "items": self.vocabulary.items.to_pylist(),
            "own_spellings": dict(self.vocabulary.spellings),
        }
