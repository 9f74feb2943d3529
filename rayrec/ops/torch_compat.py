"""Every private name of torch that rayrec uses.

They are here for speed alone. Each group is tried once on a tiny input, before its first use. If this release of torch
lacks a name or gives another result, a warning says so and torch's public operations do the work.
tests/ops/test_torch_compat.py states what is expected of each name.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

import torch

Tensors = Sequence[torch.Tensor]


def onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, then: Literal["none", "relu"] = "none"
) -> torch.Tensor:
    """`x @ weight.T + bias` and an activation in one pass, without gradients. Needs `onednn_works()`."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "")


def onednn_weight_gradient(y_gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`y_gradient.T @ x`, which is the gradient of a linear layer's weight. Needs `onednn_works()`."""
    like_weight = x.new_empty((y_gradient.shape[1], x.shape[1]))
    return torch.ops.aten.mkldnn_linear_backward_weights(y_gradient.to_mkldnn(), x.to_mkldnn(), like_weight, False)[0]


@cache
def onednn_works() -> bool:
    """Whether the two oneDNN products above can be used."""

    def agrees() -> bool:
        x, weight, bias = _sample(2, 3), _sample(4, 3), _sample(4)
        y = (x @ weight.T + bias).relu()
        return onednn_linear(x, weight, bias, "relu").equal(y) and onednn_weight_gradient(y, x).equal(y.T @ x)

    return torch.backends.mkldnn.is_available() and _passes(agrees, "oneDNN products")


# The `_foreach_` operations handle a whole list of tensors in one call, and on a GPU in one kernel.


def copy_each(targets: Tensors, sources: Tensors) -> None:
    """Copy each source into its target."""
    if targets and foreach_works():
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def add_to_each(targets: Tensors, addends: Tensors) -> None:
    """Add each addend to its target, in place."""
    if targets and foreach_works():
        torch._foreach_add_(list(targets), list(addends))
    else:
        for target, addend in zip(targets, addends, strict=True):
            target.add_(addend)


def multiply_each(targets: Tensors, factors: Tensors) -> None:
    """Multiply each target by its factor, in place."""
    if targets and foreach_works():
        torch._foreach_mul_(list(targets), list(factors))
    else:
        for target, factor in zip(targets, factors, strict=True):
            target.mul_(factor)


def norm_of_each(tensors: Tensors) -> Tensors:
    """The Euclidean norm of each tensor."""
    if tensors and foreach_works():
        return torch._foreach_norm(list(tensors))
    return [tensor.norm() for tensor in tensors]


@cache
def foreach_works() -> bool:
    """Whether the four `_foreach_` operations above can be used."""

    def agrees() -> bool:
        source = _sample(4)
        target = torch.zeros_like(source)
        torch._foreach_copy_([target], [source])
        torch._foreach_add_([target], [source])
        torch._foreach_mul_([target], [source[0]])
        expected = 2 * source * source[0]
        return target.equal(expected) and torch._foreach_norm([target])[0].allclose(expected.norm())

    return _passes(agrees, "_foreach_ operations")


def _sample(*shape: int) -> torch.Tensor:
    """Small whole numbers of both signs, whose products are exact. No random numbers are drawn."""
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").view(shape) - 2


def _passes(check: Callable[[], bool], what: str) -> bool:
    """Run a check, and warn if it fails."""
    try:
        with torch.autocast("cpu", enabled=False):
            if check():
                return True
        problem = "they give other results"
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        problem = str(error).partition("\n")[0]
    warnings.warn(
        f"rayrec cannot use the {what} of torch {torch.__version__} ({problem}), and takes a slower way.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False
