"""A click model from ids to scores, with its tables inside the graph."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rayrec.data.ids.padding import padding_id
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.embeddings.shards import PART_BYTES
from rayrec.inference.model import Model
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.click.batch import COLLECTION
from rayrec.tasks.click.features.fields import Field
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.export import TOLERANCE, Arrays, Graph, padded

_VECTORS, _KEYS = "table", "table_keys"


class ClickGraph(Graph):
    def __init__(self, model: Model) -> None:
        super().__init__()
        assert isinstance(model.task, ClickTask)
        self.original, self.task, self.fields = model, model.task, model.task.fields
        self.stored: Any = model.network.tables.collections[COLLECTION]
        self.dense_part, self.outputs = model.network.model, [f"score{suffix}" for suffix in self.task.suffixes]
        self.keys: np.ndarray | None = None  # of a dynamic table; see `tables`
        widths = {"dense": self.task.shape.num_dense, "ids": len(self.fields.singles)}
        self.axes = {name: ["rows", width] for name, width in widths.items() if width}
        for number, field in enumerate(self.fields.lists):
            self.axes |= {f"{role}/{field.name}": ["rows", f"length{number}"] for role in ("ids", "weights")}
            self.axes[f"lengths/{field.name}"] = ["rows"]

    def forward(self, given: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        embedded, histories = [], []
        if self.fields.singles:
            offsets = torch.tensor([self.fields.offset(field) for field in self.fields.singles])
            embedded.append(self._look_up(given["ids"] + offsets, given))
        for field in self.fields.lists:
            ids, weights, lengths = (given[f"{role}/{field.name}"] for role in ("ids", "weights", "lengths"))
            mask = torch.arange(ids.shape[1]) < lengths[:, None]
            vectors = self._look_up(torch.where(mask, ids, 0) + self.fields.offset(field), given) * mask[:, :, None]
            embedded.append((vectors * weights[:, :, None]).sum(1, keepdim=True))
            histories += [(vectors, mask)] * (field.config.holds == "history")
        dense = given.get("dense", embedded[0][:, 0, :0])
        logits = self.dense_part(dense, torch.cat(embedded, dim=1), *[histories] * self.task.model.reads_histories)
        # onnxruntime's own Sigmoid is an approximation, which makes ties of small scores.
        scores = 1 / (1 + (-logits.reshape(-1, len(self.outputs))).exp())
        return tuple(scores[:, at] for at in range(len(self.outputs)))

    def _look_up(self, keys: torch.Tensor, given: dict[str, torch.Tensor]) -> torch.Tensor:
        """A dynamic table is searched by halving, as ONNX has no map that can hold it."""
        embed = torch.nn.functional.embedding
        if self.keys is None:
            return embed(keys, given[_VECTORS])
        rows, count, known = torch.zeros_like(keys), len(self.keys), given[_KEYS]
        while count > 1:
            further = rows + count // 2
            rows, count = torch.where(embed(further, known)[..., 0] <= keys, further, rows), count - count // 2
        return embed(rows, given[_VECTORS]) * (embed(rows, known) == keys[..., None])

    def tables(self, scratch: Path) -> Arrays:
        if self.fields.is_dynamic:
            # Key 0 keeps the table from being empty. If it has no row, it gets the zeros that it would get anyway.
            self.keys = np.concatenate([*(part.keys for part in self.stored.parts), np.zeros(1, np.int64)])
            self.keys.sort()
        count, dim = (
            sum(self.fields.table_rows or []) if self.keys is None else len(self.keys),
            self.stored.collection.dim,
        )
        vectors, step = np.memmap(scratch / _VECTORS, np.float32, "w+", shape=(count, dim)), PART_BYTES // (4 * dim)
        for start in range(0, count, step):
            rows = np.arange(start, min(start + step, count))
            vectors[start : start + step] = self.stored.read(rows if self.keys is None else self.keys[rows])
        return {_VECTORS: np.asarray(vectors)} | ({} if self.keys is None else {_KEYS: self.keys[:, None]})

    def inputs(self, rows: Rows) -> Arrays:
        arrays = {"dense": rows["dense"], "ids": rows["ids"].astype(np.int64)}
        for name in (field.name for field in self.fields.lists):
            arrays[f"lengths/{name}"] = lengths = rows[f"ids/{name}"].lengths
            arrays |= {each: padded(rows[each].values, lengths, 0) for each in (f"ids/{name}", f"weights/{name}")}
        return {name: arrays[name] for name in self.axes}

    def made_up_rows(self, count: int, random: np.random.Generator) -> Rows:
        def ids(field: Field, size: int) -> np.ndarray:
            if self.keys is not None:
                return random.choice(self.keys, size) + (random.random(size) < 0.2)
            last = field.id_mapper.num_rows - 1
            return (random.uniform(-0.05, 1.05, size) * (last + 1)).astype(np.int64).clip(0, last)

        singles = np.array([ids(field, count) for field in self.fields.singles], np.int64).reshape(-1, count)
        rows = {"dense": random.random((count, self.task.shape.num_dense), np.float32), "ids": singles.T.copy()}
        for field in self.fields.lists:
            lengths = random.integers(2 + count.bit_length(), size=count)
            values = {"ids": ids(field, lengths.sum()), "weights": random.random(lengths.sum(), np.float32)}
            rows |= {f"{role}/{field.name}": Ragged.of_lengths(lengths, each) for role, each in values.items()}
        return rows

    def agrees(self, rows: Rows, outputs: Arrays) -> bool:
        expected = self.original.predict_rows(rows, PredictOptions())
        return all(np.allclose(outputs[name], expected[name].to_numpy(), **TOLERANCE) for name in self.outputs)

    def spec(self) -> dict[str, Any]:
        features = self.task.features
        return {
            "labels": [label.name for label in features.labels],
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

    def _field_spec(self, field: Field) -> dict[str, Any]:
        """64-bit numbers are text, which every JSON parser keeps whole."""
        id_mapper, config, kind = field.id_mapper, field.config, field.id_mapper.config.ids
        spec: dict[str, Any] = {"name": field.name, "holds": config.holds, "ids": "cross" if config.cross else kind}
        spec |= {"parts": config.cross} if config.cross else {"column": field.column}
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
            spec["bounds"] = (
                id_mapper.config.bounds if id_mapper.fitted_state is None else id_mapper.fitted_state.tolist()
            )
        if config.holds != "one":
            spec |= {key: getattr(config, key) for key in ("separator", "weights", "pooling")}
            spec["max_length"] = field.max_length
            spec["padding"] = padding_id(self.task.features.padding if config.padding is None else config.padding)
        return spec
