"""The dense parameters as one flat array, so that one exchange and one update serve them all."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import nn

from rayrec.embeddings.config import OptimizerConfig
from rayrec.embeddings.optimizers import RowOptimizer
from rayrec.embeddings.store import WEIGHTS, Store

_ROW_WIDTH = 256


class DenseParameters:
    def __init__(self, model: nn.Module, config: OptimizerConfig, device: torch.device, num_extras: int) -> None:
        """Moves the model's parameters into the flat array. `num_extras` numbers travel with the gradients."""
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._starts = [0, *accumulate(value.numel() for value in self.parameters.values())]
        self._optimizer = RowOptimizer(config, lazy=False)
        num_rows = -(-self._starts[-1] // _ROW_WIDTH)
        self._store = Store(num_rows, {WEIGHTS: _ROW_WIDTH} | self._optimizer.state_widths(_ROW_WIDTH), device)
        self._rows = torch.arange(num_rows, device=device)
        for name, view in self._views(self._store.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)
        self.message = torch.zeros(num_rows * _ROW_WIDTH + num_extras, device=device)
        self._gradients, self.extras = self.message[:-num_extras].view(-1, _ROW_WIDTH), self.message[-num_extras:]
        self._gradient_views = list(self._views(self._gradients).values())

    def set_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        torch._foreach_copy_(self._gradient_views, list(gradients))

    def update(self, scale: torch.Tensor, rate: float, step: int) -> None:
        self._optimizer.update(self._store, self._rows, self._gradients, scale, rate, step)

    def state(self) -> dict[str, torch.Tensor]:
        """Views of the optimizer's state, named as in `top.layers.0.weight/squares`."""
        return {
            f"{name}/{kind}": view
            for kind, array in self._store.arrays.items()
            if kind != WEIGHTS
            for name, view in self._views(array).items()
        }

    def load_state(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, view in self.state().items():
            view.copy_(state[name])

    def _views(self, array: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: array.view(-1)[start : start + value.numel()].view(value.shape)
            for (name, value), start in zip(self.parameters.items(), self._starts, strict=False)
        }
