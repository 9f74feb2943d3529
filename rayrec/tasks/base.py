"""What the loop asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig, Holdout
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose, Rows
from rayrec.data.source import Source
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.sharded import ShardedTables
from rayrec.settings import Settings
from rayrec.storage import Location

Metrics = dict[str, float | None]
"""None where a metric is undefined, as AUC is on rows of one class."""
Curves = dict[str, dict[str, Any]]
"""For the report, by title: `x` and `y`, with `x_label` and `y_label`."""


class PredictOptions(NamedTuple):
    top_k: int | None = None
    exclude_seen: bool = False


def order_seed(data: DataConfig, role: str, seed: int) -> int | None:
    return seed if role == "train" and data.shuffle else None


@dataclass
class Network:
    """A rank's copy of the dense model, and its share of the tables."""

    model: nn.Module
    tables: dict[str, ShardedTables]
    group: ProcessGroup
    forward: Callable[..., torch.Tensor] = field(init=False)  # the model, perhaps compiled or in lower precision
    step_seed: tuple[int, int] = (0, 0)  # for random draws that all ranks must share
    autocast: Callable[[], AbstractContextManager] = nullcontext  # gives other calls the precision of `forward`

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
    model_family: ClassVar[type | tuple[()]] = ()
    """The base of the configs of users' own models."""
    higher_is_better: Mapping[str, bool]
    """The metrics that can choose a model; the first is the default."""
    recommends: ClassVar[bool] = False
    """Whether PredictOptions apply."""
    keys_beside_weights: ClassVar[tuple[str, ...]] = ()
    """Keys of `features` and `model`, or their starts, that may differ from those of `train.init_from`."""
    keys_for_scoring: ClassVar[tuple[str, ...]] = ()
    """Likewise those, besides `data`, that may be changed on a trained model."""
    needs_preparing = False
    """True until the task is built again with what `prepare` learned."""
    weighted_metrics = True
    """The config's `eval.weighted`."""
    fitted_state: FittedState

    @abstractmethod
    def __init__(self, features: Any, model: Any, embeddings: EmbeddingsConfig, fitted_state: FittedState) -> None:
        """Raises ValueError if the sections do not fit together."""

    def usual_columns(self) -> list[str]:
        """Those of the training files, if they have no header."""
        return list(self.encoder().columns)

    def check_data(self, data: DataConfig) -> None:
        """Raises ValueError for settings that this task cannot follow."""
        if data.sources or data.sample < 1 or data.keep_negatives < 1:
            raise ValueError("data.sources, data.sample and data.keep_negatives are for click models")
        if data.holdout and not self.can_hold_out(data.holdout):
            raise ValueError(f"data.valid={data.holdout} is not for this task. Give it files to validate on")

    def can_hold_out(self, holdout: Holdout) -> bool:
        return False

    def reads_with_own_code(self) -> bool:
        return False

    def open_all(self, data: DataConfig, seed: int) -> dict[str, Source]:
        """The user's inputs, as Plan.inputs."""
        return {name: self.open(each, data, name, order_seed(data, name, seed)) for name, each in data.inputs.items()}

    def open(self, inputs: Sequence[str], data: DataConfig, name: str, seed: int | None) -> Source:
        """The user's `train`, `valid` or `test` input."""
        return self.source(inputs, self.encoder("train" if name == "train" else "evaluate"), data, seed)

    def source(
        self,
        inputs: Sequence[str],
        encoder: Encoder,
        data: DataConfig,
        seed: int | None = None,
        columns: Columns | None = None,
    ) -> Source:
        """Any of the user's inputs, for training or scoring. A task whose inputs are not plain files opens them."""
        return Source(inputs, encoder, data, seed, columns)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        """`fitted_state` is that of the warm start, if there is one. Its numbers must be kept."""
        raise NotImplementedError

    def open_prepared(self, data: DataConfig, seed: int, folders: Mapping[str, Location]) -> dict[str, Source]:
        """What the loop reads after `prepare`. The sources in `folders` were rewritten into those."""
        return self.open_all(data, seed)

    def regroup(
        self, inputs: Sequence[str], data: DataConfig, scratch: Location, limit: int | None
    ) -> tuple[list[str], list[str]]:
        """Inputs to score whose rows suit the encoder, and the columns that name those rows."""
        return list(inputs), []

    @classmethod
    def linked_values(cls, settings: Mapping[str, Any], searched: set[str], generated: set[str]) -> dict[str, Any]:
        """What must change in a sweep's trial for its `searched` keys to fit the rest of its dotted `settings`.

        The `generated` keys hold layer widths that were made from a depth, a width and a taper.
        """
        return {}

    @abstractmethod
    def encoder(self, purpose: Purpose = "train") -> Encoder: ...

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def table_rows(self) -> dict[str, list[int] | None]:
        """For each set of sharded tables, the `table_rows` of Tables."""

    @abstractmethod
    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        """The loss summed over the targets of `rows`, and their number. There may be no rows."""

    @abstractmethod
    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """The little that `metrics` must know of each row."""

    @abstractmethod
    def metrics(self, observed: Rows) -> Metrics: ...

    def curves(self, observed: Rows) -> Curves:
        return {}

    @abstractmethod
    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        """Output columns, one value for each row."""
