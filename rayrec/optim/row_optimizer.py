"""SGD, Adagrad, row-wise Adagrad and Adam on chosen rows of a Store, as one fused kernel or as torch operations.

They follow `torch.optim`: Adam is `SparseAdam` for tables and `Adam` for the dense part.
"""

import math

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import parallel
from rayrec.kernels.simd import LANES, load, prefetch, splat, sqrt, store, total
from rayrec.ops.backend import runs_fused
from rayrec.ops.gather_scatter import LOOKAHEAD
from rayrec.optim.config import OptimizerConfig
from rayrec.optim.row_store import WEIGHTS, RowStore

_SGD, _ADAGRAD, _ROWWISE_ADAGRAD, _ADAM = range(4)
_RULES = {"sgd": _SGD, "adagrad": _ADAGRAD, "rowwise_adagrad": _ROWWISE_ADAGRAD, "adam": _ADAM}


class RowOptimizer:
    def __init__(self, config: OptimizerConfig, lazy: bool) -> None:
        self.config, self.lazy, self._rule = config, lazy, _RULES[config.name]

    def state_widths(self, width: int) -> dict[str, int]:
        return {
            _SGD: {},
            _ADAGRAD: {"squares": width},
            _ROWWISE_ADAGRAD: {"squares": 1},
            _ADAM: {"squares": width, "mean": width},
        }[self._rule]

    def update(
        self,
        target: RowStore,
        rows: torch.Tensor,
        gradients: torch.Tensor,
        scale: torch.Tensor,
        lr_scale: float,
        step: int,
    ) -> None:
        """Apply `gradients * scale` to distinct `rows`, at `lr_scale` times the configured rate. Steps count from 0.

        A scale of zero changes nothing, even if the gradients are not finite. A GPU decides that by itself.
        """
        lr, eps, (beta1, beta2) = self.config.lr * lr_scale, self.config.eps, self.config.betas
        if self._rule == _ADAM:
            correction = math.sqrt(1 - beta2 ** (step + 1))
            lr, eps = lr * correction / (1 - beta1 ** (step + 1)), eps if self.lazy else eps * correction
        numbers = (lr, eps, self.config.weight_decay, 1 - beta1, 1 - beta2)
        if not runs_fused(target.weights):
            self._update_with_torch(target, rows, gradients, scale.to(target.device), *numbers)
        elif factor := scale.item():
            arrays = [target.arrays.get(name, target.weights).numpy() for name in (WEIGHTS, "squares", "mean")]
            _update(self._rule, *arrays, rows.numpy(), gradients.numpy(), np.array([factor, *numbers], np.float32))

    def _update_with_torch(
        self, target: RowStore, rows: torch.Tensor, gradients: torch.Tensor, scale: torch.Tensor, *numbers: float
    ) -> None:
        lr, eps, decay, mean_rate, square_rate = numbers
        old = {name: array.index_select(0, rows) for name, array in target.arrays.items()}
        new = {}
        direction = gradient = (gradients * scale).add_(old[WEIGHTS], alpha=decay)
        if self._rule == _ADAGRAD:
            new["squares"] = old["squares"].addcmul(gradient, gradient)
        elif self._rule == _ROWWISE_ADAGRAD:
            new["squares"] = old["squares"] + gradient.square().mean(1, keepdim=True)
        elif self._rule == _ADAM:
            new["squares"] = old["squares"].lerp(gradient.square(), square_rate)
            new["mean"] = direction = old["mean"].lerp(gradient, mean_rate)
        if new:
            direction = direction / new["squares"].sqrt().add_(eps)
        new[WEIGHTS] = old[WEIGHTS].sub(direction, alpha=lr)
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
    numbers: np.ndarray,
) -> None:
    width, count = weights.shape[1], len(rows)
    for position in prange(count):
        scale, lr, eps, decay = splat(numbers[0]), splat(numbers[1]), splat(numbers[2]), splat(numbers[3])
        row, ahead = rows[position], rows[min(int(np.intp(position)) + LOOKAHEAD, count - 1)]
        source, target = np.intp(position) * width, row * width
        prefetch(squares, ahead * squares.shape[1])
        prefetch(means, ahead * width)
        prefetch(weights, ahead * width)
        if rule == _ROWWISE_ADAGRAD:
            summed = splat(0)
            for column in range(0, width, LANES):
                left = width - column
                gradient = load(gradients, source + column, left) * scale + load(weights, target + column, left) * decay
                summed = summed + gradient * gradient
            squares[row, 0] += total(summed) / np.float32(width)
            lr = splat(numbers[1] / (np.sqrt(squares[row, 0]) + numbers[2]))
        for column in range(0, width, LANES):
            at, left = target + column, width - column
            weight = load(weights, at, left)
            direction = gradient = load(gradients, source + column, left) * scale + weight * decay
            if rule in (_ADAGRAD, _ADAM):
                square = load(squares, at, left)
                if rule == _ADAM:
                    mean = load(means, at, left)
                    direction = mean + (gradient - mean) * splat(numbers[4])
                    store(means, at, left, direction)
                    square = square + (gradient * gradient - square) * splat(numbers[5])
                else:
                    square = square + gradient * gradient
                store(squares, at, left, square)
                direction = direction / (sqrt(square) + eps)
            store(weights, at, left, weight - lr * direction)
