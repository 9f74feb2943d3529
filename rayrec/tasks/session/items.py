"""Where a session model's item vectors come from: the sharded table, or dense weights that every rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding_bag

from rayrec.data.ragged import Ragged
from rayrec.embeddings.lookup import Ids
from rayrec.embeddings.routing import deduplicate
from rayrec.embeddings.spec import TableSpec
from rayrec.models.negatives import SMALL_CATALOGUE
from rayrec.models.session import NextItemConfig, SequenceModelConfig, SessionModel
from rayrec.optim.config import DenseOptimizerConfig, TableOptimizerConfig
from rayrec.tasks.catalogue.search import Catalogue
from rayrec.tasks.network import Network
from rayrec.tasks.session.features.attributes import Attributes

ITEMS = "items"
"""The name of the table, and of the `nn.Embedding` that takes its place in the dense model."""
ATTRIBUTES = "attributes"


class AttributeBags(NamedTuple):
    """The attributes of some items, as `embedding_bag` takes them."""

    places: torch.Tensor
    """Among the distinct attributes that are looked up."""
    starts: torch.Tensor
    weights: torch.Tensor


class WantedItems(NamedTuple):
    """Some items, as a batch names them."""

    ids: dict[str, Ids]
    """Their lookup in the tables."""
    numbers: torch.Tensor | None
    """Their places among the rows that were looked up, or among the dense weights. None takes all of those."""
    bags: AttributeBags | None = None


@dataclass(frozen=True)
class ItemVectors:
    """The vectors of a model's items, wherever they are kept."""

    config: NextItemConfig
    num_items: int
    attributes: Attributes | None
    """With `features.item_features`. An item's row is then the sum of its own and those of its attributes."""

    @property
    def in_table(self) -> bool:
        return isinstance(self.config, SequenceModelConfig) and self.config.item_storage == "table"

    def tables(self, dense_optimizer: DenseOptimizerConfig) -> list[TableSpec]:
        config = self.config
        if not (isinstance(config, SequenceModelConfig) and self.in_table):
            return []
        optimizer = config.item_optimizer or _nearest_for_tables(dense_optimizer)
        tables = [TableSpec(ITEMS, self.num_items, config.dim, optimizer, init_range=config.item_init_range)]
        if self.attributes is not None:  # from zero, so that an attribute counts only as far as it has learned to
            tables.append(TableSpec(ATTRIBUTES, len(self.attributes), config.dim, optimizer, init_range=0))
        return tables

    def add_dense_weights(self, model: nn.Module) -> None:
        """Give a SequenceModel the rows of its items, if they are not in the table."""
        if isinstance(self.config, SequenceModelConfig) and not self.in_table:
            model.add_module(ITEMS, rows := nn.Embedding(self.num_items, self.config.dim))
            nn.init.uniform_(rows.weight, -self.config.item_init_range, self.config.item_init_range)

    def wanted(self, items: np.ndarray | None, to_train: bool = False) -> WantedItems:
        """The host's part of finding the vectors of `items`, or of all items."""
        numbers = None if items is None else torch.from_numpy(items)
        if not self.in_table:
            return WantedItems({}, numbers)
        if items is None or (to_train and self._steps_every_row):
            ids = {ITEMS: Ids(ITEMS, np.arange(self.num_items))}
        else:
            ids, numbers = {ITEMS: Ids(ITEMS, items)}, None
        if self.attributes is None:
            return WantedItems(ids, numbers)
        lists, weights = self.attributes.of_items, self.attributes.weights
        if items is not None:
            lists, weights = lists.take(items), Ragged(lists.offsets, weights).take(items).values
        distinct = deduplicate(lists.values)
        bags = AttributeBags(*map(torch.tensor, (distinct.inverse[:, 0], lists.offsets[:-1], weights)))
        return WantedItems(ids | {ATTRIBUTES: Ids(ATTRIBUTES, distinct.keys)}, numbers, bags)

    @property
    def _steps_every_row(self) -> bool:
        """Whether a small table follows the dense optimizer, whose momentum and decay move unused rows too."""
        config = self.config
        return (
            isinstance(config, SequenceModelConfig) and not config.item_optimizer and self.num_items <= SMALL_CATALOGUE
        )

    def vectors(self, network: Network, wanted: WantedItems) -> torch.Tensor:
        """The device's part, which gives [items, dim]. It is a collective."""
        model = network.model
        if isinstance(model, SessionModel):
            return model.item_vectors(wanted.numbers)
        found = network.tables.lookup(wanted.ids) if self.in_table else {}
        rows = found[ITEMS] if self.in_table else model.get_parameter(f"{ITEMS}.weight")
        if wanted.numbers is not None:
            rows = rows.index_select(0, wanted.numbers)
        if bags := wanted.bags:
            weights = bags.weights.to(rows.dtype)
            rows = rows + embedding_bag(
                bags.places, found[ATTRIBUTES], bags.starts, mode="sum", per_sample_weights=weights
            )
        return model.item_vectors(rows)  # type: ignore[operator]

    def catalogue(self, network: Network) -> Catalogue:
        def vectors_of(items: np.ndarray) -> torch.Tensor:
            return self.vectors(network, network.to_device(self.wanted(items))).detach()

        return Catalogue(self.num_items, vectors_of, network.group, kept=getattr(network.model, "kept_vectors", None))


def _nearest_for_tables(dense: DenseOptimizerConfig) -> TableOptimizerConfig:
    """The same optimizer if tables have it. AdamW and LAMB become Adam without decay, and momentum becomes SGD."""
    settings = dense.model_dump()
    if dense.name in ("adamw", "lamb"):
        settings |= {"name": "adam", "weight_decay": 0}
    elif dense.name == "momentum":  # which moves a weight this far in the end
        settings |= {"name": "sgd", "lr": dense.lr / (1 - dense.betas[0])}
    return TableOptimizerConfig.model_construct(**settings)
