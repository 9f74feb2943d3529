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
from rayrec.data.cache import CacheConfig
from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import collections_of
from rayrec.errors import did_you_mean
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.loss_scale import LossScaleConfig
from rayrec.optim.schedule import ScheduleConfig
from rayrec.settings import Settings, as_list
from rayrec.storage import absolute, absolute_output, holds_credentials
from rayrec.tasks.base import Task
from rayrec.tasks.registry import TASKS

_BatchSize = Annotated[PositiveInt, Field(le=2**24)]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, os.PathLike | int) and not isinstance(value, bool) else value


class TrainConfig(Settings):
    batch_size: _BatchSize = 2048
    """Rows in a step, over all workers: impressions, prefixes for SR-GNN, or sessions for a causal model."""
    epochs: PositiveInt | None = None
    """Passes over the data. With neither this nor `max_steps`, one; with both, whichever ends first."""
    max_steps: PositiveInt | None = None
    """Steps in all; the data repeats as needed."""
    init_from: str | None = None
    """A run folder, model or checkpoint whose weights this run starts from."""
    init_optimizers: bool = False
    """Also take over the optimizers' state from `init_from`, as when training goes on day by day."""
    accumulate: Annotated[PositiveInt, Field(le=4096)] = 1
    """Take each batch through the model in so many parts, to save memory. Not for models with sharded tables."""
    clip_norm: PositiveFloat | None = None
    """Scale the dense gradient down to this L2 norm. Table rows are not clipped."""
    clip_each: bool = False
    """Clip each tensor by its own norm."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the dense part's products. `auto` is bf16 on a GPU that has it, else fp32."""
    output_precision: Literal["fp32", "same"] = "fp32"
    """Of the layer that gives the scores. `same` follows `precision`, in which many scores tie."""
    loss_scale: LossScaleConfig = LossScaleConfig()
    compile: bool = False
    """Run the dense part through `torch.compile`."""
    kernels: Literal["auto", "torch"] = "auto"
    """`torch` runs on a CPU the operations that a GPU runs, in place of the fused kernels."""
    log_every: PositiveInt = 100
    """Steps between lines of `metrics.jsonl`, and of progress without a terminal."""

    @field_validator("init_from", mode="before")
    @classmethod
    def _make_absolute(cls, value: Any) -> Any:
        return absolute(text) if isinstance(text := _as_text(value), str) else value

    @property
    def last_epoch(self) -> float:
        return self.epochs or (float("inf") if self.max_steps else 1)


class EvalConfig(Settings):
    every: PositiveInt | None = None
    """Validate every so many steps. The end of a run always validates."""
    at: list[Annotated[float, Field(gt=0, lt=1)]] = []
    """Validate when these shares of the run are done, as in `[0.25, 0.5]`."""
    each_epoch: bool = True
    """Validate after each epoch."""
    batch_size: _BatchSize = 4096
    """Over all workers."""
    max_batches: PositiveInt | None = None
    """Validate on the first so many batches, not on all rows."""
    metric: str | None = None
    """Chooses the kept model and stops early. By default the task's first: `auc` for clicks, `hr@20` for sessions."""
    weighted: bool = True
    """Whether metrics count each row by `features.weight`, where the files have that column."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best."""
    keep: Literal["best", "last"] = "best"
    """Which model `model/` holds."""


class CheckpointConfig(Settings):
    every: PositiveInt | None = None
    """Steps between checkpoints. The end of a run, an interruption and a new best always save."""
    every_epochs: PositiveInt | None = 1
    """Epochs between checkpoints."""
    every_minutes: PositiveFloat | None = 10
    """The longest time without a checkpoint."""
    after_eval: bool = False
    """Save after each validation."""
    at_start: bool = False
    """Save before the first step."""
    keep: PositiveInt = 2
    """How many of the newest are kept, besides the best."""


class ClusterConfig(Settings):
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    """A number, or `[fewest, most]` to follow the size of the cluster."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU for each worker where there are some."""
    gpus_per_worker: Annotated[PositiveFloat, Field(le=1)] = 1
    """A fraction lets runs share a GPU."""
    gpu_type: str | None = None
    """One of Ray's accelerator types, such as `H100`."""
    cpus_per_worker: NonNegativeFloat | None = None
    """By default a share of the cluster that leaves room for reading."""
    resources_per_worker: dict[str, PositiveFloat] = {}
    """Further Ray resources for each worker, such as `memory` in bytes."""
    threads: PositiveInt | None = None
    """For torch and the kernels in each worker. By default its CPUs."""
    readers: PositiveInt | None = None
    """Ray Data tasks that read at once. By default as many as the spare CPUs allow, up to 8 for each worker."""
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
        return (self.workers, self.workers) if isinstance(self.workers, int) else self.workers


class RunConfig(Settings):
    dir: str | None = None
    """The run folder, local or a URI. By default `runs/<config>-<time>`. Repeating a command resumes in it."""
    tensorboard: bool = True
    """Write events to `tensorboard/`."""
    mlflow: str | None = None
    """An MLflow tracking URI to log to, such as `sqlite:///mlflow.db`; `env` takes MLFLOW_TRACKING_URI."""
    mlflow_experiment: str = "rayrec"
    """The MLflow experiment that holds the run."""
    accept_code: Annotated[list[str], BeforeValidator(as_list)] = []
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
        return re.sub("^sqlite:///(.+)", lambda found: f"sqlite:///{absolute_output(found[1])}", uri) if uri else None


class Config(Settings):
    task: str = "click"
    """What is predicted. It decides what `features` and `model` hold."""
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0
    """Decides the first weights, the order of the rows and dropout."""
    code: Annotated[list[str], BeforeValidator(as_list)] = []
    """Python files or modules with your own models, readers or transforms. A stored model never runs them unasked."""
    data: DataConfig = DataConfig()
    features: SerializeAsAny[Settings] = Field(default={}, validate_default=True)
    model: SerializeAsAny[Settings] = Field(default={}, validate_default=True)
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    optimizer: DenseOptimizerConfig = DenseOptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cache: CacheConfig = CacheConfig()
    cluster: ClusterConfig = ClusterConfig()
    run: RunConfig = RunConfig()

    @field_validator("task")
    @classmethod
    def _check_task(cls, name: str) -> str:
        _choose(TASKS, name, "task", plugins.HINT)
        return name

    @field_validator("features", "model", mode="before")
    @classmethod
    def _as_the_tasks_own(cls, value: Any, info: ValidationInfo) -> Any:
        if "task" not in info.data or not isinstance(value, dict):
            return {} if isinstance(value, dict) else value
        task = TASKS[info.data["task"]]
        if info.field_name == "features":
            return task.features_type.model_validate(value)
        own = {name: each for name, each in plugins.registry.models.items() if issubclass(each, task.model_family)}
        if taken := own.keys() & task.model_types.keys():
            raise ValueError(f"your own model is named {min(taken)}, like one of rayrec's. Give it another name")
        models = {**task.model_types, **own}
        return _choose(models, value.get("name", next(iter(models))), "model", plugins.HINT).model_validate(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        task = self.build_task()
        _choose(task.higher_is_better, self.metric, "eval.metric")
        task.inputs.check_data(self.data)
        collections_of(task.tables())
        if self.train.accumulate > 1 and task.tables():
            raise ValueError("train.accumulate is not for models with tables")
        return self

    @property
    def metric(self) -> str:
        return self.eval.metric or next(iter(self.build_task().higher_is_better))

    def build_task(self, fitted_state: FittedState | None = None) -> Task:
        return TASKS[self.task](self.features, self.model, self.embeddings, fitted_state or {}, self.eval.weighted)

    def __getstate__(self) -> dict[Any, Any]:
        """A worker that is sent a config gets the user's code with it."""
        return super().__getstate__() | {"plugins": plugins.registry}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        plugins.registry.update(state["plugins"])
        super().__setstate__(state)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _choose(choices: Any, name: Any, what: str, hint: str = "") -> Any:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"{name} is no known {what} ({', '.join(choices)}).{did_you_mean(str(name), choices) or hint}")
    return choices[name]
