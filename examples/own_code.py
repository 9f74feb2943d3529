"""A model, a loss, a metric, two transforms and a reader that plug in. See docs/plugins.md."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import nn

from rayrec import plugins
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Reader, TableChunk, find_columns
from rayrec.models.click import ClickModelConfig, ClickShape, side_by_side


@plugins.model
class GatedConfig(ClickModelConfig):
    name: Literal["gated"] = "gated"
    hidden: int = 64  # model.hidden, which a sweep can search

    def build(self, shape: ClickShape) -> nn.Module:
        return Gated(shape, self.hidden)


class Gated(nn.Module):
    def __init__(self, shape: ClickShape, hidden: int):
        super().__init__()
        self.gate = nn.Linear(shape.width, shape.num_fields)
        self.mlp = nn.Sequential(nn.Linear(shape.width, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, dense, embedded):
        """dense [rows, num_dense], embedded [rows, num_fields, dim] -> logits [rows]."""
        gates = 2 * self.gate(side_by_side(dense, embedded)).sigmoid()
        return self.mlp(side_by_side(dense, embedded * gates[:, :, None])).squeeze(1)


@plugins.loss
def huber(outputs, labels):
    return nn.functional.huber_loss(outputs, labels, reduction="none")


@plugins.metric(higher_is_better=False, objective="binary")
def brier(rows):
    return np.average((rows.scores - rows.labels) ** 2, weights=rows.weights)


@plugins.transform(reads=["hour"], writes=["hour_of_day"])
def hour_of_day(table):
    return {"hour_of_day": pc.utf8_slice_codeunits(table["hour"], -2)}


@plugins.transform(reads=["cart.sku[:]"], writes=["cart_size"])
def cart_size(table):
    return {"cart_size": pc.list_value_length(table["cart.sku"])}


@plugins.reader("arrow")
class ArrowFileReader(Reader):
    """A split is a record batch."""

    def __init__(self, file, columns, config):
        self.file, self.name = file, str(file)
        with file.open() as opened:
            batches = pa.ipc.open_file(opened)
            self.places = find_columns(columns, batches.schema.names, self.name)
            self.lengths = [len(batches.get_batch(at)) for at in range(batches.num_record_batches)]

    def split_sizes(self):
        return [length * NOMINAL_ROW_BYTES for length in self.lengths]

    def chunks(self, split):
        with self.file.open() as opened:
            batch = pa.ipc.open_file(opened).get_batch(split)
        yield TableChunk(pa.table({name: batch[at] for name, at in self.places.items()}), sum(self.lengths[:split]))
