"""From encoded rows to a model's inputs: the tables, the host's collating, and the lookup with its pooling."""

from typing import Any, NamedTuple

import torch

from rayrec.data.rows import Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.lookup import EmbeddingLookup, Ids
from rayrec.embeddings.spec import TableSpec
from rayrec.ops.pooling import Bags, Padding, pad, pool
from rayrec.tasks.features.fields import UNKNOWN_ROW, Fields
from rayrec.tasks.features.table_sharing import Role, roles_in_tables

COLLECTION = "ids"
"""All the tables of a click model form this one collection."""
SINGLES = "."
"""In a lookup, the name of all the fields that hold one id, side by side. No field's own name has a dot."""


class Impressions(NamedTuple):
    """The features of some rows."""

    dense: torch.Tensor
    ids: dict[str, Ids]
    bags: dict[str, Bags]
    """For each field that holds a bag or a history."""
    histories: dict[str, Padding] | None
    """For each history, if the model reads them unpooled."""


def table_specs(fields: Fields, config: EmbeddingsConfig) -> list[TableSpec]:
    """One spec for each table. Fields that share a table have one between them."""
    roles = roles_in_tables(fields)
    specs = []
    for name in fields.table_numbers:
        users = [field for field in fields.all if field.table == name]
        id_mapper = users[-1].id_mapper
        # In a dynamic table the unknown row would count as met once on each worker, so there zeros stand in.
        has_unknown_row = id_mapper.config.ids == "vocabulary" and not fields.is_dynamic
        specs.append(
            TableSpec(
                name,
                rows=None if fields.is_dynamic else id_mapper.num_rows,
                dim=config.dim,
                optimizer=config.optimizer,
                collection=COLLECTION,
                has_leader=not fields.is_regular and any(roles[field.name] == Role.LEADER for field in users),
                stand_in=UNKNOWN_ROW if has_unknown_row else None,
            )
        )
    return specs


class Collator:
    """Turns encoded rows into Impressions, on the host."""

    def __init__(self, fields: Fields, with_histories: bool) -> None:
        self._fields = fields
        self._with_histories = with_histories
        self._leaders = {name for name, role in roles_in_tables(fields).items() if role == Role.LEADER}
        self._single_tables = tuple(field.table for field in fields.singles)
        self._leading_singles = tuple(
            column for column, field in enumerate(fields.singles) if field.name in self._leaders
        )

    def __call__(self, rows: Rows) -> Impressions:
        ids, bags, histories = {}, {}, {}
        if self._single_tables:
            ids[SINGLES] = Ids(self._single_tables, rows["ids"], self._leading_singles)
        for field in self._fields.lists:
            values = rows[f"ids/{field.name}"]
            ids[field.name] = Ids(field.table, values, leading=(0,) if field.name in self._leaders else ())
            bags[field.name] = Bags.of(rows[f"weights/{field.name}"])
            if self._with_histories and field.config.holds == "history":
                histories[field.name] = Padding.of(values.lengths)
        return Impressions(torch.from_numpy(rows["dense"]), ids, bags, histories if self._with_histories else None)


def model_inputs(tables: EmbeddingLookup, impressions: Impressions) -> tuple[Any, ...]:
    """Look up the ids, and return the arguments of a click model's `forward`."""
    return pooled_inputs(tables.lookup(impressions.ids), impressions)


def pooled_inputs(vectors: dict[str, torch.Tensor], impressions: Impressions) -> tuple[Any, ...]:
    """A click model's arguments, from the vectors of the ids. Training, scoring and exported graphs all use this.

    They are dense [rows, width], embedded [rows, fields, dim] and, if the model reads them, the padded histories.
    """
    by_field = [vectors[SINGLES]] if SINGLES in vectors else []
    by_field += [pool(vectors[name], bags)[:, None] for name, bags in impressions.bags.items()]
    embedded = by_field[0] if len(by_field) == 1 else torch.cat(by_field, dim=1)
    if impressions.histories is None:
        return impressions.dense, embedded
    histories = [(pad(vectors[name], padding), padding.mask) for name, padding in impressions.histories.items()]
    return impressions.dense, embedded, histories
