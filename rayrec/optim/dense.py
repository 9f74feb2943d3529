"""The dense parameters as one flat array, so that one exchange and one update serve them all."""

from collections.abc import Sequence
from itertools import accumulate

import psutil
import torch
from torch import nn

from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.optim.row_store import WEIGHTS, NoRoom, RowStore

_ROW_WIDTH = 256
_GRADIENT_COPIES = 2  # as autograd returns it, and in the message
_STATES = {"momentum": ["mean"], "lamb": ["mean", "squares"]}  # of the optimizers that tables lack


class DenseParameters:
    def __init__(self, model: nn.Module, config: DenseOptimizerConfig, device: torch.device, num_extras: int) -> None:
        """Moves the model's parameters into the flat array. `num_extras` numbers travel with the gradients."""
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._starts = [0, *accumulate(value.numel() for value in self.parameters.values())]
        self._config = config
        self._fused = None if config.name in _STATES else RowOptimizer(config, lazy=False)
        widths = (
            self._fused.state_widths(_ROW_WIDTH) if self._fused else dict.fromkeys(_STATES[config.name], _ROW_WIDTH)
        )
        num_rows = -(-self._starts[-1] // _ROW_WIDTH)
        self._store = _allocate(num_rows, {WEIGHTS: _ROW_WIDTH} | widths, device)
        self._rows = torch.arange(num_rows, device=device)
        for name, view in self._views(self._store.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)
        self.message = torch.zeros(num_rows * _ROW_WIDTH + num_extras, device=device)
        self._gradients, self.extras = self.message[:-num_extras].view(-1, _ROW_WIDTH), self.message[-num_extras:]
        self._gradient_views = list(self._views(self._gradients).values())

    def set_gradients(self, gradients: Sequence[torch.Tensor], add: bool = False) -> None:
        (torch._foreach_add_ if add else torch._foreach_copy_)(self._gradient_views, list(gradients))

    def clip(self, norm: torch.Tensor, each: bool) -> None:
        if each:
            factors = (norm / torch.stack(torch._foreach_norm(self._gradient_views))).nan_to_num(1).clamp(max=1)
            torch._foreach_mul_(self._gradient_views, factors.unbind())
        else:
            self._gradients.mul_((norm / self._gradients.norm()).nan_to_num(1).clamp(max=1))

    def update(self, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """As RowOptimizer.update."""
        if self._fused:
            return self._fused.update(self._store, self._rows, self._gradients, scale, lr_scale, step)
        old, gradient, config = self._store.arrays, self._gradients * scale, self._config
        if config.name == "momentum":
            direction = gradient.add_(old[WEIGHTS], alpha=config.weight_decay).add_(old["mean"], alpha=config.betas[0])
            new = {"mean": direction}
        else:
            new = {"mean": old["mean"].lerp(gradient, 1 - config.betas[0])}
            new["squares"] = old["squares"].lerp(gradient.square(), 1 - config.betas[1])
            direction = self._lamb_direction(new["mean"], new["squares"], step)
        new[WEIGHTS] = old[WEIGHTS].sub(direction, alpha=config.lr * lr_scale)
        for name, values in new.items():
            torch.where(scale != 0, values, old[name], out=old[name])

    def _lamb_direction(self, mean: torch.Tensor, squares: torch.Tensor, step: int) -> torch.Tensor:
        """Adam's, with each tensor's made as long as its weights (You et al., 2020)."""
        first, second = (1 - beta ** (step + 1) for beta in self._config.betas)
        direction = mean / first / (squares / second).sqrt_().add_(self._config.eps)
        for own, weights in zip(
            self._views(direction).values(), self._views(self._store.weights).values(), strict=True
        ):
            own.add_(weights, alpha=self._config.weight_decay * (weights.ndim > 1))
            trust = weights.norm() / own.norm()
            own.mul_(torch.where(trust.isfinite() & (trust > 0), trust, 1))
        return direction

    def state(self) -> dict[str, torch.Tensor]:
        """Views of the optimizer's state, named as in `top.layers.0.weight/squares`."""
        return {
            f"{name}/{kind}": view
            for kind, array in self._store.arrays.items()
            if kind != WEIGHTS
            for name, view in self._views(array).items()
        }

    def _views(self, array: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: array.view(-1)[start : start + value.numel()].view(value.shape)
            for (name, value), start in zip(self.parameters.items(), self._starts, strict=False)
        }


def _allocate(num_rows: int, widths: dict[str, int], device: torch.device) -> RowStore:
    """Raises MemoryError if the weights cannot be trained here."""
    # Linux grants pages that it does not have, and kills the process without a word once the first step touches them.
    needed = 4 * num_rows * (sum(widths.values()) + _GRADIENT_COPIES * _ROW_WIDTH)
    too_large = MemoryError(f"Cannot allocate {needed} bytes")
    if device.type == "cpu" and needed > psutil.virtual_memory().total + psutil.swap_memory().total:
        raise too_large
    try:
        return RowStore(num_rows, widths, device)
    except NoRoom:  # whose advice is for tables
        raise too_large from None
