"""Each tower's features, which the click models' encoder reads, and their place among a row's arrays."""

from typing import Literal

import numpy as np

from rayrec.data.joins.joins import Joins
from rayrec.data.preparation import FittedState
from rayrec.data.rows import Columns, Rows
from rayrec.tasks.features.config import ClickFeatures, SparseFeatures
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.retrieval.config import RetrievalFeatures

Tower = Literal["user", "item"]
TOWERS: tuple[Tower, ...] = ("user", "item")


def under(prefix: str, arrays: Rows) -> Rows:
    """The arrays named `PREFIX/NAME`, so that they can share a dict with others."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def part_of(prefix: str, arrays: Rows) -> Rows:
    """The inverse of `under`. Other arrays are left out."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def state_prefix(tower: Tower) -> str:
    """Under this, the fitted state has the vocabularies and the quantiles of a tower's fields."""
    return f"{tower}_fields"


def as_click_features(features: RetrievalFeatures, tower: Tower) -> ClickFeatures:
    """A tower's features. It has no label and may have no id feature, so the checks of a click model are left out."""
    own = features.user_features if tower == "user" else features.item_features
    return ClickFeatures.model_construct(
        spelling=features.spelling, padding=features.padding, sparse=SparseFeatures(columns=[]), **dict(own)
    )


def tower_encoder(
    features: RetrievalFeatures, tower: Tower, fitted_state: FittedState, joins: Joins | None = None
) -> ClickEncoder | None:
    """The encoder of a tower's features, or None if it has only the id."""
    as_clicks = as_click_features(features, tower)
    if not as_clicks.dense.columns and not as_clicks.fields:
        return None
    return ClickEncoder(as_clicks, "predict", part_of(state_prefix(tower), fitted_state), joins=joins)


def feature_columns(features: RetrievalFeatures) -> Columns:
    """The columns that the features of both towers read, if no table is joined."""
    columns: Columns = {}
    for tower in TOWERS:
        if encoder := tower_encoder(features, tower, {}):
            columns |= encoder.columns
    return columns


def first_places(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct keys as they first appear. Returns where each does, and the number of every key."""
    _, firsts, ascending = np.unique(keys, return_index=True, return_inverse=True)
    order = firsts.argsort()
    numbers = np.empty(len(order), np.int32)
    numbers[order] = np.arange(len(order))
    return firsts[order], numbers[ascending]
