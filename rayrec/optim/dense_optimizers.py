"""The update rule of each `optimizer.name`, on the flat arrays of `DenseParameters`.

SGD, momentum, Adam and AdamW use the fused kernels of `torch.optim`, which can unscale the gradient and skip a step on
the device. They are called in their functional form, because constructing a `torch.optim.Optimizer` imports
`torch._dynamo`, which adds 0.7 s to the start of every worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from rayrec.ops.backend import Backend, backend_for
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import MEAN, SQUARES, WEIGHTS, RowStore


def split_flat(array: torch.Tensor, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    """Views of consecutive parts of `array`, one in each shape. The padding after the last is left out."""
    sizes = [shape.numel() for shape in shapes]
    parts = array.view(-1)[: sum(sizes)].split(sizes)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class DenseOptimizer(ABC):
    """An update rule for a store that holds WEIGHTS and one array of the same shape for each of `state_names`."""

    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: DenseOptimizerConfig, store: RowStore, shapes: Sequence[torch.Size]) -> None:
        """`shapes` are those of the parameters that lie end to end in each array."""
        self.config = config
        self.store = store
        self.shapes = shapes

    @abstractmethod
    def update(self, gradients: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Make one step, as `DenseParameters.update` describes."""


class SGD(DenseOptimizer):
    """`torch.optim.SGD` without momentum."""

    def update(self, gradients: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        momentum_buffer = self.store.arrays.get(MEAN)
        sgd(
            [self.store.weights],
            [gradients],
            [momentum_buffer],
            fused=True,
            grad_scale=scale.reciprocal(),
            found_inf=_skip_flag(scale),
            lr=self.config.lr * lr_scale,
            momentum=0 if momentum_buffer is None else self.config.betas[0],
            weight_decay=self.config.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


class Momentum(SGD):
    """`torch.optim.SGD` with a momentum of `betas[0]`."""

    state_names = (MEAN,)


class Adam(DenseOptimizer):
    """`torch.optim.Adam`, which adds the weight decay to the gradient."""

    state_names = (SQUARES, MEAN)
    decoupled_weight_decay: ClassVar[bool] = False

    def update(self, gradients: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        adam(
            [self.store.weights],
            [gradients],
            exp_avgs=[self.store.arrays[MEAN]],
            exp_avg_sqs=[self.store.arrays[SQUARES]],
            max_exp_avg_sqs=[],
            state_steps=[gradients.new_full((), step)],
            fused=True,
            grad_scale=scale.reciprocal(),
            found_inf=_skip_flag(scale),
            lr=self.config.lr * lr_scale,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            eps=self.config.eps,
            weight_decay=self.config.weight_decay,
            decoupled_weight_decay=self.decoupled_weight_decay,
            amsgrad=False,
            maximize=False,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`, which shrinks the weights apart from the gradient."""

    decoupled_weight_decay = True


class ByRows(DenseOptimizer):
    """The tables' optimizer of the same name, applied to every row."""

    def __init__(self, config: DenseOptimizerConfig, store: RowStore, shapes: Sequence[torch.Size]) -> None:
        super().__init__(config, store, shapes)
        self._row_optimizer = RowOptimizer(config, lazy=False)
        self._all_rows = torch.arange(len(store), device=store.device)

    def update(self, gradients: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        self._row_optimizer.update(self.store, self._all_rows, gradients, scale, lr_scale, step)


class AdagradByRows(ByRows):
    """Adagrad. Not every supported release of torch has a fused one for GPUs, and no other can skip a step there."""

    state_names = (SQUARES,)


class AdamByRows(ByRows):
    """Adam on a CPU."""

    state_names = (SQUARES, MEAN)


class Lamb(DenseOptimizer):
    """LAMB (You et al., 2020), which torch lacks: Adam, with each tensor's update made as long as its weights."""

    state_names = (MEAN, SQUARES)

    def update(self, gradients: torch.Tensor, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        old = self.store.arrays
        beta1, beta2 = self.config.betas
        gradients = gradients * scale
        mean = old[MEAN].lerp(gradients, 1 - beta1)
        squares = old[SQUARES].lerp(gradients.square(), 1 - beta2)
        root = (squares / (1 - beta2 ** (step + 1))).sqrt_().add_(self.config.eps)
        direction = mean / (1 - beta1 ** (step + 1)) / root
        self._decay_and_rescale(direction)
        weights = old[WEIGHTS].sub(direction, alpha=self.config.lr * lr_scale)
        for name, new in ((MEAN, mean), (SQUARES, squares), (WEIGHTS, weights)):
            torch.where(scale != 0, new, old[name], out=old[name])

    def _decay_and_rescale(self, direction: torch.Tensor) -> None:
        """Add the weight decay to each parameter's part of `direction`, and multiply it by its trust ratio."""
        parts = split_flat(direction, self.shapes)
        for part, weights in zip(parts, split_flat(self.store.weights, self.shapes), strict=True):
            if weights.ndim > 1:  # biases and norms do not decay
                part.add_(weights, alpha=self.config.weight_decay)
            trust_ratio = weights.norm() / part.norm()
            part.mul_(torch.where(trust_ratio.isfinite() & (trust_ratio > 0), trust_ratio, 1))


def _skip_flag(scale: torch.Tensor) -> torch.Tensor:
    """The `found_inf` argument of torch's fused optimizers, which skip the step if it is 1."""
    return (scale == 0).float()


_OPTIMIZERS: dict[str, type[DenseOptimizer]] = {
    "sgd": SGD,
    "momentum": Momentum,
    "adagrad": AdagradByRows,
    "adam": Adam,
    "adamw": AdamW,
    "lamb": Lamb,
}
# The Python around torch's kernels takes about 0.1 ms, which is 5% or more of a small model's step on a CPU. The
# tables need a kernel for these two rules anyway.
_QUICKER_ON_CPU: dict[str, type[DenseOptimizer]] = {"sgd": ByRows, "adam": AdamByRows}


def dense_optimizer_type(name: str, device: torch.device) -> type[DenseOptimizer]:
    """The class for `optimizer.name` on `device`. Its state has the same names on any device."""
    if name in _QUICKER_ON_CPU and backend_for(torch.empty(0, device=device)) is Backend.NUMBA:
        return _QUICKER_ON_CPU[name]
    return _OPTIMIZERS[name]
