"""Running a dense model in bf16 or fp16 while its scores keep the resolution of fp32.

A bf16 number has eight significant bits, so logits in it take a few thousand values in all, and rankings are full of
ties. Session and text models give vectors, whose products with the items are taken outside the model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from rayrec.config.schema import TrainConfig
from rayrec.ops.matmul import Linear
from rayrec.tasks.base import Task


class ModelCalls(NamedTuple):
    """The `forward` and `autocast` of a Network."""

    forward: Callable[..., Any]
    autocast: Callable[[], AbstractContextManager]


def in_precision(
    model: nn.Module, forward: Callable[..., Any], config: TrainConfig, task: Task, device: torch.device
) -> ModelCalls:
    """Wrap a model's `forward` to follow `train.precision` and `train.output_precision`.

    The model's output layers may be changed in place to stay in fp32.
    """
    half = _half_type(config.precision, device)
    if half is None:
        return ModelCalls(forward, nullcontext)
    full_output = config.output_precision == "fp32"
    if full_output and task.num_outputs:
        _keep_output_layers_in_fp32(model, task.num_outputs)
    # A user's model may end in any operation, such as a product of two towers, so none of it is safe to round.
    is_plug_in = type(task.model) not in task.model_types.values()
    autocast = partial(torch.autocast, device.type, half)
    return ModelCalls(_InHalf(forward, autocast, only_to_train=full_output and is_plug_in), autocast)


def _half_type(precision: str, device: torch.device) -> torch.dtype | None:
    """The 16-bit type to compute in, or None for fp32."""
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
    """Exempt the output layers from autocast. They are narrow, so this costs little.

    An output layer has a unit for each label, or one for each of two classes.
    """
    for layer in model.modules():
        if type(layer) in (nn.Linear, Linear) and len(layer.get_parameter("weight")) <= max(2, num_outputs):
            layer.__class__ = _Fp32Linear  # in place, so that the weights keep their names
