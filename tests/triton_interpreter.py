"""Running the Triton kernels without a GPU, in Triton's interpreter.

Beside a torch without CUDA, install Triton in a folder of its own and name that in TRITON_DIR. torch would import an
installed Triton in every process that loads its compiler, which is slow, and too early to choose the interpreter.
"""

import importlib.util
import os
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import rayrec.ops
from rayrec.ops import triton_launch
from tests.gpu import simulated

SEARCH_PATH = [os.environ["TRITON_DIR"]] if "TRITON_DIR" in os.environ else []
_interpreter_modules = {}  # kept out of sys.modules between uses, so that other tests do not depend on the order


def require_triton():
    """Skip the test if there is no Triton. A TRITON_DIR without one is an error, so CI cannot skip by accident."""
    if not SEARCH_PATH and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")


def require_interpreter():
    """Skip the test unless `interpreted` can work."""
    if not SEARCH_PATH:
        pytest.skip("needs Triton in the folder that TRITON_DIR names")


def _host_memory(value):
    """A plain tensor over the memory of a tensor of the simulated GPU."""
    if not isinstance(value, torch.Tensor):
        return value
    assert value.is_cuda, "a kernel was given a tensor of the host"
    return simulated.on_host(value)


@contextmanager
def _interpreter_imported():
    sys.modules.update(_interpreter_modules)
    try:
        yield
    finally:
        for name in list(sys.modules):
            if name.partition(".")[0] == "triton" or name == "rayrec.ops.triton_kernels":
                _interpreter_modules[name] = sys.modules.pop(name)
        vars(rayrec.ops).pop("triton_kernels", None)


@contextmanager
def interpreted(on_launch=lambda kernel: None):
    """Run every Triton launch on tensors of the simulated GPU in the interpreter, and count it as one launch."""
    with pytest.MonkeyPatch.context() as patch, _interpreter_imported():
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(sys, "path", sys.path + SEARCH_PATH)
        kernels = importlib.import_module("rayrec.ops.triton_kernels")

        def launch(kernel, num_programs, num_warps, arguments):
            on_launch(kernel)
            simulated.launches[f"triton {kernel}"] += 1
            with _disable_current_modes(), np.errstate(all="ignore"):
                arguments = {name: _host_memory(value) for name, value in arguments.items()}
                getattr(kernels, kernel)[(num_programs,)](**arguments)

        patch.setattr(triton_launch, "launch", launch)
        yield
