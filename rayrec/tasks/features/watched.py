"""The dense columns and the fields of a click encoder, as features to check for drift."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rayrec.tasks.features.config import DenseFeatures
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.fields import FIXED_TABLE_BITS, UNKNOWN_ROW, Field, Fields
from rayrec.tasks.watched import Watched


def watched_features(encoder: ClickEncoder, prefix: str = "", taken: Collection[str] = ()) -> list[Watched]:
    """The features of `encoder`, whose arrays have `prefix` before their names. None gets a name that is `taken`."""
    fields = encoder.fields
    features = [*_dense_columns(encoder.features.dense)]
    features += [_ids(field, fields, "ids", place) for place, field in enumerate(fields.singles)]
    for field in fields.lists:
        ids = _ids(field, fields, f"ids/{field.name}", None)
        features += [ids, Watched(f"{ids.name} (length)", "length", ids.array)]
        if field.config.weights:
            features.append(Watched(f"{ids.name} (weights)", "number", f"weights/{field.name}", unscaled=np.asarray))
    by_name: dict[str, Watched] = {}
    for feature in features:
        name = feature.name
        while name in by_name or name in taken:  # a column may be both a dense input and a field
            name += " (field)"
        by_name[name] = replace(feature, name=name, array=prefix + feature.array)
    return list(by_name.values())


def _dense_columns(dense: DenseFeatures) -> Iterator[Watched]:
    for place, name in enumerate(dense.columns):
        feature = Watched(name, "number", "dense", place, unscaled=partial(_unscaled, dense, place))
        if dense.flag_missing:
            yield replace(feature, missing_flag=len(dense.columns) + place)
        else:
            yield replace(feature, missing=0)


def _unscaled(dense: DenseFeatures, place: int, values: np.ndarray) -> np.ndarray:
    if dense.scale == "log":
        return np.copysign(np.expm1(np.abs(values)), values)
    if dense.scale == "minmax":
        low, high = dense.min[place % len(dense.min)], dense.max[place % len(dense.max)]
        return low + values * (high - low)
    return values


def _id_of_empty_cell(field: Field, fields: Fields) -> int:
    mapper, empty_cell = field.id_mapper, pa.nulls(1, pa.string())
    if mapper.config.ids == "vocabulary":  # a scan, since a look-up would first index the whole vocabulary
        places = np.flatnonzero(mapper.fitted_state == mapper.keys(empty_cell, field.column))
        return 1 + int(places[0]) if len(places) else UNKNOWN_ROW
    ids = np.empty(1, np.int64 if fields.is_dynamic else np.int32)
    mapper.write_ids(empty_cell, field.column, ids)
    return int(ids[0])


def _ids(field: Field, fields: Fields, array: str, place: int | None) -> Watched:
    mapper = field.id_mapper
    kind = mapper.config.ids
    name = field.name if field.name == field.column else f"{field.column} ({field.name})"
    first_id = 0
    if fields.is_dynamic and kind != "dynamic":
        first_id = (1 + fields.table_numbers[field.table]) << FIXED_TABLE_BITS
    unknown = first_id + UNKNOWN_ROW if kind == "vocabulary" else None
    missing = None
    if place is not None and not field.config.cross:
        missing = first_id + _id_of_empty_cell(field, fields)
    if kind == "buckets":
        return Watched(name, "number", array, place, missing)
    num_ids = None if kind == "dynamic" else mapper.num_rows
    return Watched(name, "id", array, place, None if missing == unknown else missing, unknown=unknown, num_ids=num_ids)
