"""Encoded click rows into a model's inputs: one lookup, then a vector for each field."""

from typing import Any

import numpy as np
import torch

from rayrec.data.rows import Rows
from rayrec.embeddings.sharded import NO_STAND_IN, Leading, ShardedTables
from rayrec.models.click import History
from rayrec.tasks.base import Network
from rayrec.tasks.click.features.fields import UNKNOWN_ROW, Field, Fields
from rayrec.tasks.click.features.table_sharing import Role, roles_in_tables


def histories_of(fields: Fields) -> tuple[History, ...]:
    singles = {field.name: at for at, field in enumerate(fields.singles)}
    return tuple(
        History(at, singles.get(field.config.table or ""))
        for at, field in enumerate(fields.all)
        if field.config.holds == "history"
    )


def has_leaders(fields: Fields) -> bool:
    """Whether lookups in training say which ids are those of a field that leads a shared table."""
    return not fields.is_regular and Role.LEADER in roles_in_tables(fields).values()


def model_inputs(fields: Fields, network: Network, rows: Rows, with_histories: bool) -> tuple[Any, ...]:
    """dense [rows, width], embedded [rows, fields, dim], and if asked the histories, padded at the end."""
    to_device, tables, ids = network.group.to_device, network.tables["ids"], rows["ids"]
    if fields.is_regular:
        return to_device(rows["dense"]), tables(ids), *[[]] * with_histories
    keys = [(ids + np.array([fields.offset(field) for field in fields.singles], np.int64)).ravel()]
    keys += [rows[f"ids/{field.name}"].values.astype(np.int64) + fields.offset(field) for field in fields.lists]
    singles, *listed = _look_up(fields, tables, keys)
    dim = singles.shape[1]
    embedded, histories = [singles.view(*ids.shape, dim)], []
    for field, vectors in zip(fields.lists, listed, strict=True):
        weights = rows[f"weights/{field.name}"]
        row_numbers, weighted = to_device(weights.row_numbers()), vectors * to_device(weights.values)[:, None]
        embedded.append(vectors.new_zeros((len(ids), dim)).index_add(0, row_numbers, weighted)[:, None])
        if with_histories and field.config.holds == "history":
            mask = np.arange(weights.lengths.max(initial=1)) < weights.lengths[:, None]
            padded = vectors.new_zeros((mask.size, dim)).index_copy(0, to_device(np.flatnonzero(mask)), vectors)
            histories.append((padded.view(*mask.shape, dim), to_device(mask)))
    return to_device(rows["dense"]), torch.cat(embedded, dim=1), *[histories] * with_histories


def _look_up(fields: Fields, tables: ShardedTables, keys: list[np.ndarray]) -> tuple[torch.Tensor, ...]:
    """Vectors for the keys of all single fields, row by row, and then for those of each list."""
    sizes, parts = list(map(len, keys)), roles_in_tables(fields)
    leaders = [field for field in fields.all if parts[field.name] == Role.LEADER]
    # In a dynamic table the unknown row would count as met once on each worker, so there zeros stand in.
    with_unknown_row = [
        field for field in leaders if field.id_mapper.config.ids == "vocabulary" and not fields.is_dynamic
    ]
    unknown_keys = np.array([fields.offset(field) + UNKNOWN_ROW for field in with_unknown_row], np.int64)
    column = np.concatenate([*keys, unknown_keys])[:, None]
    if leaders and torch.is_grad_enabled():
        stand_ins = {field: sum(sizes) + number for number, field in enumerate(with_unknown_row)}
        places = [_places_of(field, fields, sizes) for field in leaders]
        stand_in_of_each = np.repeat([stand_ins.get(field, NO_STAND_IN) for field in leaders], list(map(len, places)))
        vectors = tables(column, Leading(np.concatenate(places), stand_in_of_each))
    else:
        vectors = tables(column)
    return vectors[:, 0].split([*sizes, len(unknown_keys)])[:-1]


def _places_of(field: Field, fields: Fields, sizes: list[int]) -> np.ndarray:
    if field in fields.singles:
        return np.arange(fields.singles.index(field), sizes[0], len(fields.singles))
    number = 1 + fields.lists.index(field)
    return sum(sizes[:number]) + np.arange(sizes[number])
