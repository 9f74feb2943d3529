"""Encoded click rows into a model's inputs: one lookup, then a vector for each field."""

from typing import Any

import numpy as np
import torch

from rayrec.data.features.fields import Fields
from rayrec.data.features.table_sharing import Part, parts_in_tables
from rayrec.data.rows import Rows
from rayrec.models.click import History
from rayrec.tasks.base import Network


def histories_of(fields: Fields) -> tuple[History, ...]:
    singles = {field.name: at for at, field in enumerate(fields.singles)}
    return tuple(
        History(at, singles.get(field.config.table or ""))
        for at, field in enumerate(fields.all)
        if field.config.holds == "history"
    )


def has_leaders(fields: Fields) -> bool:
    """Whether lookups in training say which ids are those of a field that leads a shared table."""
    return not fields.is_regular and Part.LEADER in parts_in_tables(fields).values()


def model_inputs(fields: Fields, network: Network, rows: Rows, with_histories: bool) -> tuple[Any, ...]:
    """dense [rows, width], embedded [rows, fields, dim], and if asked the histories, padded at the end."""
    put, tables, ids = network.group.put, network.tables["ids"], rows["ids"]
    if fields.is_regular:
        return put(rows["dense"]), tables(ids), *[[]] * with_histories
    keys = [(ids + np.array([fields.offset(field) for field in fields.singles], np.int64)).ravel()]
    keys += [rows[f"ids/{field.name}"].values.astype(np.int64) + fields.offset(field) for field in fields.lists]
    column = np.concatenate(keys)[:, None]
    if torch.is_grad_enabled() and has_leaders(fields):
        looked_up = tables(column, _leading(fields, rows)[:, None])
    else:
        looked_up = tables(column)
    singles, *listed = looked_up[:, 0].split(list(map(len, keys)))
    dim = singles.shape[1]
    embedded, histories = [singles.view(*ids.shape, dim)], []
    for field, vectors in zip(fields.lists, listed, strict=True):
        weights = rows[f"weights/{field.name}"]
        row_numbers, weighted = put(weights.row_numbers()), vectors * put(weights.values)[:, None]
        embedded.append(vectors.new_zeros((len(ids), dim)).index_add(0, row_numbers, weighted)[:, None])
        if with_histories and field.config.holds == "history":
            mask = np.arange(weights.lengths.max(initial=1)) < weights.lengths[:, None]
            padded = vectors.new_zeros((mask.size, dim)).index_copy(0, put(np.flatnonzero(mask)), vectors)
            histories.append((padded.view(*mask.shape, dim), put(mask)))
    return put(rows["dense"]), torch.cat(embedded, dim=1), *[histories] * with_histories


def _leading(fields: Fields, rows: Rows) -> np.ndarray:
    """For each id of a lookup, whether its field leads a shared table."""
    leads = {name: part == Part.LEADER for name, part in parts_in_tables(fields).items()}
    singles = np.tile(np.array([leads[field.name] for field in fields.singles], bool), len(rows["ids"]))
    lists = [np.full(len(rows[f"ids/{field.name}"].values), leads[field.name]) for field in fields.lists]
    return np.concatenate([singles, *lists])
