"""The softmax of each row of a block of logits, in place and without gradients."""

import numpy as np
import torch
from numba import prange
from torch.nn.functional import pad

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, exp, highest, load, maximum, splat, store, total
from rayrec.ops.backend import Backend, as_array, backend_for


def softmax_in_place(logits: torch.Tensor, biases: torch.Tensor) -> torch.Tensor:
    """Turn `logits` [rows, columns] plus `biases` [columns] into probabilities. Returns each row's log-sum-exp.

    The logits are contiguous, and may have another type than the biases. The result has the finer of the two.
    """
    if backend_for(biases) is Backend.NUMBA and logits.dtype in (torch.float32, torch.bfloat16):
        log_totals = biases.new_empty(len(logits))
        padded = pad(biases, (0, -len(biases) % LANES), value=-torch.inf)  # so that spare lanes count for nothing
        _softmax(as_array(logits), padded.numpy(), log_totals.numpy())
        return log_totals
    dtype = torch.promote_types(logits.dtype, biases.dtype)
    logits += biases.to(logits.dtype)
    largest = logits.amax(1).to(dtype)
    return largest - torch.softmax(logits, 1, out=logits).amax(1).to(dtype).log()


@parallel
def _softmax(logits: np.ndarray, biases: np.ndarray, log_totals: np.ndarray) -> None:
    for row in prange(len(logits)):
        log_totals[row] = _softmax_row(logits, biases, np.intp(row))


@inlined
def _softmax_row(logits: np.ndarray, biases: np.ndarray, row: int) -> float:
    width = logits.shape[1]
    largest_of_lanes = splat(-np.inf)
    for column in range(0, width, LANES):
        values = load(logits, row * width + column, width - column) + load(biases, column, LANES)
        largest_of_lanes = maximum(largest_of_lanes, values)
    largest = highest(largest_of_lanes)
    summed = splat(0)
    for column in range(0, width, LANES):
        at, left = row * width + column, width - column
        powers = exp(load(logits, at, left) + load(biases, column, LANES) - splat(largest))
        summed = summed + powers
        store(logits, at, left, powers)
    factor = splat(np.float32(1) / total(summed))
    for column in range(0, width, LANES):
        at, left = row * width + column, width - column
        store(logits, at, left, load(logits, at, left) * factor)
    return largest + np.log(total(summed))
