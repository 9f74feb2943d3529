"""The part of an export graph that takes dense values and fields."""

import numpy as np
import torch

from rayrec.data.ids.padding import padding_id
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.ops.pooling import Bags, Padding
from rayrec.tasks.export import Arrays, Graph, Tensors, padded
from rayrec.tasks.features.batch import SINGLES, Impressions
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.fields import Field, Fields
from rayrec.tasks.network import Network

_UNKNOWN_SHARE = 0.2  # of the example ids of a dynamic table


class FeatureGraph(Graph):
    """Takes `dense`, `ids` and, for each bag or history, padded `ids/NAME` and `weights/NAME` with `lengths/NAME`."""

    def __init__(self, network: Network, features: ClickFeatures, fields: Fields, collection: str) -> None:
        """`collection` is that of the fields' tables."""
        super().__init__(network)
        self.features = features
        self.fields = fields
        self.collection = collection
        widths = {"dense": features.dense.width, "ids": len(fields.singles)}
        self.axes = {name: ["rows", width] for name, width in widths.items() if width}
        for number, field in enumerate(fields.lists):
            self.axes[f"ids/{field.name}"] = ["rows", f"length{number}"]
            self.axes[f"weights/{field.name}"] = ["rows", f"length{number}"]
            self.axes[f"lengths/{field.name}"] = ["rows"]
        self.feature_axes = dict(self.axes)
        """Without the inputs that a subclass adds."""

    def looked_up(self, given: Tensors, with_histories: bool = False) -> tuple[Tensors, Impressions]:
        """For `forward`: the arguments of `pooled_inputs`."""
        vectors, bags, histories = {}, {}, {}
        if self.fields.singles:
            vectors[SINGLES] = self.look_up(given, tuple(field.table for field in self.fields.singles), given["ids"])
        for field in self.fields.lists:
            ids = given[f"ids/{field.name}"]
            mask = torch.arange(ids.shape[1]) < given[f"lengths/{field.name}"][:, None]
            vectors[field.name] = self.look_up(given, field.table, torch.where(mask, ids, 0)) * mask[:, :, None]
            bags[field.name] = Bags.of_padded(given[f"weights/{field.name}"])
            if field.config.holds == "history":
                histories[field.name] = Padding(None, mask)
        dense = given["dense"] if "dense" in given else next(iter(vectors.values()))[:, 0, :0]  # [rows, 0]
        return vectors, Impressions(dense, {}, bags, histories if with_histories else None)

    def inputs(self, rows: Rows) -> Arrays:
        arrays = {"dense": rows["dense"], "ids": rows["ids"].astype(np.int64)}
        for field in self.fields.lists:
            lengths = rows[f"ids/{field.name}"].lengths
            arrays[f"lengths/{field.name}"] = lengths
            for name in (f"ids/{field.name}", f"weights/{field.name}"):
                arrays[name] = padded(rows[name].values, lengths, 0)
        return {name: arrays[name] for name in self.feature_axes}

    def example_rows(self, count: int, random: np.random.Generator) -> Rows:
        singles = np.array([self._example_ids(field, count, random) for field in self.fields.singles], np.int64)
        dense = random.random((count, self.features.dense.width), np.float32)
        rows: Rows = {"dense": dense, "ids": singles.reshape(len(singles), count).T.copy()}
        for field in self.fields.lists:
            lengths = random.integers(2 + count.bit_length(), size=count)
            rows[f"ids/{field.name}"] = Ragged.of_lengths(lengths, self._example_ids(field, lengths.sum(), random))
            rows[f"weights/{field.name}"] = Ragged.of_lengths(lengths, random.random(lengths.sum(), np.float32))
        return rows

    def _example_ids(self, field: Field, count: int, random: np.random.Generator) -> np.ndarray:
        """Random ids, among which are a table's first and last rows, or a dynamic table's unknown keys."""
        if self.fields.is_dynamic:
            return random.choice(self.dynamic_keys[self.collection], count) + (random.random(count) < _UNKNOWN_SHARE)
        num_rows = field.id_mapper.num_rows
        return (random.uniform(-0.05, 1.05, count) * num_rows).astype(np.int64).clip(0, num_rows - 1)

    def spec(self) -> dict[str, object]:
        features = self.features
        return {
            "constants": features.constants,
            "transforms": features.transforms,
            "dense": dict(features.dense),
            "fields": [self._field_spec(field) for field in self.fields.all],
            "vocabularies": {
                field.id_mapper.owner: list(map(str, field.id_mapper.fitted_state.view(np.uint64).tolist()))
                for field in self.fields.all
                if field.id_mapper.config.ids == "vocabulary" and field.id_mapper.fitted_state is not None
            },
        }

    def _field_spec(self, field: Field) -> dict[str, object]:
        """How a field's cells become ids. 64-bit numbers are written as text, which every JSON parser keeps whole."""
        id_mapper = field.id_mapper
        config = field.config
        kind = id_mapper.config.ids
        spec: dict[str, object] = {"name": field.name, "holds": config.holds}
        if config.cross:
            spec |= {"ids": "cross", "parts": config.cross}
        else:
            spec |= {"ids": kind, "column": field.column}
        if not id_mapper.reads_numbers:
            spec |= {"seed": str(id_mapper.seed), "spelling": id_mapper.spelling}
        if kind != "dynamic":
            spec["rows"] = id_mapper.num_rows
            spec["add"] = (1 + self.fields.table_numbers[field.table]) << 32 if self.fields.is_dynamic else 0
        if kind == "hashed" and not config.cross:
            spec["prefix"] = id_mapper.prefix.decode()
        elif kind == "vocabulary":
            spec["vocabulary"] = id_mapper.owner
        elif kind == "buckets":
            fitted_bounds = id_mapper.fitted_state
            spec["bounds"] = id_mapper.config.bounds if fitted_bounds is None else fitted_bounds.tolist()
        if config.holds != "one":
            spec |= {"separator": config.separator, "weights": config.weights, "pooling": config.pooling}
            spec["max_length"] = field.max_length
            spec["padding"] = padding_id(self.features.padding if config.padding is None else config.padding)
        return spec
