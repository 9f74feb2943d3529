"""A stand-in for CUDA graphs on the simulated GPU, which records operations and replays them on the same memory.

As with a real graph, a replay runs no Python of the model: it repeats each operation with the arguments of the capture,
and writes to the tensors of the capture. The capture leaves no result, and refuses what makes the host wait.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from rayrec.training import proof
from tests.gpu import simulated


def _gpu_tensors(value):
    return [simulated.on_host(leaf) for leaf in tree_leaves(value) if isinstance(leaf, simulated.GpuTensor)]


class Graph:
    """A stand-in for `torch.cuda.CUDAGraph`. A replay counts as one launch."""

    def __init__(self):
        self.operations = []

    def replay(self):
        simulated.launches["graph replay"] += 1
        with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for func, args, kwargs, outputs in self.operations:
                if func.overloadpacket in (torch.ops.aten._softmax, torch.ops.aten._log_softmax) and args[2]:
                    args = args[0].float(), args[1], False  # half_to_float, which only CUDA has
                results = [leaf for leaf in tree_leaves(func(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
                if not func._schema.is_mutable:
                    for output, result in zip(outputs, results, strict=True):
                        output.copy_(result)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph
        self.overwritten = []  # tensors with their earlier values

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        with _disable_current_modes():
            if func._schema.is_mutable:
                self.overwritten += [(tensor, tensor.clone()) for tensor in _gpu_tensors(args[0])]
        before = simulated.waits.total() + simulated.copies.total()
        result = func(*args, **kwargs)
        if simulated.waits.total() + simulated.copies.total() > before:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {func}")
        with _disable_current_modes():
            outputs = _gpu_tensors(result)
            is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
            if not is_view and (outputs or _gpu_tensors(args)):
                self.graph.operations.append((func, *tree_map(simulated.on_host, (args, kwargs)), outputs))
        return result


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    """A stand-in for `torch.cuda.graph`."""
    with _Recorder(graph) as recorder:
        yield
    with _disable_current_modes():
        for tensor, before in reversed(recorder.overwritten):
            tensor.copy_(before)
        for func, _, _, outputs in graph.operations:
            for output in outputs:
                if not func._schema.is_mutable and output.is_floating_point():
                    output.fill_(torch.nan)


@contextmanager
def on():
    """Let the simulated GPU take the fast path for a block: with graphs, and without Triton, which needs a real one."""
    with patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture), patch.object(proof, "has_triton", lambda: False):
        yield
