"""`rayrec verify`: the real path, on the real workers, against `torch.optim` and against finite differences."""

import copy
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.data.batches import Position
from rayrec.data.loader import Loader, LocalLoader
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Rows, as_plain_arrays, concat_rows, from_plain_arrays
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.sharded import Leading
from rayrec.ops.backend import fused_kernels
from rayrec.tasks.base import Network, Task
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
    """Stands in for a set of tables, and remembers the ids and vectors of each lookup."""

    def __init__(self, tables: Any) -> None:
        self.tables = tables
        self.ids: list[np.ndarray] = []
        self.vectors: list[torch.Tensor] = []

    def __call__(self, ids: np.ndarray, *leading: Leading) -> torch.Tensor:
        self.ids.append(ids)
        self.vectors.append(self.tables(ids, *leading))
        return self.vectors[-1]


def _recording(network: Network) -> tuple[Network, dict[str, _Recorder]]:
    recorded, recorders = copy.copy(network), {name: _Recorder(tables) for name, tables in network.tables.items()}
    recorded.tables = recorders  # type: ignore[assignment]
    return recorded, recorders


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
        recorded, recorders = _recording(network)
        with torch.no_grad():
            train_step.task.loss(recorded, concat_rows(batches))
        tables = {
            name: concat_rows(group.all_gather({"ids": each.ids[0], "vectors": each.vectors[0].cpu().numpy()}))
            for name, each in recorders.items()
        }
        weights = {name: value.detach().cpu().numpy().copy() for name, value in network.model.named_parameters()}
        gradients = list(_check_gradients(train_step.task, network, batches[0]))
        where = f"{group.size} worker(s) on {group.device.type}"
        return {"weights": weights, "tables": tables, "gradients": gradients, "where": where}


def compare_with_reference(plan: Plan, steps: int, trained: dict[str, Any]) -> Iterator[Check]:
    """The reference reads the data by itself, so the order of the rows is checked too."""
    batches = _first_batches(plan, LocalLoader(plan.sources), ProcessGroup(), steps)
    reference = Reference(plan.config, plan.task, batches)
    parameters = dict(reference.network.model.named_parameters())
    parameters |= {f"tables.{name}": tables.weight for name, tables in reference.tables.items()}
    before = {name: value.detach().numpy().copy() for name, value in parameters.items()}
    reference.train()
    after = {name: value.detach().numpy() for name, value in parameters.items()}
    for name, tables in reference.tables.items():  # compared where the batches use them
        used = tables.rows_of(trained["tables"][name]["ids"])
        for values in (before, after):
            values[f"tables.{name}"] = values[f"tables.{name}"][used]
    theirs = trained["weights"] | {f"tables.{name}": part["vectors"] for name, part in trained["tables"].items()}
    for name, expected in after.items():
        difference = theirs[name] - expected
        size = np.linalg.norm(expected - before[name]) + 1e-5 * np.linalg.norm(expected) + 1e-30
        error = float(np.linalg.norm(difference) / size)
        yield Check("update", name, float(np.abs(difference).max(initial=0)), error, UPDATE_TOLERANCE)
    yield from trained["gradients"]


def _check_gradients(task: Task, network: Network, rows: Rows) -> Iterator[Check]:
    """Along a direction near each gradient that the real path computes, the loss in float64 must change as it says."""
    recorded, recorders = _recording(network)
    loss, _ = task.loss(recorded, rows)
    vectors = {f"tables.{name}": recorder.vectors[0] for name, recorder in recorders.items()}
    real = dict(network.model.named_parameters()) | vectors
    gradients = torch.autograd.grad(loss, list(real.values()), materialize_grads=True)

    model = copy.deepcopy(network.model).cpu().double()
    exact = dict(model.named_parameters()) | {name: value.detach().cpu().double() for name, value in vectors.items()}
    tables = {name: lambda ids, name=name: exact[f"tables.{name}"] for name in recorders}
    plain = Network(model, tables, ProcessGroup(), network.step_seed)  # type: ignore[arg-type]
    arrays = as_plain_arrays(rows).items()
    rows = from_plain_arrays(
        {name: each.astype(np.float64) if each.dtype == np.float32 else each for name, each in arrays}
    )
    random = torch.Generator().manual_seed(0)
    with torch.no_grad(), fused_kernels(False):
        cost = task.loss(plain, rows)[0].item()
        for name, gradient in zip(real, gradients, strict=True):
            gradient, value = gradient.cpu().double(), exact[name]
            noise = torch.rand(gradient.shape, generator=random, dtype=torch.float64) * 2 - 1
            direction = gradient + 0.5 * gradient.norm() / noise.norm() * noise if gradient.any() else noise
            slope = (gradient * direction).sum().item()
            step = _RELATIVE_STEP * (cost / slope if slope else 1)
            original, costs = value.clone(), []
            for sign in (1, -1):
                value.copy_(original + sign * step * direction)
                costs.append(task.loss(plain, rows)[0].item())
            value.copy_(original)
            floor = 1e-13 * cost + 1e-30
            error = abs((floor + (costs[0] - costs[1]) / 2) / (floor + step * slope) - 1)
            yield Check("gradient", name, None, error, GRADIENT_TOLERANCE)
