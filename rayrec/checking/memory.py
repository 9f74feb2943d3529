"""The memory that each worker needs, worked out without allocating it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil
import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.data.rows import rows_bytes
from rayrec.data.source import MAX_OPEN_STREAMS
from rayrec.embeddings.spec import TableSpec, collections_of
from rayrec.inspection.inputs import InputSample
from rayrec.inspection.report import Report
from rayrec.inspection.wording import counted, in_bytes
from rayrec.optim.dense import DenseParameters
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.tasks.base import Task
from rayrec.tasks.checks import TaskChecks

PROCESS_BYTES = 700 * 2**20  # Python with torch, numba and Arrow on a CPU, and freed memory that the allocator keeps
_INDEX_BYTES = 64  # for each id of a dynamic table, at most
_BLOCKS_HELD = 3  # one in use, and the next both as read and as shuffled
_COPIES_TO_SAVE = 3  # of the arrays of a file: gathered, as bytes, and joined
_SHARE_WITHOUT_GRADIENTS = 2 / 3  # of a training row's activations
_ORDER_BYTES = 8  # for each row, its place in the shuffle
_FLOAT = 4

_FOR_TABLES = "More cluster.workers, smaller tables or embeddings.placement=disk would lower it."
_FOR_DENSE_PART = "Narrower layers under `model` would lower it."
_REMEDIES = {
    "tables": _FOR_TABLES,
    "optimizer state": _FOR_TABLES,
    "index": "More cluster.workers or embeddings.max_rows would lower it.",
    "step": "A smaller train.batch_size or eval.batch_size, or more cluster.workers, would lower it.",
    "blocks": "A smaller data.block_mb would lower it.",
}


class _Part(NamedTuple):
    """One line of the estimate, for one worker."""

    nbytes: float
    note: str


def report_memory(
    config: Config,
    task: Task,
    checks: TaskChecks,
    expected_rows: Mapping[str, float],
    samples: Mapping[str, InputSample],
    report: Report,
) -> None:
    """Add a worker's memory, with the fewest workers that the config allows.

    `expected_rows` has the sizes of tables that grow with the data. The others have those of their specs.
    """
    workers = config.cluster.worker_range[0]
    with torch.device("meta"):
        model = task.build_model()
    parts = _table_parts(config, task.tables(), expected_rows, workers)
    parts |= _dense_parts(config, model, checks.floats_per_item)
    floats_per_row = checks.activation_floats(model, samples, _runs_cpu_kernels(config))
    if floats_per_row is not None:
        step_bytes = _largest_batch(config) * floats_per_row * _FLOAT
        parts["step"] = _Part(step_bytes / workers, "a batch's activations and gradients")
    block_bytes = sum(_block_bytes(config, drawn) for drawn in samples.values())
    parts["blocks"] = _Part(block_bytes / workers, "rows that are read ahead")
    parts["process"] = _Part(PROCESS_BYTES, "Python, torch and the readers")

    title = f"Memory for each worker, with {counted(workers, 'worker')}"
    in_memory = {}
    for name, (nbytes, note) in parts.items():
        if config.embeddings.placement == "disk" and name in ("tables", "optimizer state"):
            note += ", on disk"
        else:
            in_memory[name] = nbytes
        report.add(title, name, f"{in_bytes(nbytes):>12}", note)
    total = sum(in_memory.values())
    caveat = "" if "step" in parts else "at least: a step's activations come on top"
    report.add(title, "total", f"{in_bytes(total):>12}", caveat)
    if total > (installed := psutil.virtual_memory().total):
        remedy = _REMEDIES.get(max(in_memory, key=in_memory.__getitem__), _FOR_DENSE_PART)
        report.warnings.append(
            f"A worker needs {in_bytes(total)}, and this machine has {in_bytes(installed)}. {remedy}"
        )


def _table_parts(
    config: Config, tables: Sequence[TableSpec], expected_rows: Mapping[str, float], workers: int
) -> dict[str, _Part]:
    """The memory of the embedding tables, their optimizers and, for dynamic ones, their index."""
    if not tables:
        return {}
    collections = collections_of(tables)
    weight_floats = state_floats = dynamic_ids = 0.0
    shapes = []
    for collection in collections:
        sizes = [expected_rows.get(table.name, table.rows or 0) for table in collection.tables]
        rows = sum(sizes)
        if collection.is_dynamic:
            dynamic_ids += rows
            rows = min(rows, config.embeddings.max_rows or rows)
            local_rows = 2 * rows / workers  # the storage doubles when it is full
        else:
            local_rows = rows / workers
            if workers > 1:
                local_rows += sum(size for size in sizes if size < config.embeddings.replicate_below)
        state_width = sum(RowOptimizer(collection.optimizer, lazy=True).state_widths(collection.dim).values())
        if collection.has_leaders:
            state_width += 1  # how often each row was met
        weight_floats += local_rows * collection.dim
        state_floats += local_rows * state_width
        shapes.append(f"{rows:,.0f} rows of {collection.dim}")
    optimizers = dict.fromkeys(collection.optimizer.name for collection in collections)
    parts = {
        "tables": _Part(weight_floats * _FLOAT, f"{' and '.join(shapes)} over all workers"),
        "optimizer state": _Part(state_floats * _FLOAT, " and ".join(optimizers)),
    }
    if any(collection.is_dynamic for collection in collections):
        parts["index"] = _Part(dynamic_ids / workers * _INDEX_BYTES, "of the dynamic table")
    return parts


def _dense_parts(config: Config, model: nn.Module, floats_per_item: int) -> dict[str, _Part]:
    """The memory of the dense weights, of which every worker has a copy."""
    weights = sum(parameter.numel() for parameter in model.parameters())
    states = len(DenseParameters(nn.Linear(1, 1, bias=False), config.optimizer, torch.device("cpu"), 1).state())
    copies_to_train = 3 + states
    copies_to_save = _COPIES_TO_SAVE * max(1, states)
    note = f"{weights:,} weights, two copies of their gradient, and {config.optimizer.name}'s state"
    parts = {
        "dense part": _Part(weights * copies_to_train * _FLOAT, note),
        "checkpoint": _Part(weights * copies_to_save * _FLOAT, "copies of the dense part while it is saved or updated"),
    }
    if floats_per_item:
        item_bytes = floats_per_item * (copies_to_train + copies_to_save) * _FLOAT
        parts["items"] = _Part(0, f"not counted: {item_bytes:,} bytes for each distinct item")
    return parts


def _runs_cpu_kernels(config: Config) -> bool:
    train = config.train
    is_plain_fp32 = train.precision in ("auto", "fp32") and not train.compile
    return train.kernels == "auto" and is_plain_fp32 and config.cluster.device != "cuda"


def _largest_batch(config: Config) -> float:
    """The rows of a training batch or, if that takes more memory, what a validation batch amounts to in such rows."""
    if config.data.has_validation or config.data.test:
        return max(config.train.batch_size, config.eval.batch_size * _SHARE_WITHOUT_GRADIENTS)
    return config.train.batch_size


def _block_bytes(config: Config, drawn: InputSample) -> float:
    """The encoded rows of an input that are read ahead, over all workers."""
    sample_bytes = sum(_ORDER_BYTES * len(encoded.table) + rows_bytes(encoded.rows) for _, encoded in drawn.chunks)
    block = config.data.block_bytes * (MAX_OPEN_STREAMS + 1) / MAX_OPEN_STREAMS
    return _BLOCKS_HELD * sample_bytes * drawn.extent.growth * min(1, block / max(1, drawn.extent.all_bytes))
