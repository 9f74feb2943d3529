"""Running a dense model in bf16 or fp16 while its scores keep the resolution of fp32.

A bf16 number has eight significant bits, so logits in it take a few thousand values in all, and rankings are full of
ties. Session and text models give vectors, whose products with the items are taken outside the model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.ops.matmul import Linear
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network


def apply_precision(network: Network, config: Config, task: Task) -> None:
    """Make `network.forward` and `network.autocast` follow `train.precision` and `train.output_precision`."""
    device = network.group.device
    half = _half_type(config.train.precision, device)
    if half is None:
        return
    full_output = config.train.output_precision == "fp32"
    if full_output and task.num_outputs:
        _keep_output_layers_in_fp32(network.model, task.num_outputs)
    # A user's model may end in any operation, such as a product of two towers, so none of it is safe to round.
    is_plug_in = type(config.model) not in task.model_types.values()
    network.autocast = partial(torch.autocast, device.type, half)
    network.forward = _InHalf(network.forward, network.autocast, only_to_train=full_output and is_plug_in)


def _half_type(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else None
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


@dataclass
class _InHalf:
    """A model's forward pass under autocast. Unlike a closure, it can be copied and pickled with its model."""

    forward: Callable[..., torch.Tensor]
    autocast: Callable[[], AbstractContextManager]
    only_to_train: bool

    def __call__(self, *inputs: Any) -> torch.Tensor:
        if self.only_to_train and not torch.is_grad_enabled():
            return self.forward(*inputs).float()
        with self.autocast():
            return self.forward(*inputs).float()


class _Fp32Linear(nn.Linear):
    """A layer that autocast leaves alone. Whatever is added to its result is promoted to fp32 too."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def _keep_output_layers_in_fp32(model: nn.Module, num_outputs: int) -> None:
    """An output layer has a unit for each label, or one for each of two classes. So narrow a layer costs little."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, Linear) and len(layer.get_parameter("weight")) <= max(2, num_outputs):
            layer.__class__ = _Fp32Linear  # in place, so that the weights keep their names
