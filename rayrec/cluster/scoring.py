"""Scoring and encoding on Ray Data: in a task for each CPU, or in an actor for each GPU."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import ray
import ray.data

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.cluster import ray_compat
from rayrec.cluster.connection import connected
from rayrec.cluster.devices import usable_nodes
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.resources import Resources
from rayrec.cluster.visibility import check_visible
from rayrec.config.schema import ClusterConfig
from rayrec.data.frames.layout import frame_name
from rayrec.data.preparation import Work, run_here
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.inference.files import without_gpus
from rayrec.training.monitor import say

_MAX_CPUS_BESIDE_GPU = 16  # they parse the input and look its ids up
_RELEASE_SECONDS = 5


class GpuPool(NamedTuple):
    """The actors that score: how many there are at most, and the CPUs that each reserves beside its GPU."""

    size: int
    cpus: int


def run_on_ray(
    address: str | None, work: Sequence[Work], source: Source, model: Snapshot | None, device: str = "cpu"
) -> Iterator[Any]:
    """Run work over `source` on the GPUs or the CPUs of a cluster, and yield its results in order.

    `model` is the one that the work loads, if any. Each task on CPUs then reserves enough of a node to hold it.
    """
    with connected(address) as private:
        try:
            check_visible([model.manifest_file(), *source.files] if model else source.files)
        except UserError:
            if not any(frame_name(file.location) for file in source.files):
                raise
            say("Scoring in this process: other nodes cannot see the frame's temporary copy, or the model.")
            yield from run_here(work)
            return
        growing = device == "cuda" and ray_compat.has_autoscaler()
        free = ray.available_resources()
        if pool := gpu_pool(device, usable_gpu_nodes(device, private), free, growing):
            yield from _results_from_gpus(work, pool)
            _wait_for_release(free.get("GPU", 0))
            return
        if model:
            work = [partial(_run_without_gpus, partial(task.func, **task.keywords), *task.args) for task in work]
        readers = ReaderPool.everywhere(source.config.block_bytes, memory=model.weight_bytes() if model else 0)
        yield from readers.results(work)


def usable_gpu_nodes(device: str, private: bool) -> list[Resources]:
    """The resources of the nodes with GPUs. For `auto`, those whose GPUs only Ray can count are left out."""
    nodes = usable_nodes(ClusterConfig.model_validate({"device": device}), private, say, "Scoring")
    return [node for node in nodes if node.get("GPU", 0) >= 1]


def gpu_pool(device: str, nodes: list[Resources], free: Resources, growing: bool) -> GpuPool | None:
    """The actors for a choice of device, or None to score on CPUs.

    `auto` takes the GPUs that are `free` now. `cuda` also waits for busy ones and, in a `growing` cluster, for a node.
    """
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1]
    if device == "cpu" or (device == "auto" and not (gpu_nodes and free.get("GPU", 0) >= 1)):
        return None
    if not gpu_nodes:
        if not growing:
            raise UserError("--device is cuda, but the cluster has no GPU. Add a node with one, or use --device cpu.")
        return GpuPool(size=1, cpus=1)
    count = int(sum(node["GPU"] for node in gpu_nodes))
    if device == "auto":
        count = min(count, int(free["GPU"]))
    cpus = min(_MAX_CPUS_BESIDE_GPU, free.get("CPU", 0) / count, *(n.get("CPU", 0) / n["GPU"] for n in gpu_nodes))
    return GpuPool(count, int(cpus))


def _wait_for_release(free_before: float) -> None:
    """Give Ray a moment to free the actors' GPUs, or the second pass of `compare` would find them busy."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while ray.available_resources().get("GPU", 0) < free_before and time.monotonic() < deadline:
        time.sleep(0.05)


def _run_without_gpus(function: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    with without_gpus():
        yield from function(*arguments)


def _results_from_gpus(work: Sequence[Work], pool: GpuPool) -> Iterator[Any]:
    """Run the work in actors. A task with a GPU would get a new process, and start CUDA and load the model again."""
    if not work:
        return
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = False
    context.enable_operator_progress_bars = False
    context.execution_options.preserve_order = True
    with ray.data.DataContext.current(context):
        numbers = ray.data.from_items(list(range(len(work))), override_num_blocks=len(work))
        results = numbers.map_batches(
            _GpuActor,
            fn_constructor_args=(ray.put(list(work)),),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(pool.size, len(work))),
            num_gpus=1,
            num_cpus=pool.cpus,
        )
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
        for cell in batch["pickled"]:
            result = pickle.loads(cell.as_buffer())
            if isinstance(result, UserError):
                raise result
            yield result


class _GpuActor:
    """Runs the items of the work whose numbers it is sent, and gives a row for each result."""

    def __init__(self, work: ray.ObjectRef) -> None:
        self._work = ray.get(work)

    def __call__(self, numbers: pa.Table) -> Iterator[pa.Table]:
        try:
            for number in numbers["item"].to_pylist():
                yield from map(_as_row, self._work[number]())
        except UserError as error:  # as a result it reaches the user in order, and without Ray's traceback
            yield _as_row(UserError(str(error)))


def _as_row(result: Any) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(result, protocol=5)], pa.large_binary())})
