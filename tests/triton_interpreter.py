"""Running the Triton kernels without a GPU, in Triton's interpreter.

Triton may be installed as usual, or in the folder that TRITON_DIR names. There only these tests find it, whereas torch
imports an installed Triton in every process that loads its compiler.
"""

import importlib.util
import os
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from rayrec.ops import triton_launch

HAS_GPU = torch.cuda.is_available()
SEARCH_PATH = [os.environ["TRITON_DIR"]] if "TRITON_DIR" in os.environ else []


def require_triton():
    """Skip the test if there is no Triton. A TRITON_DIR without one is an error, so CI cannot skip by accident."""
    if not SEARCH_PATH and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")


def _host_memory(value):
    """A plain tensor over the memory of a tensor of the simulated GPU."""
    if not isinstance(value, torch.Tensor):
        return value
    assert value.is_cuda, "a kernel was given a tensor of the host"
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage(), value.storage_offset(), value.shape)


@contextmanager
def interpreted(on_launch=lambda kernel: None):
    """Run every Triton launch on tensors of the simulated GPU in the interpreter, and tell `on_launch` its name."""
    require_triton()
    if HAS_GPU:
        pytest.skip("one process cannot both interpret and compile, and here the kernels run on the GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(sys, "path", sys.path + SEARCH_PATH)
        from rayrec.ops import triton_kernels

        def launch(kernel, num_programs, num_warps, arguments):
            on_launch(kernel)
            with _disable_current_modes(), np.errstate(all="ignore"):
                arguments = {name: _host_memory(value) for name, value in arguments.items()}
                getattr(triton_kernels, kernel)[(num_programs,)](**arguments)

        patch.setattr(triton_launch, "launch", launch)
        yield
