"""Dropout. On a CPU, torch takes longer to draw the mask than a Transformer takes to use it."""

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import mix64, parallel
from rayrec.ops.backend import Backend, backend_for


def dropout_factors(like: torch.Tensor, probability: float) -> torch.Tensor:
    """A scaled mask of the shape of `like`: zero with `probability`, else 1 / (1 - probability).

    It follows torch's seed.
    """
    with torch.autocast(like.device.type, enabled=False):
        backend = backend_for(like)
    if backend is Backend.NUMBA:
        factors = like.new_empty(like.shape)
        seed = np.uint64(torch.randint(2**62, ()).item())
        _draw(factors.view(-1).numpy(), seed, np.uint64(probability * 2**64), np.float32(1 / (1 - probability)))
        return factors
    return torch.empty_like(like).bernoulli_(1 - probability).div_(1 - probability)


def dropout(x: torch.Tensor, probability: float) -> torch.Tensor:
    """`x` with a share of its elements dropped. Outside training, pass a probability of zero."""
    if not probability:
        return x
    return x * dropout_factors(x.detach().float(), probability)


def add_dropped(x: torch.Tensor, change: torch.Tensor, probability: float) -> torch.Tensor:
    """The residual connection `x + dropout(change)`, in one pass."""
    if not probability:
        return x + change
    return x.addcmul(change, dropout_factors(x, probability))


@parallel
def _draw(factors: np.ndarray, seed: np.uint64, threshold: np.uint64, scale: np.float32) -> None:
    """Hash each position with the seed, so that the mask does not depend on the number of threads."""
    for at in prange(len(factors)):
        factors[at] = scale if mix64(seed + np.uint64(at)) >= threshold else np.float32(0)
