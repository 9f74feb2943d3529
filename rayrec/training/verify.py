"""`rayrec verify`: the real path, on the real workers, against `torch.optim` and against finite differences."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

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
UPDATE_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.01
_RELATIVE_STEP = 1e-8  # of the loss, in float64; larger steps cross the kinks of ReLUs


class Check(NamedTuple):
    kind: str
    name: str
    largest_difference: float | None
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _Recorder:
    """The rows of a collection, with a record of the keys and the vectors of each lookup."""

    def __init__(self, rows: CollectionRows) -> None:
        self.collection, self._rows = rows.collection, rows
        self.keys: list[np.ndarray] = []
        self.results: list[torch.Tensor] = []

    def vectors(self, keys: Keys) -> torch.Tensor:
        self.keys.append(keys.as_array().ravel())
        self.results.append(self._rows.vectors(keys))
        return self.results[-1]

    def as_rows(self) -> Rows:
        """Every key that was looked up, with its vector."""
        vectors = torch.cat([result.flatten(0, 1) for result in self.results])
        return {"keys": np.concatenate(self.keys), "vectors": vectors.cpu().numpy()}


class _Replay:
    """The rows of a collection that answer the lookups of a step with given vectors, again and again."""

    def __init__(self, collection: Collection, results: Sequence[torch.Tensor]) -> None:
        self.collection, self._results = collection, cycle(results)

    def vectors(self, keys: Keys) -> torch.Tensor:
        return next(self._results)


def _recording(network: Network[ShardedTables]) -> Network[Tables[_Recorder]]:
    """The same network, with a record of its lookups."""
    recorded = Network(network.model, Tables(map(_Recorder, network.tables.collections.values())), network.group)
    recorded.forward, recorded.autocast = network.forward, network.autocast
    return recorded


def _first_batches(plan: Plan, loader: Loader, group: ProcessGroup, steps: int) -> list[Rows]:
    rejects = Rejects(plan.sources.values(), plan.config.data.max_bad_rows)
    with closing(Streams(plan, loader, group).training(Position(), endless=True)) as stream:
        batches = list(islice(stream, steps))
    rejects.add(row for batch in batches for row in batch.bad_rows)
    return [batch.rows for batch in batches]


@dataclass(frozen=True)
class TrainBriefly:
    """The workers' part. Dropout is off: its masks differ from rank to rank."""

    steps: int

    def __call__(self, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> dict[str, Any]:
        train_step = TrainStep.fresh(plan.config, group, plan.task)
        network = train_step.network
        network.model.eval()
        batches = _first_batches(plan, loader, group, self.steps)
        for step, rows in enumerate(batches):
            train_step.step(rows, step, plan.config.schedule.lr_scale(step))
        task, seed, recorded = plan.task, (plan.config.seed, 0), _recording(network)
        with torch.no_grad():
            task.loss(recorded, network.to_device(task.collate(concat_rows(batches), seed)))
        tables = {
            name: concat_rows(group.all_gather(recorder.as_rows()))
            for name, recorder in recorded.tables.collections.items()
            if recorder.keys
        }
        weights = {name: value.detach().cpu().numpy().copy() for name, value in network.model.named_parameters()}
        gradients = list(_check_gradients(task, network, batches[0], seed))
        where = f"{group.size} worker(s) on {group.device.type}"
        return {"weights": weights, "tables": tables, "gradients": gradients, "where": where}


def compare_with_reference(plan: Plan, steps: int, trained: dict[str, Any]) -> Iterator[Check]:
    """The reference reads the data by itself, so the order of the rows is checked too."""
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
    theirs = trained["weights"] | {f"tables.{name}": part["vectors"] for name, part in trained["tables"].items()}
    for name, expected in after.items():
        difference = theirs[name] - expected
        size = np.linalg.norm(expected - before[name]) + 1e-5 * np.linalg.norm(expected) + 1e-30
        error = float(np.linalg.norm(difference) / size)
        yield Check("update", name, float(np.abs(difference).max(initial=0)), error, UPDATE_TOLERANCE)
    yield from trained["gradients"]


def _check_gradients(task: Task, network: Network[ShardedTables], rows: Rows, seed: StepSeed) -> Iterator[Check]:
    """Along a direction near each gradient that the real path computes, the loss in float64 must change as it says."""
    recorded = _recording(network)
    loss = task.loss(recorded, network.to_device(task.collate(rows, seed)))
    lookups = {
        recorder: {
            f"tables.{name}{f' (lookup {at + 1})' if at else ''}": result for at, result in enumerate(recorder.results)
        }
        for name, recorder in recorded.tables.collections.items()
    }
    vectors = {name: result for results in lookups.values() for name, result in results.items()}
    real = dict(network.model.named_parameters()) | vectors
    gradients = torch.autograd.grad(loss, list(real.values()), materialize_grads=True)

    model = copy.deepcopy(network.model).cpu().double().requires_grad_(False)
    exact = dict(model.named_parameters()) | {name: value.detach().cpu().double() for name, value in vectors.items()}
    replays = [_Replay(recorder.collection, [exact[name] for name in names]) for recorder, names in lookups.items()]
    plain = Network(model, Tables(replays), ProcessGroup())

    def exact_loss() -> float:
        # With gradients on, the lookups have the shapes that they had in training.
        with torch.enable_grad():
            return task.loss(plain, batch).item()

    arrays = as_plain_arrays(rows).items()
    rows = from_plain_arrays(
        {name: each.astype(np.float64) if each.dtype == np.float32 else each for name, each in arrays}
    )
    batch = task.collate(rows, seed)
    random = torch.Generator().manual_seed(0)
    with torch.no_grad(), fused_kernels(False):
        cost = exact_loss()
        for name, gradient in zip(real, gradients, strict=True):
            gradient, value = gradient.cpu().double(), exact[name]
            noise = torch.rand(gradient.shape, generator=random, dtype=torch.float64) * 2 - 1
            direction = gradient + 0.5 * gradient.norm() / noise.norm() * noise if gradient.any() else noise
            slope = (gradient * direction).sum().item()
            step = _RELATIVE_STEP * (cost / slope if slope else 1)
            original, costs = value.clone(), []
            for sign in (1, -1):
                value.copy_(original + sign * step * direction)
                costs.append(exact_loss())
            value.copy_(original)
            floor = 1e-13 * cost + 1e-30
            error = abs((floor + (costs[0] - costs[1]) / 2) / (floor + step * slope) - 1)
            yield Check("gradient", name, None, error, GRADIENT_TOLERANCE)
