"""Whether torch can use a GPU in this process and, if it cannot, why not and what to do about it."""

import os
import warnings
from typing import NamedTuple

import torch

from rayrec.errors import UserError

_DRIVER_DEVICE = "/dev/nvidiactl"  # exists wherever NVIDIA's driver runs, in containers too


class CudaObstacle(NamedTuple):
    """What keeps torch from using a GPU."""

    advice: str  # whole sentences: the cause, and its remedy if there is one
    has_card: bool  # an NVIDIA GPU is there, so the user presumably expects it to be used


def cuda_obstacle() -> CudaObstacle | None:
    """What keeps torch from using a GPU in this process, or None if nothing does."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own words for what is explained here
        if torch.cuda.is_available():
            return _unsupported_card()
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        has_card = os.path.exists(_DRIVER_DEVICE) and not is_hidden
        if is_hidden:
            return CudaObstacle("CUDA_VISIBLE_DEVICES hides every GPU.", has_card)
        if torch.version.cuda is not None:
            return _failure_to_start(has_card)
    if has_card:
        return CudaObstacle(f"torch {torch.__version__} is built without CUDA. Install a CUDA build.", has_card)
    return CudaObstacle("There is no NVIDIA GPU, and rayrec uses no other kind.", has_card)


def require_cuda(who: str) -> None:
    """Refuse to go on if torch cannot use a GPU in this process. `who` begins the message."""
    if obstacle := cuda_obstacle():
        raise UserError(f"{who} cannot use CUDA. {obstacle.advice} To use the CPU, set cluster.device=cpu.")


def _failure_to_start(has_card: bool) -> CudaObstacle:
    """Why a CUDA build of torch finds no GPU. Only an attempt to start CUDA tells."""
    reason = "torch finds no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
    if "driver on your system is too old" in reason or "driver version is insufficient" in reason:
        return CudaObstacle(
            f"The NVIDIA driver is too old for CUDA {torch.version.cuda}, which torch {torch.__version__} is built "
            "for. Update the driver, or install a build of torch for the CUDA version that `nvidia-smi` shows.",
            has_card=True,
        )
    return CudaObstacle(f"CUDA does not start: {reason}.", has_card)


def _unsupported_card() -> CudaObstacle | None:
    """The obstacle of a GPU that is older than all which this torch has kernels for. It still counts as available."""
    if torch.version.cuda is None:
        return None
    built_for = [int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]  # as in sm_90a
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor >= min(built_for, default=0):
        return None
    return CudaObstacle(
        f"torch {torch.__version__} has no kernels for a GPU of compute capability {major}.{minor}. "
        "Install a build of torch for an older CUDA version.",
        has_card=True,
    )
