"""What the loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.rows import Encoder, Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.group import Group
from rayrec.embeddings.tables import Tables
from rayrec.settings import Settings

Metrics = dict[str, float | None]
"""None where a metric is undefined, as AUC is on rows of one class."""
Curves = dict[str, dict[str, Any]]
"""For the report, by title: `x` and `y`, with `x_label` and `y_label`."""


@dataclass
class Network:
    """A rank's copy of the dense model, and its share of the tables."""

    model: nn.Module
    tables: dict[str, Tables]
    group: Group
    forward: Callable[..., torch.Tensor] = field(init=False)  # the model, perhaps compiled or in lower precision

    def __post_init__(self) -> None:
        self.forward = self.model

    def initialize_tables(self) -> None:
        for tables in self.tables.values():
            tables.initialize()

    def clear_tables(self) -> None:
        for tables in self.tables.values():
            tables.shard.clear()


class Task(ABC):
    features_type: ClassVar[type[Settings]]
    model_types: ClassVar[Mapping[str, type[Settings]]]
    """By name; the first is the default."""
    higher_is_better: ClassVar[Mapping[str, bool]]
    """The metrics that can choose a model; the first is the default."""

    @abstractmethod
    def __init__(self, features: Any, model: Any, embeddings: EmbeddingsConfig) -> None:
        """Raises ValueError if the sections do not fit together."""

    @classmethod
    def linked_values(cls, settings: Mapping[str, Any], searched: set[str], generated: set[str]) -> dict[str, Any]:
        """What must change in a sweep's trial for its `searched` keys to fit the rest of its dotted `settings`.

        The `generated` keys hold layer widths that were made from a depth, a width and a taper.
        """
        return {}

    @abstractmethod
    def encoder(self, labelled: bool = True) -> Encoder: ...

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def table_rows(self) -> dict[str, list[int] | None]:
        """For each set of sharded tables, the `table_rows` of Tables."""

    @abstractmethod
    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        """The loss summed over the targets of `rows`, and their number. There may be no rows."""

    @abstractmethod
    def observe(self, network: Network, rows: Rows) -> Rows:
        """The little that `metrics` must know of each row."""

    @abstractmethod
    def metrics(self, observed: Rows) -> Metrics: ...

    def curves(self, observed: Rows) -> Curves:
        return {}

    @abstractmethod
    def predict(self, network: Network, rows: Rows) -> dict[str, pa.Array | np.ndarray]:
        """Output columns, one value for each row."""
