"""Scoring a user's Ray Dataset, as one more lazy step of its pipeline."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial

import pyarrow as pa
import ray
import ray.data

from rayrec.cluster.scoring import usable_gpu_nodes
from rayrec.cluster.visibility import check_visible
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.inference.table_files import pickling_mapped_tables_whole

ModelCall = Callable[[Model, pa.Table], pa.Table]
_GPU_BATCH_ROWS = 2**16  # Ray Data wants a size for GPUs. The model cuts these into batches of eval.batch_size
_MODELS_PER_PROCESS = 4  # a pipeline may score each block with several


def score_dataset(model: Model, dataset: ray.data.Dataset, call: ModelCall) -> ray.data.Dataset:
    """A Dataset of what `call` makes of `dataset`, in its order. Nothing is read until that is consumed.

    On CPUs it scores in tasks, which free their CPU after each block. Actors would hold theirs, and on a small cluster
    leave none for the steps that feed them. For the same reason, the actors that GPUs need reserve no CPU.
    """
    if not ray.is_initialized():  # a Dataset that only names its files may not have connected yet
        ray.init()
    num_gpus = 0
    if model.device.type != "cpu":
        num_gpus = sum(int(node.get("GPU", 0)) for node in usable_gpu_nodes("auto", private=False))
    stored = _put(model if num_gpus else model.on_cpu())
    # A Dataset shares its context with the one that it is made from, whose settings are the caller's.
    dataset = ray.data.Dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    score = partial(dataset.map_batches, batch_format="pyarrow", udf_modifying_row_count=False)
    if not num_gpus:
        return score(_predict, fn_args=(stored, call))
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=num_gpus)
    return score(_Predictor, fn_args=(stored, call), batch_size=_GPU_BATCH_ROWS, compute=pool, num_gpus=1, num_cpus=0)


def _put(model: Model) -> ray.ObjectRef:
    """Put the model in the object store, from where each node fetches it once and its processes share the tables.

    Mapped tables go by name, unless a node cannot see their files.
    """
    with nullcontext() if _is_seen_by_all_nodes(model) else pickling_mapped_tables_whole():
        return ray.put(model)


def _is_seen_by_all_nodes(model: Model) -> bool:
    if not model.snapshot.folder.is_local:  # then its tables are in memory
        return False
    try:
        check_visible([model.snapshot.manifest_file()])
    except (UserError, OSError):
        return False
    return True


@lru_cache(_MODELS_PER_PROCESS)
def _fetched(stored: ray.ObjectRef) -> Model:
    return ray.get(stored)


def _predict(batch: pa.Table, stored: ray.ObjectRef, call: ModelCall) -> pa.Table:
    try:
        return call(_fetched(stored), batch)
    except UserError as error:
        raise UserError(f"In a block of the Dataset: {error}") from None


class _Predictor:
    """`_predict` as a class, which is how Ray Data is asked for actors."""

    def __call__(self, batch: pa.Table, stored: ray.ObjectRef, call: ModelCall) -> pa.Table:
        return _predict(batch, stored, call)
