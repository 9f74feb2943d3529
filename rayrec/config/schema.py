"""A run's whole config. Sections that belong to a lower layer are defined there."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rayrec import plugins
from rayrec.credentials import holds_credentials
from rayrec.data.cache import CacheConfig
from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import collections_of
from rayrec.errors import did_you_mean
from rayrec.key_policy import (
    FREE_ON_RESUME,
    FREE_ON_WARM_START,
    FREE_WHEN_SCORING,
    INPUT_PATH,
    NOT_SEARCHABLE,
    SEARCHABLE,
)
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.loss_scale import LossScaleConfig
from rayrec.optim.schedule import ScheduleConfig
from rayrec.settings import Settings, as_list
from rayrec.storage import absolute, absolute_output
from rayrec.tasks.base import Task
from rayrec.tasks.registry import TASKS

_BatchSize = Annotated[PositiveInt, Field(le=2**24)]


def _as_text(value: Any) -> Any:
    """A path or an integer as text, since YAML reads a folder named 2026 as a number."""
    return str(value) if isinstance(value, os.PathLike | int) and not isinstance(value, bool) else value


class TrainConfig(Settings):
    """The `train` section."""

    batch_size: _BatchSize = 2048
    """The rows in one step, over all workers. A row is an impression, a prefix of a session for SR-GNN, a session
    for a causal model, or a user for retrieval."""
    epochs: Annotated[PositiveInt | None, FREE_ON_RESUME] = None
    """The number of passes over the data. With neither this nor `max_steps`, there is one. With both, the run ends
    at whichever comes first."""
    max_steps: Annotated[PositiveInt | None, FREE_ON_RESUME] = None
    """The total number of steps. The data repeats as needed."""
    init_from: Annotated[str | None, INPUT_PATH] = None
    """A run folder, model or checkpoint whose weights this run starts from."""
    init_optimizers: bool = False
    """Whether the optimizers' state is also taken from `init_from`, as when training goes on day by day."""
    accumulate: Annotated[PositiveInt, Field(le=4096), FREE_ON_RESUME] = 1
    """Each batch goes through the model in this many parts, to save memory. Models with sharded tables cannot use
    it."""
    clip_norm: PositiveFloat | None = None
    """The dense gradient is scaled down to this L2 norm. Table rows are not clipped."""
    clip_each: bool = False
    """Whether each tensor is clipped by its own norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of the dense part's matrix products. `auto` is bf16 on a GPU that has it, and fp32 elsewhere."""
    output_precision: Literal["fp32", "same"] = "fp32"
    """The precision of the layer that gives the scores. `same` follows `precision`, in which many scores tie."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    compile: Annotated[bool, FREE_ON_RESUME] = False
    """Whether the dense part runs through `torch.compile`."""
    kernels: Annotated[Literal["auto", "torch"], FREE_ON_RESUME] = "auto"
    """With `torch`, plain torch operations take the place of a CPU's fused kernels and of a GPU's fast path."""
    log_every: Annotated[PositiveInt, FREE_ON_RESUME] = 100
    """The number of steps between lines of `metrics.jsonl`, and between lines of progress where there is no
    terminal."""

    @field_validator("init_from", mode="before")
    @classmethod
    def _make_absolute(cls, value: Any) -> Any:
        return absolute(text) if isinstance(text := _as_text(value), str) else value

    @property
    def last_epoch(self) -> float:
        """How many epochs the run may take, which is infinite if only `max_steps` ends it."""
        return self.epochs or (float("inf") if self.max_steps else 1)


class EvalConfig(Settings):
    """The `eval` section."""

    every: Annotated[PositiveInt | None, FREE_ON_RESUME] = None
    """The number of steps between validations. A run always validates at its end."""
    at: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], FREE_ON_RESUME, NOT_SEARCHABLE] = []
    """The run validates when these fractions of it are done, as in `[0.25, 0.5]`."""
    each_epoch: Annotated[bool, FREE_ON_RESUME] = True
    """Whether the run validates after each epoch."""
    batch_size: Annotated[_BatchSize, FREE_ON_RESUME.unless("eval.max_batches"), FREE_WHEN_SCORING] = 4096
    """The rows that are scored at once, over all workers."""
    max_batches: Annotated[PositiveInt | None, NOT_SEARCHABLE] = None
    """Validation uses only this many batches, from the start of its rows."""
    metric: Annotated[str | None, NOT_SEARCHABLE] = None
    """The metric that chooses the kept model and stops a run early. By default it is the task's first: `auc` for
    clicks, `hr@20` for sessions, `recall@20` for retrieval."""
    weighted: Annotated[bool, FREE_WHEN_SCORING.for_tasks_with("features.weight"), NOT_SEARCHABLE] = True
    """Whether metrics count each row by `features.weight`, where the files have that column."""
    patience: Annotated[PositiveInt | None, FREE_ON_RESUME] = None
    """The run stops after this many validations in a row without a new best."""
    keep: Literal["best", "last"] = "best"
    """Whether `model/` holds the weights of the best validation or of the last step."""


class CheckpointConfig(Settings):
    """The `checkpoint` section."""

    every: PositiveInt | None = None
    """The number of steps between checkpoints. A run also saves at its end, when it is interrupted and at each new best
    validation."""
    every_epochs: PositiveInt | None = 1
    """The number of epochs between checkpoints."""
    every_minutes: PositiveFloat | None = 10
    """The longest time between checkpoints, in minutes."""
    after_eval: bool = False
    """Whether a checkpoint is saved after each validation."""
    at_start: bool = False
    """Whether a checkpoint is saved before the first step."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints are kept, besides the best."""


class ClusterConfig(Settings):
    """The `cluster` section."""

    workers: Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], SEARCHABLE] = 1
    """The number of training workers, or `[fewest, most]` to follow the size of the cluster."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the workers train. `auto` takes a GPU for each worker where there are some that torch can use."""
    gpus_per_worker: Annotated[PositiveFloat, Field(le=1)] = 1
    """The GPUs that a worker reserves. A fraction lets runs share a GPU."""
    gpu_type: str | None = None
    """The kind of GPU to ask for, as one of Ray's accelerator types, such as `H100`."""
    cpus_per_worker: NonNegativeFloat | None = None
    """The CPUs that a worker reserves. By default it takes a share of the cluster that leaves room for reading."""
    resources_per_worker: dict[str, PositiveFloat] = {}
    """Further Ray resources for each worker, such as `memory` in bytes."""
    threads: PositiveInt | None = None
    """The threads for torch and the kernels in each worker. By default there is one for each of its CPUs."""
    readers: PositiveInt | None = None
    """How many Ray Data tasks read at once. By default there are as many as the spare CPUs allow, up to 8 for each
    worker."""
    autoscaling: Literal["auto"] | bool = "auto"
    """Whether to wait for nodes that the cluster lacks. `auto` does if an autoscaler or KubeRay made its nodes."""
    max_failures: NonNegativeInt = 3
    """How many times lost workers are replaced."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.worker_range[0] > self.worker_range[1]:
            raise ValueError("workers should be [fewest, most]")
        if self.gpus_per_worker < 1 and self.worker_range[1] > 1:
            raise ValueError("the workers of one run cannot share a GPU; a fraction is for runs of one worker")
        if self.gpu_type and self.device == "cpu":
            raise ValueError("gpu_type is set, but device is cpu")
        if {"CPU", "GPU"} & {name.upper() for name in self.resources_per_worker}:
            raise ValueError("set cpus_per_worker and gpus_per_worker, not CPU or GPU in resources_per_worker")
        return self

    @property
    def worker_range(self) -> tuple[int, int]:
        """The fewest and the most workers."""
        return (self.workers, self.workers) if isinstance(self.workers, int) else self.workers


class RunConfig(Settings):
    """The `run` section."""

    dir: str | None = None
    """The run folder, local or a URI. By default it is `runs/<config>-<time>`. Repeating a command resumes in it."""
    tensorboard: bool = True
    """Whether events are written to `tensorboard/`."""
    mlflow: str | None = None
    """An MLflow tracking URI to log to, such as `sqlite:///mlflow.db`. With `env` it is taken from
    MLFLOW_TRACKING_URI."""
    mlflow_experiment: str = "rayrec"
    """The MLflow experiment that holds the run."""
    mlflow_model: bool = True
    """Whether the kept model is logged to MLflow too, when `mlflow` is set."""
    accept_code: Annotated[list[str], BeforeValidator(as_list), FREE_WHEN_SCORING] = []
    """Digests of edited `code` that may resume this run, or score with its model. The refusal gives the digest."""

    @field_validator("dir", mode="before")
    @classmethod
    def _make_absolute(cls, value: Any) -> Any:
        return absolute_output(text) if isinstance(text := _as_text(value), str) else value

    @field_validator("mlflow")
    @classmethod
    def _check_tracking_uri(cls, uri: str | None) -> str | None:
        if uri and holds_credentials(uri):
            raise ValueError("it holds credentials. Put the URI in MLFLOW_TRACKING_URI, and set run.mlflow=env")
        if uri and not re.match(r"(?!file:)[\w+]+:|env$|databricks", uri):
            raise ValueError("MLflow cannot log to a plain folder. Name a server, or sqlite:///mlflow.db")
        return re.sub("^sqlite:///(.+)", lambda match: f"sqlite:///{absolute_output(match[1])}", uri) if uri else None


class Config(Settings):
    """All the settings of a run, checked against each other."""

    task: Annotated[str, NOT_SEARCHABLE] = "click"
    """The kind of prediction: `click`, `session`, `retrieval`, `seq2seq` or a task of your own. It decides which keys
    `features` and `model` have."""
    seed: Annotated[NonNegativeInt, Field(lt=2**63), FREE_ON_WARM_START] = 0
    """The random seed of the initial weights, the order of the rows and dropout."""
    code: Annotated[list[str], BeforeValidator(as_list), FREE_ON_RESUME, FREE_ON_WARM_START] = []
    """Python files or modules that define your [plug-ins](plugins.md). A stored model never runs them unless you name
    them again."""
    data: Annotated[DataConfig, FREE_ON_WARM_START, FREE_WHEN_SCORING] = DataConfig()
    features: SerializeAsAny[Settings] = Field(default={}, validate_default=True)
    model: SerializeAsAny[Settings] = Field(default={}, validate_default=True)
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    optimizer: Annotated[DenseOptimizerConfig, FREE_ON_WARM_START] = DenseOptimizerConfig()
    schedule: Annotated[ScheduleConfig, FREE_ON_WARM_START] = ScheduleConfig()
    train: Annotated[TrainConfig, FREE_ON_WARM_START] = TrainConfig()
    eval: Annotated[EvalConfig, FREE_ON_WARM_START] = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, FREE_ON_RESUME, FREE_ON_WARM_START] = CheckpointConfig()
    cache: Annotated[CacheConfig, FREE_ON_RESUME, FREE_ON_WARM_START, NOT_SEARCHABLE] = CacheConfig()
    cluster: Annotated[ClusterConfig, FREE_ON_RESUME, FREE_ON_WARM_START, NOT_SEARCHABLE] = ClusterConfig()
    run: Annotated[RunConfig, FREE_ON_RESUME, FREE_ON_WARM_START, NOT_SEARCHABLE] = RunConfig()

    @field_validator("task")
    @classmethod
    def _check_task(cls, name: str) -> str:
        _choose(TASKS, name, "task", plugins.HINT)
        return name

    @field_validator("features", "model", mode="before")
    @classmethod
    def _validate_with_the_tasks_class(cls, value: Any, info: ValidationInfo) -> Any:
        if "task" not in info.data or not isinstance(value, dict):
            return {} if isinstance(value, dict) else value
        task = TASKS[info.data["task"]]
        if info.field_name == "features":
            return task.features_type.model_validate(value)
        models = _model_types(task)
        return _choose(models, value.get("name", next(iter(models))), "model", plugins.HINT).model_validate(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        task = self.build_task()
        _choose(task.higher_is_better, self.metric, "eval.metric")
        task.inputs.check_data(self.data)
        collections_of(task.tables())
        if self.train.accumulate > 1 and task.tables():
            raise ValueError(
                "train.accumulate is not for models with tables. A session model has none with model.item_storage=dense"
            )
        return self

    @property
    def metric(self) -> str:
        """The name of the metric that chooses the kept model."""
        return self.eval.metric or next(iter(self.build_task().higher_is_better))

    def build_task(self, fitted_state: FittedState | None = None) -> Task:
        """The task for these settings, with what was fitted on the training data, such as vocabularies."""
        task = TASKS[self.task](self.features, self.model, self.embeddings, fitted_state or {}, self.eval.weighted)
        task.inputs.use_data(self.data, is_fitted=fitted_state is not None)
        task.optimizer = self.optimizer
        return task

    def __getstate__(self) -> dict[Any, Any]:
        """Pickle the registered plug-ins along with the config."""
        return super().__getstate__() | {"plugins": plugins.registry}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Register the plug-ins that were pickled with the config in this process.

        The side effect is needed. A config holds only the names of its task, readers and transforms, and a worker looks
        them up, also to open a checkpoint. It cannot load `code` itself, since the file may not be on its node and a
        notebook's plug-ins have no file. Ray unpickles a config before any of rayrec's code runs in a new or replaced
        worker, so this is the one place that every such process passes.
        """
        plugins.registry.update(state["plugins"])
        super().__setstate__(state)

    def as_dict(self) -> dict[str, Any]:
        """The settings as JSON values, with every default written out."""
        return self.model_dump(mode="json")


def _model_types(task: type[Task]) -> dict[str, type[Settings]]:
    """The config classes of the task's models by name: the built-in ones, then the plug-ins of its family."""
    plugged_in = {name: cls for name, cls in plugins.registry.models.items() if issubclass(cls, task.model_family)}
    if taken := plugged_in.keys() & task.model_types.keys():
        raise ValueError(f"your own model is named {min(taken)}, like one of rayrec's. Give it another name")
    return {**task.model_types, **plugged_in}


def _choose(choices: Any, name: Any, what: str, hint: str = "") -> Any:
    """`choices[name]`, or a ValueError that lists the choices."""
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{name} is no known {what} ({', '.join(choices)}).{did_you_mean(str(name), choices) or hint}")
    return choices[name]
