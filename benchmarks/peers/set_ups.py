"""The ways in which a PyTorch model can be made quicker on a CPU. A peer is timed in the quickest of them."""

from typing import NamedTuple

import torch
from torch import nn

from rayrec.ops.matmul import Linear

CPU_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()
PRECISIONS = ("fp32", "bf16") if CPU_HAS_BF16 else ("fp32",)


class SetUp(NamedTuple):
    precision: str
    compiled: bool = False

    def __str__(self) -> str:
        return f"{self.precision}, torch.compile" if self.compiled else f"{self.precision}, oneDNN"

    def autocast(self, device_type: str = "cpu") -> torch.autocast:
        return torch.autocast(device_type, torch.bfloat16, enabled=self.precision == "bf16")


EAGER_SET_UPS = [SetUp(precision) for precision in PRECISIONS]
SET_UPS = [*EAGER_SET_UPS, SetUp(PRECISIONS[-1], compiled=True)]
"""Compiled fp32 is left out where there is bf16, since its products go to MKL, which is far slower."""


class _OneDnnLinear(Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 2:
            return super().forward(x)
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def use_onednn(model: nn.Module) -> None:
    """Send the fp32 products of a model's linear layers to oneDNN, as rayrec does. Those in bf16 go there anyway."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _OneDnnLinear
