"""From users and items to their vectors: the tables, the host's collating, and the lookup with the towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.lookup import Ids
from rayrec.embeddings.spec import TableSpec
from rayrec.models.click import side_by_side
from rayrec.models.retrieval.two_tower import TowerInputs
from rayrec.ops.pooling import Bags, pool
from rayrec.tasks.features.batch import Collator, Impressions, pooled_inputs, table_specs
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.retrieval.towers import Tower, part_of, under

Lookup = dict[str, Ids]


class TowerBatch(NamedTuple):
    """Some users or items, apart from their lookup."""

    has_id: torch.Tensor | None
    """[rows, 1]: whether the id's vector counts. None if all do."""
    features: Impressions | None


class Histories(NamedTuple):
    """Each query's history, as places among some items."""

    places: torch.Tensor
    bags: Bags

    @classmethod
    def of(cls, places: Ragged) -> "Histories":
        weights = (places.lengths.clip(min=1) ** -0.5).astype(np.float32)[places.row_numbers()]
        return cls(torch.from_numpy(places.values.astype(np.int64)), Bags.of(Ragged(places.offsets, weights)))

    def pooled(self, items: torch.Tensor) -> torch.Tensor:
        """`TowerInputs.history`, given the unit vectors of those items."""
        return pool(items, self.bags, self.places)


class TowerTables:
    """One tower's tables: that of its ids, and those of its fields."""

    def __init__(
        self, tower: Tower, num_ids: int | None, dim: int, encoder: ClickEncoder | None, config: EmbeddingsConfig
    ) -> None:
        """`num_ids` is None if the tower has no vector for each id."""
        self.tower = tower
        self.encoder = encoder
        self.id_table = None if num_ids is None else f"{tower}.id"
        self.field_collection = f"{tower}_fields"
        self.specs: list[TableSpec] = []
        self.width = 0
        """That of the features side by side."""
        if self.id_table:
            self.specs.append(TableSpec(self.id_table, num_ids or 1, dim, config.optimizer, collection=f"{tower}s"))
        if encoder:
            # Every rank meets the same negatives, so a count of a leading id would depend on the number of ranks.
            of_fields = table_specs(encoder.fields, config)
            self.specs += [replace(spec, collection=self.field_collection, has_leader=False) for spec in of_fields]
            self.width = len(encoder.fields.all) * config.dim + encoder.features.dense.width
            self._collator = Collator(encoder.fields, with_histories=False)

    def collate(self, numbers: np.ndarray, has_id: np.ndarray, features: Rows) -> tuple[Lookup, TowerBatch]:
        """The host's part. Only the `numbers` that `has_id` marks need be rows of the table."""
        lookup: Lookup = {}
        mask = impressions = None
        if self.id_table:
            lookup[self.id_table] = Ids(self.id_table, np.where(has_id, numbers, 0))
            if not has_id.all():
                mask = torch.from_numpy(has_id[:, None])
        if self.encoder:
            impressions = self._collator(features)
            lookup |= under(self.tower, impressions.ids)
            impressions = impressions._replace(ids={})
        return lookup, TowerBatch(mask, impressions)

    def inputs(self, vectors: Mapping[str, torch.Tensor], batch: TowerBatch) -> TowerInputs:
        """The tower's inputs, given the `vectors` of its lookup."""
        id_vectors = vectors[self.id_table] if self.id_table else None
        if id_vectors is not None and batch.has_id is not None:
            id_vectors = id_vectors * batch.has_id
        if batch.features is None:
            return TowerInputs(id_vectors, None)
        return TowerInputs(id_vectors, feature_inputs(part_of(self.tower, dict(vectors)), batch.features))


def feature_inputs(vectors: dict[str, torch.Tensor], impressions: Impressions) -> torch.Tensor:
    """`TowerInputs.features`, given the vectors of the fields, of which there may be none."""
    return side_by_side(*pooled_inputs(vectors, impressions)) if vectors else impressions.dense
