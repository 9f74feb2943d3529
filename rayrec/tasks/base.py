"""The contract of a task: what the training loop asks of it, and its hooks for the other commands."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, NotRequired, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from typing_extensions import TypedDict  # which pydantic needs before Python 3.12

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.data.rows import Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import TableSpec
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.settings import Settings
from rayrec.tasks.comparison import BlockComparison, Comparison
from rayrec.tasks.evaluation import EvaluationSetup, ImportanceSetup
from rayrec.tasks.inputs import TaskInputs
from rayrec.tasks.network import Network
from rayrec.tasks.warm_start import CarryOver

if TYPE_CHECKING:  # training needs none of them
    from rayrec.tasks.catalogue.approximate import ApproximateSearch
    from rayrec.tasks.catalogue.offered import Offered
    from rayrec.tasks.catalogue.recommender import Recommender
    from rayrec.tasks.checks import TaskChecks
    from rayrec.tasks.export import Graph


class Curve(TypedDict):
    """A line in a chart of the run's report."""

    x_label: str
    y_label: str
    x: list[float]
    y: list[float]
    ideal: NotRequired[Literal["zero"]]
    """The chart's guide line, if that is not the diagonal."""


Metrics = dict[str, float | None]
"""Metrics by name. A value is None where it is undefined, as AUC is on rows of one class."""
Curves = dict[str, Curve]
"""Curves by title."""
StepSeed = tuple[int, int]
"""The run's seed and the step's number. It is the same on every rank."""


class PredictOptions(NamedTuple):
    """What the caller of `predict` may ask of a task that recommends items."""

    top_k: int | None = None
    exclude_seen: bool = False
    offered: "Offered | None" = None
    """The allowed and excluded items, for a task with a `recommender`."""
    exact: bool = False
    approximate: "ApproximateSearch | None" = None
    """The search through the model's index, which the model itself fills in unless search is to be `exact`."""


class Collated(Protocol):
    """A rank's rows of one step, as a NamedTuple of tensors and `Ids`."""

    @property
    def num_targets(self) -> int:
        """How many terms the summed loss has. The gradient is divided by their number over all ranks."""


BatchT = TypeVar("BatchT", bound=Collated)


class Task(ABC, Generic[BatchT]):
    """A kind of prediction: its inputs, its model and tables, its loss and its metrics.

    A subclass defines the abstract methods. The hooks after `predict` are optional: with their defaults, `eval`,
    `compare` and `check` work, and `export` refuses.
    """

    features_type: ClassVar[type[Settings]]
    """The class of the config's `features` section."""
    model_types: ClassVar[Mapping[str, type[Settings]]]
    """The classes of the `model` section, by `model.name`. The first is the default."""
    model_family: ClassVar[type | tuple[()]] = ()
    """The base class of the configs of users' own models, if the task takes such plug-ins."""
    recommends: ClassVar[bool] = False
    """Whether PredictOptions apply."""
    gives_scores: ClassVar[bool] = True
    """Whether `predict` gives numbers, which a model's profile then describes."""
    has_group_metrics: bool = False
    """Whether `metrics` makes use of each row's GROUP, which `eval --group` adds."""

    inputs: TaskInputs
    higher_is_better: Mapping[str, bool]
    """For each metric that can choose a model, its direction. The first is the default."""
    optimizer = DenseOptimizerConfig()
    """The config's `optimizer` section, for tables that follow it. It is set once the task is built."""
    num_outputs: int | None = None
    """How many logits the model gives for a row, if it ends in a layer of that width. That layer stays in fp32."""
    has_own_loss: bool = False
    """Whether `loss` calls a function of the user's. It then runs at every step, and is never replayed as a graph."""

    def __init__(
        self,
        features: Any,
        model: Any,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        """The config's sections, and what `inputs.prepare` fitted. Subclasses raise ValueError if they do not fit."""
        self.features = features
        self.model = model
        self.embeddings = embeddings
        self.fitted_state = fitted_state
        self.weighted_metrics = weighted_metrics

    @classmethod
    def linked_values(cls, settings: Mapping[str, Any], searched: set[str], generated: set[str]) -> dict[str, Any]:
        """What must change in a sweep's trial for its `searched` keys to fit the rest of its dotted `settings`.

        The `generated` keys hold layer widths that were made from a depth, a width and a taper. A model's config class
        states such links in a method of this name.
        """
        model_type = cls.model_types.get(settings["model.name"])
        linked = getattr(model_type, "linked_values", None)
        return linked(settings, searched, generated) if linked else {}

    def check_training(self) -> None:
        """Raise UserError if something is amiss that only training needs, such as the code of a user's loss."""

    def tables(self) -> Sequence[TableSpec]:
        """The embedding tables, which are sharded over the ranks and updated sparsely."""
        return ()

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The dense part, of which every rank has a copy."""

    def freeze(self, model: nn.Module) -> None:
        """Called once on a loaded model that will only score, for work that need not be repeated for each batch."""

    @abstractmethod
    def collate(self, rows: Rows, seed: StepSeed) -> BatchT:
        """All the host's work for a step, such as drawing negatives. There may be no rows."""

    @abstractmethod
    def loss(self, network: Network, batch: BatchT) -> torch.Tensor:
        """The loss, summed over the batch's targets. Its tensors are on the device by now."""

    @abstractmethod
    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """The few values of each row that `metrics` needs, such as its logit and its label."""

    @abstractmethod
    def metrics(self, observed: Rows) -> Metrics:
        """The metrics of the rows for which `eval_step` gave `observed`."""

    def curves(self, observed: Rows) -> Curves:
        """Curves for the run's report."""
        return {}

    @abstractmethod
    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        """The output columns, with one value for each row."""

    def recommender(self) -> "Recommender | None":
        """For `embed`, the index and lists of items: the vectors whose dot products `predict` ranks. None refuses."""
        return None

    def number_columns(self) -> dict[str, pa.DataType]:
        """For `predict --keep`: the input columns that are written as numbers even if they were read as text."""
        return {}

    def evaluation_setup(
        self, inputs: Sequence[str], data: DataConfig, group: str | None, weight: str | None
    ) -> EvaluationSetup:
        """For `eval` and `compare`: how to read `inputs`, given the columns that `--group` and `--weight` name."""
        if weight:
            raise UserError("--weight does not apply: this model's metrics take no weights.")
        return EvaluationSetup(data, group, weight=None, overrides={})

    def importance_setup(self) -> ImportanceSetup | None:
        """For `eval --importance`: what to shuffle. None refuses the option."""
        return None

    def comparison(self, other: Self) -> Comparison:
        """For `compare`, where this model is A and `other` is B. The default needs only `metrics`."""
        shared = {name: higher for name, higher in self.higher_is_better.items() if name in other.higher_is_better}
        return BlockComparison(self.metrics, other.metrics, shared)

    def export_graph(self, network: Network, options: PredictOptions) -> "Graph | None":
        """For `export`: `predict` as a graph of tensors. None refuses the command."""
        return None

    def carry_over_from(self, earlier: Self) -> CarryOver:
        """How a warm start takes over the weights of an `earlier` model. Raises UserError if it cannot.

        The two configs differ only in keys that are marked FREE_ON_WARM_START.
        """
        return CarryOver(earlier.tables(), self.tables())

    def checks(self) -> "TaskChecks":
        """For `check`. The default reports on the sampled rows, the bad ones and the memory of the weights."""
        from rayrec.tasks.checks import TaskChecks

        return TaskChecks(self.inputs)

    @classmethod
    def draft_config(cls, data: DataConfig, options: DraftOptions) -> Draft:
        """For `init`: a config that suits a sample of `data.train`."""
        raise UserError("init cannot draft a config for this task.")
