"""The dense parameters, which are all but the embedding tables, as one flat array."""

from collections.abc import Sequence

import psutil
import torch
from torch import nn

from rayrec.ops import torch_compat
from rayrec.optim.config import DenseOptimizerConfig
from rayrec.optim.dense_optimizers import dense_optimizer_type, split_flat
from rayrec.optim.row_store import WEIGHTS, RowStore, StoreTooLarge

_ROW_WIDTH = 256  # the flat arrays are padded to whole rows, so that a RowStore can hold them
_GRADIENT_COPIES = 2  # as autograd returns it, and in the message


class DenseParameters:
    """A model's trainable parameters, their gradients and their optimizer state, each as one flat array.

    So one all-reduce and one update serve all parameters. `message` is the tensor to all-reduce: the gradients, then
    `extras`, which are a few numbers that the caller wants summed over the ranks with them.
    """

    def __init__(self, model: nn.Module, config: DenseOptimizerConfig, device: torch.device, num_extras: int) -> None:
        """Move the model's parameters into the flat array, of which they become views."""
        self.parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        num_rows = -(-sum(value.numel() for value in self.parameters.values()) // _ROW_WIDTH)
        optimizer_type = dense_optimizer_type(config.name, device)
        self._store = _allocate(num_rows, [WEIGHTS, *optimizer_type.state_names], device)
        for name, view in self._views(self._store.weights).items():
            self.parameters[name].data = view.copy_(self.parameters[name].data)
        self._optimizer = optimizer_type(config, self._store, [value.shape for value in self.parameters.values()])

        size = num_rows * _ROW_WIDTH
        self.message = torch.zeros(size + num_extras, device=device)
        self.extras = self.message[size:]
        self._gradients = self.message[:size].view(num_rows, _ROW_WIDTH)
        self._gradient_views = list(self._views(self._gradients).values())

    def set_gradients(self, gradients: Sequence[torch.Tensor], add: bool = False) -> None:
        """Copy one gradient for each of `parameters` into `message`, or with `add`, add it to what is there."""
        if add:
            torch_compat.add_to_each(self._gradient_views, gradients)
        else:
            torch_compat.copy_each(self._gradient_views, gradients)

    def gradients(self) -> dict[str, torch.Tensor]:
        """Each parameter's part of `message`, by its name."""
        return self._views(self._gradients)

    def clip(self, norm: torch.Tensor, each: bool) -> None:
        """Shrink the whole gradient, or with `each` every parameter's, to a Euclidean norm of at most `norm`."""
        if each and self.parameters:
            norms = torch.stack(list(torch_compat.norm_of_each(self._gradient_views)))
            torch_compat.multiply_each(self._gradient_views, _clip_factor(norms, norm).unbind())
        else:
            self._gradients.mul_(_clip_factor(self._gradients.norm(), norm))

    def update(self, scale: torch.Tensor, lr_scale: float, step: int) -> None:
        """Apply the gradients times `scale`, at `lr_scale` times the configured rate. Steps count from 0.

        A scale of zero changes no weight and no state, even if the gradients are not finite. A GPU decides that by
        itself, so the host does not wait. The gradients in `message` may be overwritten, but `extras` are not.
        """
        self._optimizer.update(self._gradients, scale, lr_scale, step)

    def state(self) -> dict[str, torch.Tensor]:
        """Views of the optimizer's state, under the names that checkpoints store: `top.layers.0.weight/squares`."""
        return {
            f"{name}/{state_name}": view
            for state_name in self._optimizer.state_names
            for name, view in self._views(self._store.arrays[state_name]).items()
        }

    def _views(self, array: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each parameter's part of a flat array, by its name and in its shape."""
        views = split_flat(array, [value.shape for value in self.parameters.values()])
        return dict(zip(self.parameters, views, strict=True))


def _clip_factor(norm: torch.Tensor, max_norm: torch.Tensor) -> torch.Tensor:
    return (max_norm / norm).nan_to_num(1).clamp(max=1)


def _allocate(num_rows: int, names: Sequence[str], device: torch.device) -> RowStore:
    """Zeroed arrays for the weights and the optimizer's state. Raises MemoryError if they cannot be trained here."""
    needed = 4 * num_rows * _ROW_WIDTH * (len(names) + _GRADIENT_COPIES)
    too_large = MemoryError(f"Cannot allocate {needed} bytes")
    # Linux grants pages that it does not have, and kills the process without a word once the first step touches them.
    if device.type == "cpu" and needed > psutil.virtual_memory().total + psutil.swap_memory().total:
        raise too_large
    try:
        return RowStore(num_rows, dict.fromkeys(names, _ROW_WIDTH), device)
    except StoreTooLarge:  # whose advice is for tables
        raise too_large from None
