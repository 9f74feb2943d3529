"""What a task tells `eval` and `compare` about groups, weights and feature importance."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.ids.hashing import key_cells
from rayrec.data.ids.spelling import id_text

GROUP = "group"
"""Among the arrays that `Task.metrics` gets, the key of each row's group, if there is a group column."""


class EvaluationSetup(NamedTuple):
    """How a trained model is to read the files that it is evaluated on."""

    data: DataConfig
    group: str | None
    """A column that the command adds to the results of `eval_step`, as GROUP."""
    weight: str | None
    """The column that `eval_step` will give as WEIGHT."""
    overrides: Mapping[str, object]
    """Dotted config keys that change for this evaluation."""


class ImportanceSetup(NamedTuple):
    """How `eval --importance` shuffles a task's inputs."""

    features: Mapping[str, list[str]]
    """For each line of the report, the columns that are shuffled together."""
    outputs: list[str]
    """The arrays of `eval_step` that hold the model's outputs. The others are taken from the unshuffled rows."""
    order_by: str
    """The metric by whose loss the features are sorted."""


def group_keys(column: pa.Array, name: str) -> np.ndarray:
    """A 64-bit key for each cell of a group column, the same however its value is stored."""
    keys = np.empty(len(column), np.int64)
    key_cells(id_text(column, name), 0, keys)
    return keys


@cache
def missing_group() -> int:
    """The key of a row whose group is missing. Such a row belongs to no group."""
    return int(group_keys(pa.array([""]), GROUP)[0])
