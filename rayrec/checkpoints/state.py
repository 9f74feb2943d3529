"""Everything but tensors that a run needs in order to go on."""

import numpy as np
import xxhash
from pydantic import BaseModel

from rayrec.data.batches import Position
from rayrec.data.rows import BadRow
from rayrec.optim.loss_scale import LossScale
from rayrec.tasks.base import Curves, Metrics


class RunState(BaseModel):
    step: int = 0
    """Steps done."""
    position: Position = Position()
    other_positions: dict[str, Position] = {}
    """Of mixed sources besides the main one."""
    epochs_done: float = 0
    rows_trained: int = 0
    rows_rejected_in_training: int = 0
    """Counted each time an epoch meets them."""
    bad_rows: list[BadRow] = []
    digest: int = 0
    loss_sum: float = 0
    loss_targets: float = 0
    """These two are since the last line of metrics.jsonl."""
    loss: float | None = None
    evaluated_step: int | None = None
    metrics: Metrics = {}
    curves: Curves = {}
    best_step: int | None = None
    """Of the checkpoint that will become the model; None where the last is kept."""
    best_metrics: Metrics = {}
    best_curves: Curves = {}
    evaluations_since_best: int = 0
    seconds: float = 0
    loss_scale: LossScale = LossScale()
    earlier_updates: int = 0
    """Those of the runs whose optimizers' state this one took over."""


def digest_term(row_hashes: np.ndarray, step: int) -> int:
    """What a rank's rows add to the digest, modulo 2^64. As a sum, it ignores how the batch was divided."""
    return int(row_hashes.sum(dtype=np.uint64)) * (xxhash.xxh64_intdigest(b"%d" % step) | 1)
