"""A whole task in one file, as a user would write it: rating a pair of a user and an item.

It has two tables of different widths, and looks them up twice in a step.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from rayrec import plugins
from rayrec.data.columns import cells
from rayrec.data.ids.hashing import hash_cells
from rayrec.data.ids.spelling import id_text
from rayrec.embeddings.lookup import Ids
from rayrec.embeddings.spec import TableSpec
from rayrec.optim.config import TableOptimizerConfig
from rayrec.settings import Settings
from rayrec.tasks.base import Task
from rayrec.tasks.export import Graph
from rayrec.tasks.inputs import TaskInputs

TABLES = {"user": "users", "item": "items", "previous": "items"}


class PairFeatures(Settings):
    rows: int = 211


class PairModelConfig(Settings):
    name: Literal["bilinear"] = "bilinear"
    user_dim: int = 6
    item_dim: int = 4


@dataclass(frozen=True)
class PairEncoder:
    rows: int
    with_rating: bool

    @property
    def columns(self):
        ids = {"user": "id", "item": "id", "previous": "id"}
        return ids | {"rating": "number"} if self.with_rating else ids

    def encode(self, table):
        encoded, problems = {}, []
        for name in ("user", "item", "previous"):
            encoded[name] = np.empty(len(table), np.int32)
            hash_cells(id_text(table[name], name, problems=problems), 0, self.rows, encoded[name])
        if self.with_rating:
            ratings, wrong = cells.numbers(table["rating"], "rating")
            encoded["rating"], problems = ratings.astype(np.float32), problems + wrong
        return encoded, problems


@dataclass
class PairInputs(TaskInputs):
    features: PairFeatures

    def encoder(self, purpose="train"):
        return PairEncoder(self.features.rows, with_rating=purpose != "predict")


class Bilinear(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.taste = nn.Linear(config.user_dim + config.item_dim, config.item_dim)

    def forward(self, user, item, previous):
        return (self.taste(torch.cat([user, previous], dim=1)) * item).sum(1)


class PairBatch(NamedTuple):
    ids: dict[str, Ids]
    ratings: torch.Tensor
    num_targets: int


class PairGraph(Graph):
    """Only `export` needs this."""

    axes = {name: ["rows"] for name in TABLES}
    outputs = ["rating"]

    def __init__(self, network, table_rows):
        super().__init__(network)
        self.table_rows = table_rows

    def forward(self, given):
        return (self.dense_part(*(self.look_up(given, table, given[name]) for name, table in TABLES.items())),)

    def inputs(self, rows):
        return {name: rows[name].astype(np.int64) for name in TABLES}

    def example_rows(self, count, random):
        return {name: random.integers(self.table_rows, size=count, dtype=np.int32) for name in TABLES}


@plugins.task("pairs")
class PairTask(Task):
    features_type = PairFeatures
    model_types = {"bilinear": PairModelConfig}
    higher_is_better = {"mse": False}

    @property
    def inputs(self):
        return PairInputs(self.features)

    def tables(self):
        adagrad = TableOptimizerConfig(name="adagrad", lr=0.3, eps=1e-4)
        return [
            TableSpec("users", self.features.rows, self.model.user_dim, self.embeddings.optimizer),
            TableSpec("items", self.features.rows, self.model.item_dim, adagrad),
        ]

    def build_model(self):
        return Bilinear(self.model)

    def collate(self, rows, seed):
        return PairBatch(self._ids(rows), torch.from_numpy(rows["rating"]), len(rows["rating"]))

    def loss(self, network, batch):
        return (self._ratings(network, batch.ids) - batch.ratings).square().sum()

    def eval_step(self, network, rows):
        return {"mse": (self._ratings(network, self._ids(rows)).cpu().numpy() - rows["rating"]) ** 2}

    def metrics(self, observed):
        return {"mse": float(observed["mse"].mean())}

    def predict(self, network, rows, options):
        return {"rating": self._ratings(network, self._ids(rows)).cpu().numpy()}

    def export_graph(self, network, options):
        return PairGraph(network, self.features.rows)

    def _ids(self, rows):
        return {name: Ids(table, rows[name]) for name, table in TABLES.items()}

    def _ratings(self, network, ids):
        pair = network.tables.lookup({"user": ids["user"], "item": ids["item"]})
        context = network.tables.lookup({"previous": ids["previous"]})
        return network.forward(pair["user"], pair["item"], context["previous"])
