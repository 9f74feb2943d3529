"""`pr_auc` without each block of rows, for the intervals of `compare`."""

import numpy as np

from rayrec.tasks.click.metrics import Weights, precisions, ratio, weights_of
from rayrec.tasks.jackknife import RowIndex

_CELLS_AT_ONCE = 2**18


def pr_auc_without_blocks(
    scores: np.ndarray, labels: np.ndarray, weights: Weights, blocks: np.ndarray, num_blocks: int
) -> np.ndarray:
    """The average precision of all rows, and then of all but each block. NaN where no positive is left.

    Only the positives' scores matter as thresholds. So the rows are put between those once, and a block's weights are
    then taken from the totals.
    """
    thresholds = np.unique(scores[labels])
    num_levels = len(thresholds) + 1
    levels = np.empty(len(scores), np.int32)  # how many thresholds lie above each row
    for start in range(0, len(scores), _CELLS_AT_ONCE):
        part = scores[start : start + _CELLS_AT_ONCE]
        order = np.argsort(part)  # searching in ascending order stays in the cache
        levels[start + order] = len(thresholds) - thresholds.searchsorted(part[order], "right")

    def by_level(rows: RowIndex, cells: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the positives and that of all rows in each of the `cells`, as [count, levels]."""
        is_positive, own_weights = labels[rows], weights_of(rows, weights)
        of_positives = np.bincount(cells[is_positive], weights_of(is_positive, own_weights), count * num_levels)
        return of_positives.reshape(count, -1), np.bincount(cells, own_weights, count * num_levels).reshape(count, -1)

    all_clicks, all_rows = by_level(slice(None), levels, 1)
    values = [_average_precision(all_clicks, all_rows)]
    blocks_at_once = max(1, _CELLS_AT_ONCE // num_levels)
    for first in range(0, num_blocks, blocks_at_once):
        count = min(blocks_at_once, num_blocks - first)
        members = np.flatnonzero((blocks >= first) & (blocks < first + count))
        clicks, rows = by_level(members, (blocks[members] - first) * num_levels + levels[members], count)
        values.append(_average_precision(all_clicks - clicks, all_rows - rows))
    return np.concatenate(values)


def _average_precision(clicks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """From the weights at each threshold, the highest first: [sets of rows, levels] -> [sets of rows]."""
    return ratio((clicks * precisions(clicks.cumsum(1), rows.cumsum(1))).sum(1), clicks.sum(1))
