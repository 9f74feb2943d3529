"""The numbers that a click model holds for each row of a batch, at the peak of a training step."""

from typing import NamedTuple

import numpy as np
from torch import nn

from rayrec.data.rows import Rows
from rayrec.models.click import ClickModelConfig, ClickShape
from rayrec.models.click.din import DIN
from rayrec.models.click.dlrm import DLRMConfig
from rayrec.tasks.features.fields import Fields

_COPIES_OF_VECTORS = 4  # looked up, laid side by side, and the gradients of both
_COPIES_OF_LISTED = 5  # of a bag's or history's: also times their weights
_COPIES_OF_UNITS = 4  # a layer's output, what a gate or dropout makes of it, and two forms of its gradient
_COPIES_OF_INPUT = 3  # itself, its transpose and its gradient
_COPIES_OF_PADDED = 12  # of a padded history: what attention makes of it, and the gradients of that
_FLOATS_PER_ID = 16  # routing's arrays of 64-bit integers


class ListSizes(NamedTuple):
    """What the sample shows of bags and histories."""

    ids_per_row: float
    longest_histories: list[int]

    @classmethod
    def of(cls, fields: Fields, chunks: list[Rows]) -> "ListSizes":
        ids_per_row = 0.0
        longest = []
        for field in fields.lists:
            lengths = np.concatenate([[0], *(rows[f"ids/{field.name}"].lengths for rows in chunks)])
            ids_per_row += lengths.sum() / max(1, len(lengths) - 1)
            if field.config.holds == "history":
                longest.append(int(lengths.max()))
        return cls(ids_per_row, longest)


def floats_per_row(
    config: ClickModelConfig, shape: ClickShape, model: nn.Module, lists: ListSizes, fused: bool
) -> float:
    """An upper estimate of the numbers held for a row. With `fused` the CPU kernels run, which keep less than torch."""
    dim, num_fields = shape.dim, shape.num_fields
    floats = num_fields * (_COPIES_OF_VECTORS * dim + _FLOATS_PER_ID)
    floats_of_lists = lists.ids_per_row * (_COPIES_OF_LISTED * dim + _FLOATS_PER_ID)
    if config.reads_histories:  # every history is padded to the batch's longest
        attention = _layer_floats(model.attention[0]) if isinstance(model, DIN) and len(model.attention) else 0
        floats_of_lists += sum(lists.longest_histories) * (_COPIES_OF_PADDED * dim + attention)
    if isinstance(config, DLRMConfig) and config.interaction == "dot" and not fused:
        floats += 2 * (num_fields + 1) ** 2  # the whole matrix of products, and its gradient
    return floats + floats_of_lists + _layer_floats(model)


def _layer_floats(model: nn.Module) -> int:
    """The numbers that the linear layers hold for a row.

    The widest input counts too: it may be no layer's output, as DLRM's products of all pairs are not.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    widest_input = max((layer.in_features for layer in layers), default=0)
    return _COPIES_OF_INPUT * widest_input + _COPIES_OF_UNITS * sum(layer.out_features for layer in layers)
