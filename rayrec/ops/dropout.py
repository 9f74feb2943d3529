"""Dropout's random factors. On a CPU, torch takes longer to draw them than a Transformer takes to use them."""

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import mix64, parallel
from rayrec.ops.backend import runs_fused


def dropout_factors(like: torch.Tensor, chance: float) -> torch.Tensor:
    """Each is zero or 1 / (1 - chance). They follow torch's seed."""
    with torch.autocast(like.device.type, enabled=False):
        if not runs_fused(like):
            return torch.empty_like(like).bernoulli_(1 - chance).div_(1 - chance)
    factors = like.new_empty(like.shape)
    seed = np.uint64(torch.randint(2**62, ()).item())
    _draw(factors.view(-1).numpy(), seed, np.uint64(chance * 2**64), np.float32(1 / (1 - chance)))
    return factors


def dropout(x: torch.Tensor, chance: float) -> torch.Tensor:
    return x * dropout_factors(x.detach().float(), chance) if chance else x


def add_dropped(x: torch.Tensor, change: torch.Tensor, chance: float) -> torch.Tensor:
    """x + dropout(change)"""
    return x.addcmul(change, dropout_factors(x, chance)) if chance else x + change


@parallel
def _draw(factors: np.ndarray, seed: np.uint64, bar: np.uint64, scale: np.float32) -> None:
    for at in prange(len(factors)):
        factors[at] = scale if mix64(seed + np.uint64(at)) >= bar else np.float32(0)
