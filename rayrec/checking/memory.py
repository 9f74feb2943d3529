"""The memory that each worker needs, worked out without allocating it."""

import psutil
import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.data.source import MAX_OPEN_STREAMS
from rayrec.inspection.inputs import Drawn
from rayrec.inspection.report import Report
from rayrec.inspection.wording import counted, in_bytes
from rayrec.optim.dense import DenseParameters
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.tasks.base import Task
from rayrec.tasks.click.activations import ListSizes, floats_per_row
from rayrec.tasks.click.task import ClickTask

PROCESS_BYTES = 700 * 2**20  # Python with torch, numba and Arrow on a CPU, and freed memory that the allocator keeps
_INDEX_BYTES = 64  # for each id of a dynamic table, at most
_BLOCKS_HELD = 3  # one in use, and the next both as read and as shuffled
_COPIES_TO_SAVE = 3  # of the arrays of a file: gathered, as bytes, and joined
_SHARE_WITHOUT_GRADIENTS = 2 / 3  # of a training row's activations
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


def report_memory(
    config: Config, task: Task, distinct: dict[str, float], samples: dict[str, Drawn], report: Report
) -> None:
    """For the fewest workers that the config allows. `distinct` has the ids of each table."""
    workers = config.cluster.worker_range[0]
    tables = _tables(config, task, distinct, workers) if isinstance(task, ClickTask) else {}
    parts = tables | _dense(config, task, samples, workers)
    parts["blocks"] = sum(_block_bytes(config, each) for each in samples.values()) / workers, "rows that are read ahead"
    parts["process"] = PROCESS_BYTES, "Python, torch and the readers"
    title = f"Memory for each worker, with {counted(workers, 'worker')}"
    on_disk = {"tables", "optimizer state"} if config.embeddings.placement == "disk" else set()
    for name, (nbytes, note) in parts.items():
        report.add(title, name, f"{in_bytes(nbytes):>12}", note + ", on disk" * (name in on_disk))
    total = sum(nbytes for name, (nbytes, _) in parts.items() if name not in on_disk)
    known = "" if isinstance(task, ClickTask) else "at least: a step's activations come on top"
    report.add(title, "total", f"{in_bytes(total):>12}", known)
    if total > (here := psutil.virtual_memory().total):
        largest = max(parts.keys() - on_disk, key=lambda name: parts[name][0])
        remedy = _REMEDIES.get(largest, _FOR_DENSE_PART)
        report.warnings.append(f"A worker needs {in_bytes(total)}, and this machine has {in_bytes(here)}. {remedy}")


def _tables(config: Config, task: ClickTask, distinct: dict[str, float], workers: int) -> dict[str, tuple[float, str]]:
    embeddings, fields, sizes = config.embeddings, task.fields, {}
    for each in fields.all:
        own = each.id_mapper.config
        if own.ids == "vocabulary":
            sizes[each.table] = min(1 + distinct.get(each.table, 0), own.rows or 2**31)
        elif fields.is_dynamic:
            most = float("inf") if own.ids == "dynamic" else each.id_mapper.num_rows
            sizes[each.table] = min(distinct.get(each.table, 0), most)
        else:
            sizes[each.table] = each.id_mapper.num_rows
    ids = sum(sizes.values())
    rows = min(ids, embeddings.max_rows or ids)
    held = rows / workers
    if fields.is_dynamic:
        held *= 2  # the storage doubles when it is full
    elif workers > 1:
        held += sum(size for size in sizes.values() if size < embeddings.replicate_below)
    state = sum(RowOptimizer(embeddings.optimizer, lazy=True).state_widths(embeddings.dim).values())
    if any(table.has_leader for table in task.tables()):
        state += 1
    parts = {
        "tables": (held * embeddings.dim * _FLOAT, f"{rows:,.0f} rows of {embeddings.dim} over all workers"),
        "optimizer state": (held * state * _FLOAT, embeddings.optimizer.name),
    }
    return parts | ({"index": (ids / workers * _INDEX_BYTES, "of the dynamic table")} if fields.is_dynamic else {})


def _dense(config: Config, task: Task, samples: dict[str, Drawn], workers: int) -> dict[str, tuple[float, str]]:
    with torch.device("meta"):
        model = task.build_model()
    weights = sum(each.numel() for each in model.parameters())
    states = len(DenseParameters(nn.Linear(1, 1, bias=False), config.optimizer, torch.device("cpu"), 1).state())
    note = f"{weights:,} weights, two copies of their gradient, and {config.optimizer.name}'s state"
    parts = {"dense part": (weights * (3.0 + states) * _FLOAT, note)}
    copies = _COPIES_TO_SAVE * max(1, states)
    parts["checkpoint"] = weights * copies * _FLOAT, "copies of the dense part while it is saved or updated"
    if task.recommends and hasattr(config.model, "dim"):
        item_bytes = config.model.dim * (3 + states + copies) * _FLOAT
        parts["items"] = 0, f"not counted: {item_bytes:,} bytes for each distinct item"
    if isinstance(task, ClickTask):
        parts["step"] = _step_bytes(config, task, model, samples) / workers, "a batch's activations and gradients"
    return parts


def _step_bytes(config: Config, task: ClickTask, model: nn.Module, samples: dict[str, Drawn]) -> float:
    """Over all workers: of a batch in training or, if that takes more, in validation."""
    train = config.train
    fused = train.kernels == "auto" and train.precision in ("auto", "fp32") and not train.compile
    fused = fused and config.cluster.device != "cuda"
    lists = ListSizes.of(task, [piece.rows for drawn in samples.values() for _, piece in drawn.pieces])
    rows: float = train.batch_size
    if config.data.has_validation or config.data.test:
        rows = max(rows, config.eval.batch_size * _SHARE_WITHOUT_GRADIENTS)
    return rows * floats_per_row(task, model, lists, fused) * _FLOAT


def _block_bytes(config: Config, drawn: Drawn) -> float:
    encoded = sum(8 * len(piece.table) + sum(each.nbytes for each in piece.rows.values()) for _, piece in drawn.pieces)
    block = config.data.block_bytes * (MAX_OPEN_STREAMS + 1) / MAX_OPEN_STREAMS
    return _BLOCKS_HELD * encoded * drawn.extent.growth * min(1, block / max(1, drawn.extent.all_bytes))
