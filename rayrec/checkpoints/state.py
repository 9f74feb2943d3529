"""Everything but tensors that a run needs in order to go on."""

import numpy as np
import xxhash
from pydantic import BaseModel

from rayrec.data.batches import Position
from rayrec.data.rows import BadRow
from rayrec.optim.loss_scale import LossScale
from rayrec.tasks.base import Curves, Metrics


class RunState(BaseModel):
    """The progress of a run, as a checkpoint's manifest stores it under `state`."""

    step: int = 0
    """The number of steps done."""
    position: Position = Position()
    """Where the next batch starts in the main source."""
    other_positions: dict[str, Position] = {}
    """Where it starts in the other sources of a mix."""
    epochs_done: float = 0
    rows_trained: int = 0
    rows_rejected_in_training: int = 0
    """Bad rows that were skipped, counted each time an epoch meets them."""
    bad_rows: list[BadRow] = []
    digest: int = 0
    """The running hash of the rows of every step. See `digest_term`."""
    loss_sum: float = 0
    """The summed loss since the last line of metrics.jsonl."""
    loss_targets: float = 0
    """The number of targets in `loss_sum`."""
    loss: float | None = None
    evaluated_step: int | None = None
    """The step of the latest validation, whose results are `metrics` and `curves`."""
    metrics: Metrics = {}
    curves: Curves = {}
    best_step: int | None = None
    """The step of the checkpoint that will become the model, or None where the last is kept."""
    best_metrics: Metrics = {}
    best_curves: Curves = {}
    evaluations_since_best: int = 0
    seconds: float = 0
    loss_scale: LossScale = LossScale()
    earlier_updates: int = 0
    """The updates made by the runs whose optimizers' state this one took over."""


def digest_term(row_hashes: np.ndarray, step: int) -> int:
    """What a rank's rows add to the digest, modulo 2^64. As a sum, it ignores how the batch was divided."""
    return int(row_hashes.sum(dtype=np.uint64)) * (xxhash.xxh64_intdigest(b"%d" % step) | 1)
