"""`rayrec verify`: checks a few real steps against `torch.optim`, and their gradients by finite differences."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal, NamedTuple, TypedDict

import numpy as np
import torch

from rayrec.data.batches import Position
from rayrec.data.loader import Loader, LocalLoader
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Rows, as_plain_arrays, concat_rows, from_plain_arrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import CollectionRows, Keys, Tables
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.spec import Collection
from rayrec.ops.backend import fused_kernels
from rayrec.tasks.base import StepSeed, Task
from rayrec.tasks.network import Network
from rayrec.training.plan import Plan, Reporter
from rayrec.training.reference import Reference
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams

# Adaptive optimizers turn the rounding of a near-zero gradient into a whole step, so updates get more room.
UPDATE_TOLERANCE = 0.05
GRADIENT_TOLERANCE = 0.01
_RELATIVE_STEP = 1e-8  # of the loss, in float64; larger steps cross the kinks of ReLUs


class Check(NamedTuple):
    """The comparison of one parameter or table with what it should be."""

    kind: Literal["update", "gradient"]
    name: str
    largest_difference: float | None
    error: float  # relative to the size of the update, or to the slope of the loss
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Trained(TypedDict):
    """What the workers send back after their steps."""

    weights: dict[str, np.ndarray]  # the dense parameters
    tables: dict[str, Rows]  # for each collection, the `keys` that the batches use and their `vectors`
    gradients: list[Check]
    where: str  # the workers and their device, in words


class _Recorder:
    """The rows of a collection, with a record of the keys and the vectors of each lookup."""

    def __init__(self, rows: CollectionRows) -> None:
        self.collection = rows.collection
        self._rows = rows
        self.keys: list[np.ndarray] = []
        self.results: list[torch.Tensor] = []

    def vectors(self, keys: Keys) -> torch.Tensor:
        self.keys.append(keys.as_array().ravel())
        self.results.append(self._rows.vectors(keys))
        return self.results[-1]

    def results_by_name(self) -> dict[str, torch.Tensor]:
        """The vectors of each lookup, under the names that the user is shown."""
        name = f"tables.{self.collection.name}"
        return {
            name if number == 1 else f"{name} (lookup {number})": result
            for number, result in enumerate(self.results, start=1)
        }

    def as_rows(self) -> Rows:
        """Every key that was looked up, with its vector."""
        vectors = torch.cat([result.flatten(0, 1) for result in self.results])
        return {"keys": np.concatenate(self.keys), "vectors": vectors.cpu().numpy()}


class _Replay:
    """The rows of a collection that answer the lookups of a step with given vectors, again and again."""

    def __init__(self, collection: Collection, results: Sequence[torch.Tensor]) -> None:
        self.collection = collection
        self._results = cycle(results)

    def vectors(self, keys: Keys) -> torch.Tensor:
        return next(self._results)


def _recording(network: Network[ShardedTables]) -> Network[Tables[_Recorder]]:
    """The same network, with a record of its lookups."""
    tables = Tables(map(_Recorder, network.tables.collections.values()))
    return Network(network.model, tables, network.group, network.forward, network.autocast)


def _first_batches(plan: Plan, loader: Loader, group: ProcessGroup, steps: int) -> list[Rows]:
    rejects = Rejects(plan.sources.values(), plan.config.data.max_bad_rows)
    with closing(Streams(plan, loader, group).training(Position(), endless=True)) as stream:
        batches = list(islice(stream, steps))
    rejects.add(row for batch in batches for row in batch.bad_rows)
    return [batch.rows for batch in batches]


@dataclass(frozen=True)
class TrainBriefly:
    """A WorkerJob that trains for a few steps. Dropout is off, because its masks differ from rank to rank."""

    steps: int

    def __call__(self, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> Trained:
        train_step = TrainStep.fresh(plan.config, group, plan.task)
        network = train_step.network
        network.model.eval()
        batches = _first_batches(plan, loader, group, self.steps)
        for step, rows in enumerate(batches):
            train_step.step(rows, step, plan.config.schedule.lr_scale(step))

        task = plan.task
        seed = (plan.config.seed, 0)
        recorded = _recording(network)
        with torch.no_grad():  # looks up the trained vector of every id in the batches
            task.loss(recorded, network.to_device(task.collate(concat_rows(batches), seed)))
        tables = {
            name: concat_rows(group.all_gather(recorder.as_rows()))
            for name, recorder in recorded.tables.collections.items()
            if recorder.keys
        }
        weights = {name: value.detach().cpu().numpy().copy() for name, value in network.model.named_parameters()}
        gradients = list(_check_gradients(task, network, batches[0], seed))
        workers = "1 worker" if group.size == 1 else f"{group.size} workers"
        where = f"{workers} on {group.device.type}"
        return Trained(weights=weights, tables=tables, gradients=gradients, where=where)


def compare_with_reference(plan: Plan, steps: int, trained: Trained) -> Iterator[Check]:
    """Train the reference for the same steps, and compare each parameter and table. The gradients' checks follow.

    The reference reads the data by itself, so the order of the rows is checked too.
    """
    batches = _first_batches(plan, LocalLoader(plan.sources), ProcessGroup(), steps)
    reference = Reference(plan.config, plan.task, batches)
    parameters = dict(reference.network.model.named_parameters())
    collections = {name: reference.collections[name] for name in trained["tables"]}
    parameters |= {f"tables.{name}": rows.weight for name, rows in collections.items()}
    before = {name: value.detach().numpy().copy() for name, value in parameters.items()}
    reference.train()
    after = {name: value.detach().numpy() for name, value in parameters.items()}
    for name, rows in collections.items():  # compared where the batches use them
        used = rows.rows_of(trained["tables"][name]["keys"])
        for values in (before, after):
            values[f"tables.{name}"] = values[f"tables.{name}"][used]
    actual = trained["weights"] | {f"tables.{name}": part["vectors"] for name, part in trained["tables"].items()}
    for name, expected in after.items():
        difference = actual[name] - expected
        # The last two terms allow for rounding where a weight hardly moves.
        size = np.linalg.norm(expected - before[name]) + 1e-5 * np.linalg.norm(expected) + 1e-30
        error = float(np.linalg.norm(difference) / size)
        yield Check("update", name, float(np.abs(difference).max(initial=0)), error, UPDATE_TOLERANCE)
    yield from trained["gradients"]


def _check_gradients(task: Task, network: Network[ShardedTables], rows: Rows, seed: StepSeed) -> Iterator[Check]:
    """Compare the gradient of each parameter and lookup with how the loss of a float64 copy of the network changes."""
    recorded = _recording(network)
    loss = task.loss(recorded, network.to_device(task.collate(rows, seed)))
    leaves: dict[str, torch.Tensor] = dict(network.model.named_parameters())
    model = copy.deepcopy(network.model).cpu().double().requires_grad_(False)
    exact_leaves: dict[str, torch.Tensor] = dict(model.named_parameters())
    replays = []
    for recorder in recorded.tables.collections.values():
        vectors = recorder.results_by_name()
        exact_vectors = {name: value.detach().cpu().double() for name, value in vectors.items()}
        leaves |= vectors
        exact_leaves |= exact_vectors
        replays.append(_Replay(recorder.collection, list(exact_vectors.values())))
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    exact_network = Network(model, Tables(replays), ProcessGroup(), forward=model)
    exact_batch = task.collate(_in_float64(rows), seed)

    def exact_loss() -> float:
        # With gradients on, the lookups have the shapes that they had in training.
        with torch.enable_grad():
            return task.loss(exact_network, exact_batch).item()

    random = torch.Generator().manual_seed(0)
    with torch.no_grad(), fused_kernels(False):
        base_loss = exact_loss()
        for name, gradient in zip(leaves, gradients, strict=True):
            error = _slope_error(exact_leaves[name], gradient.cpu().double(), exact_loss, base_loss, random)
            yield Check("gradient", name, None, error, GRADIENT_TOLERANCE)


def _in_float64(rows: Rows) -> Rows:
    arrays = as_plain_arrays(rows)
    return from_plain_arrays(
        {name: array.astype(np.float64) if array.dtype == np.float32 else array for name, array in arrays.items()}
    )


def _slope_error(
    value: torch.Tensor,
    gradient: torch.Tensor,
    compute_loss: Callable[[], float],
    base_loss: float,
    random: torch.Generator,
) -> float:
    """The relative error of the slope that `gradient` predicts, against a central difference in `value`.

    The direction is the gradient plus noise, so that the slope is large, and a wrongly zero component still shows.
    """
    noise = torch.rand(gradient.shape, generator=random, dtype=torch.float64) * 2 - 1
    direction = gradient + 0.5 * gradient.norm() / noise.norm() * noise if gradient.any() else noise
    slope = (gradient * direction).sum().item()
    step = _RELATIVE_STEP * (base_loss / slope if slope else 1)
    original = value.clone()
    value.copy_(original + step * direction)
    loss_ahead = compute_loss()
    value.copy_(original - step * direction)
    loss_behind = compute_loss()
    value.copy_(original)
    rounding = 1e-13 * base_loss + 1e-30
    return abs((rounding + (loss_ahead - loss_behind) / 2) / (rounding + step * slope) - 1)
