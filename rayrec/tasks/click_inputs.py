"""Encoded click rows into a model's inputs: one lookup, then a vector for each field."""

from typing import Any

import numpy as np
import torch

from rayrec.data.features.fields import Fields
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


def model_inputs(fields: Fields, network: Network, rows: Rows, with_histories: bool) -> tuple[Any, ...]:
    """dense [rows, width], embedded [rows, fields, dim], and if asked the histories, padded at the end."""
    put, tables, ids = network.group.put, network.tables["ids"], rows["ids"]
    if fields.is_regular:
        return put(rows["dense"]), tables(ids), *[[]] * with_histories
    keys = [(ids + np.array([fields.offset(field) for field in fields.singles], np.int64)).ravel()]
    keys += [rows[f"ids/{field.name}"].values.astype(np.int64) + fields.offset(field) for field in fields.lists]
    singles, *listed = tables(np.concatenate(keys)[:, None])[:, 0].split(list(map(len, keys)))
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
