"""SGD, Adagrad, row-wise Adagrad and Adam on chosen rows of a RowStore, as one kernel or as torch operations.

They give the results of `torch.optim`, but are written here because its sparse optimizers make several passes over
the rows, have no row-wise Adagrad, and cannot skip a step on the device.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import parallel
from rayrec.kernels.simd import LANES, load, prefetch, splat, sqrt, store, total
from rayrec.ops import triton_launch
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.gather_scatter import LOOKAHEAD, sum_by_index
from rayrec.ops.segments import Segments
from rayrec.optim.config import OptimizerConfig
from rayrec.optim.row_store import MEAN, SQUARES, WEIGHTS, RowStore

_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = range(4)
_RULES = {"sgd": _SGD, "adagrad": _ADAGRAD, "rowwise_adagrad": _ROWWISE_ADAGRAD, "adam": _ADAM}


class _Hyperparameters(NamedTuple):
    """The numbers of one step, with Adam's bias correction folded into `lr` and `eps`."""

    lr: float
    eps: float
    weight_decay: float
    mean_rate: float  # 1 - beta1
    squares_rate: float  # 1 - beta2


# The CPU kernel gets those numbers and the gradient's scale as one float32 array, at these positions.
_LR, _EPS, _WEIGHT_DECAY, _MEAN_RATE, _SQUARES_RATE, _SCALE = range(6)


class RowOptimizer:
    """An update rule that changes only the rows it is given. Its state lies in the RowStore, beside the weights."""

    def __init__(self, config: OptimizerConfig, lazy: bool) -> None:
        """With `lazy`, Adam adds `eps` before its bias correction, as `SparseAdam` does; otherwise after, as `Adam`."""
        self.config = config
        self.lazy = lazy
        self._rule = _RULES[config.name]

    def state_widths(self, width: int) -> dict[str, int]:
        """The name and width of each array of state that rows of this `width` need."""
        return {
            _SGD: {},
            _ADAGRAD: {SQUARES: width},
            _ROWWISE_ADAGRAD: {SQUARES: 1},
            _ADAM: {SQUARES: width, MEAN: width},
        }[self._rule]

    def rates(self, lr_scale: float, step: int) -> np.ndarray:
        """The numbers of one step as five float32, for the Triton form to read on the device."""
        return np.array(self._hyperparameters(lr_scale, step), np.float32)

    def update(
        self,
        target: RowStore,
        rows: torch.Tensor,
        gradients: torch.Tensor,
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
        rates: torch.Tensor | None = None,
    ) -> None:
        """Apply `gradients * scale` to distinct `rows`, at `lr_scale` times the configured rate. Steps count from 0.

        A scale of zero changes nothing, even if the gradients are not finite. A GPU decides that by itself.
        Only the Triton form uses `rates`, which is `self.rates(lr_scale, step)` on the device and saves it a copy.
        """
        backend = backend_for(target.weights)
        if backend is Backend.TRITON:
            self._update_with_triton(target, rows, gradients, None, scale, lr_scale, step, rates)
            return
        hyper = self._hyperparameters(lr_scale, step)
        if backend is Backend.NUMBA:
            self._update_with_numba(target, rows, gradients, scale.item(), hyper)
        else:
            self._update_with_torch(target, rows, gradients, scale.to(target.device), hyper)

    def update_by_id(
        self,
        target: RowStore,
        rows: torch.Tensor,
        gradients: torch.Tensor,
        index: torch.Tensor,
        segments: Segments | None,
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
        rates: torch.Tensor | None = None,
    ) -> None:
        """`update` by `sum_by_index(gradients, index, len(rows), segments)`, which the Triton form never stores.

        `gradients` [n, fields, width] has a vector for each id, and `index` [n, fields] the id's place in `rows`.
        """
        if segments is not None and backend_for(target.weights, gradients) is Backend.TRITON:
            self._update_with_triton(target, rows, gradients, segments, scale, lr_scale, step, rates)
        else:
            by_row = sum_by_index(gradients, index, len(rows), segments).to(target.device)
            self.update(target, rows, by_row, scale, lr_scale, step, rates)

    def _hyperparameters(self, lr_scale: float, step: int) -> _Hyperparameters:
        lr = self.config.lr * lr_scale
        eps = self.config.eps
        beta1, beta2 = self.config.betas
        if self._rule == _ADAM:
            correction = math.sqrt(1 - beta2 ** (step + 1))
            lr = lr * correction / (1 - beta1 ** (step + 1))
            if not self.lazy:
                eps *= correction
        return _Hyperparameters(lr, eps, self.config.weight_decay, 1 - beta1, 1 - beta2)

    def _update_with_triton(
        self,
        target: RowStore,
        rows: torch.Tensor,
        gradients: torch.Tensor,
        segments: Segments | None,
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
        rates: torch.Tensor | None,
    ) -> None:
        if rates is None:
            rates = target.to_device(torch.from_numpy(self.rates(lr_scale, step)))
        state = self.state_widths(target.weights.shape[1])
        squares, means = (target.arrays[name] if name in state else None for name in (SQUARES, MEAN))
        scale = target.to_device(scale)
        triton_launch.update_rows(target.weights, squares, means, rows, gradients, segments, rates, scale)

    def _update_with_numba(
        self, target: RowStore, rows: torch.Tensor, gradients: torch.Tensor, scale: float, hyper: _Hyperparameters
    ) -> None:
        if scale == 0:
            return
        # The weights stand in for state that the rule does not have, and which the kernel then only prefetches.
        arrays = [target.arrays.get(name, target.weights).numpy() for name in (WEIGHTS, SQUARES, MEAN)]
        _update(self._rule, *arrays, rows.numpy(), gradients.numpy(), np.array([*hyper, scale], np.float32))

    def _update_with_torch(
        self,
        target: RowStore,
        rows: torch.Tensor,
        gradients: torch.Tensor,
        scale: torch.Tensor,
        hyper: _Hyperparameters,
    ) -> None:
        old = {name: array.index_select(0, rows) for name, array in target.arrays.items()}
        new = {}
        direction = gradient = (gradients * scale).add_(old[WEIGHTS], alpha=hyper.weight_decay)
        if self._rule == _ADAGRAD:
            new[SQUARES] = old[SQUARES].addcmul(gradient, gradient)
        elif self._rule == _ROWWISE_ADAGRAD:
            new[SQUARES] = old[SQUARES] + gradient.square().mean(1, keepdim=True)
        elif self._rule == _ADAM:
            new[SQUARES] = old[SQUARES].lerp(gradient.square(), hyper.squares_rate)
            new[MEAN] = direction = old[MEAN].lerp(gradient, hyper.mean_rate)
        if SQUARES in new:
            direction = direction / new[SQUARES].sqrt().add_(hyper.eps)
        new[WEIGHTS] = old[WEIGHTS].sub(direction, alpha=hyper.lr)
        go_ahead = scale != 0
        for name, values in new.items():
            target.write(name, rows, torch.where(go_ahead, values, old[name]))


@parallel
def _update(
    rule: int,
    weights: np.ndarray,
    squares: np.ndarray,
    means: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    hyper: np.ndarray,
) -> None:
    """Update each row and its state in one visit, while the rows that come next are fetched from memory."""
    width = weights.shape[1]
    count = len(rows)
    for position in prange(count):
        scale, decay = splat(hyper[_SCALE]), splat(hyper[_WEIGHT_DECAY])
        lr, eps = splat(hyper[_LR]), splat(hyper[_EPS])
        row = rows[position]
        row_ahead = rows[min(int(np.intp(position)) + LOOKAHEAD, count - 1)]
        source, target = np.intp(position) * width, row * width
        prefetch(squares, row_ahead * squares.shape[1])
        prefetch(means, row_ahead * width)
        prefetch(weights, row_ahead * width)
        if rule == _ROWWISE_ADAGRAD:  # SGD at a rate that follows the row's mean square
            summed = splat(0)
            for column in range(0, width, LANES):
                left = width - column
                gradient = load(gradients, source + column, left) * scale + load(weights, target + column, left) * decay
                summed = summed + gradient * gradient
            squares[row, 0] += total(summed) / np.float32(width)
            lr = splat(hyper[_LR] / (np.sqrt(squares[row, 0]) + hyper[_EPS]))
        for column in range(0, width, LANES):
            at = target + column
            left = width - column
            weight = load(weights, at, left)
            direction = gradient = load(gradients, source + column, left) * scale + weight * decay
            if rule in (_ADAGRAD, _ADAM):
                square = load(squares, at, left)
                if rule == _ADAM:
                    mean = load(means, at, left)
                    direction = mean + (gradient - mean) * splat(hyper[_MEAN_RATE])
                    store(means, at, left, direction)
                    square = square + (gradient * gradient - square) * splat(hyper[_SQUARES_RATE])
                else:
                    square = square + gradient * gradient
                store(squares, at, left, square)
                direction = direction / (sqrt(square) + eps)
            store(weights, at, left, weight - lr * direction)
