"""A simulated CUDA device for a torch without CUDA.

Inside `with simulated.on():`, tensors can be put on "cuda". They hold real numbers in host memory, follow CUDA's
autocast, and refuse to be mixed with host tensors. The counters below record what a real device would have been asked
to do. Everything runs at once, so the simulation shows neither speed nor races between streams.

The process must call `shim.load()` before it imports torch. `processes.SimulatedRanks` provides such processes.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # it lists torch.cuda's functions when imported, and must not find the stand-ins
import torch.distributed as dist
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.gpu import shim

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")

launches = Counter()
"""Operations on the device, by name. Views and allocations are not among them."""
copies = Counter()
"""Copies between host and device that the host does not wait for, by the line of rayrec that made them."""
waits = Counter()
"""Operations that make the host wait for all the work queued on the device, by kind and line."""
event_waits = Counter()
"""Waits of the host for an event, by line. They cost nothing if the event was recorded long enough ago."""
collectives = Counter()
"""Collectives, by backend and name, as in "nccl all_reduce"."""

_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount}
_WAITING |= {aten.unique_consecutive, aten.unique_dim}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten._unsafe_view}
_COLLECTIVES = ("all_reduce", "all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")


def reset():
    """Set all counters to zero."""
    for counter in (launches, copies, waits, event_waits, collectives):
        counter.clear()


def _caller():
    """The innermost line of the rayrec package on the stack, as in "ops/attention.py:83"."""
    frame = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("rayrec."):
            return f"{module.removeprefix('rayrec.').replace('.', '/')}.py:{frame.f_lineno}"
        frame = frame.f_back
    return "outside rayrec"


# Tensors and their operations


class GpuTensor(torch.Tensor):
    """A tensor in host memory that says that it is on the GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        with no_dispatch():
            return torch.Tensor._make_subclass(cls, host, False, dispatch_device=True, device_for_backend_keys=CUDA)

    def __init__(self, host):
        pass

    def __repr__(self):
        return f"GpuTensor({on_host(self)})"

    def __deepcopy__(self, memo):
        return _restored(on_host(self).clone(), isinstance(self, torch.nn.Parameter), self.requires_grad)

    def __reduce_ex__(self, protocol):
        return _restored, (on_host(self), isinstance(self, torch.nn.Parameter), self.requires_grad)

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _restored(host, is_parameter, requires_grad):
    if not torch.cuda.is_available():
        raise RuntimeError("Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False.")
    return torch.nn.Parameter(GpuTensor(host), requires_grad) if is_parameter else GpuTensor(host)


def on_host(value):
    """A GPU tensor's memory as a host tensor, without counting a copy. Any device becomes the CPU."""
    if isinstance(value, GpuTensor):
        with no_dispatch():
            host = torch.empty(0, dtype=value.dtype)
            return host.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())
    return CPU if isinstance(value, torch.device) else value


class _Dispatcher(TorchDispatchMode):
    """Catches the operations that have no GPU tensor among their inputs, such as `torch.zeros(3, device="cuda")`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    """Check and count one operation, and compute it on the host."""
    if func is torch.ops.prim.device.default:
        return CUDA
    if kwargs.get("pin_memory"):
        return _pinned(_run(func, args, kwargs | {"pin_memory": False}))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    host_inputs = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
    has_gpu_input = len(host_inputs) < len(tensors)
    device = kwargs.get("device")
    gives_gpu_tensor = has_gpu_input if device is None else device.type == "cuda"
    if not has_gpu_input and not gives_gpu_tensor:
        return func(*args, **kwargs)

    operation = func.overloadpacket
    if operation in (aten._to_copy, aten.copy_) and (host_inputs or not gives_gpu_tensor):
        non_blocking = kwargs.get("non_blocking") or (operation is aten.copy_ and args[2:] == (True,))
        is_asynchronous = non_blocking and all(map(_is_pinned, host_inputs))
        (copies if is_asynchronous else waits)[f"copy {_caller()}"] += 1
    else:
        if has_gpu_input:
            _check_devices(func, args, host_inputs)
        if _makes_host_wait(func, args, kwargs):
            waits[f"{operation.__name__} {_caller()}"] += 1
        if not func.is_view and operation not in _FREE:
            launches[operation.__name__] += 1
    return _compute(func, args, kwargs, gives_gpu_tensor)


def _check_devices(func, args, host_inputs):
    """Refuse host tensors beside GPU tensors, as CUDA does. It lets indices and single numbers pass."""
    if func.overloadpacket in _INDEXING and isinstance(args[0], GpuTensor):
        host_inputs = [tensor for tensor in host_inputs if not any(tensor is index for index in args[1])]
    writes_to_host = func._schema.is_mutable and host_inputs and host_inputs[0] is args[0]
    if writes_to_host or any(tensor.ndim for tensor in host_inputs):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func} at {_caller()}")


def _makes_host_wait(func, args, kwargs):
    """Whether the host needs a value or a size from the device, or must first copy indices to it."""
    if func.overloadpacket in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or (index.ndim and not isinstance(index, GpuTensor)) for index in indices)
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return func.overloadpacket in _WAITING


def _compute(func, args, kwargs, gives_gpu_tensor):
    if func.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]:  # half_to_float, which only CUDA has
        args = args[0].float(), args[1], False
    originals = {}

    def unwrap(value):
        host = on_host(value)
        originals[id(host)] = value, host  # holding `host` keeps its id from being used again
        return host

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if func._schema.is_mutable and id(value) in originals:
            return originals[id(value)][0]
        return GpuTensor(value) if gives_gpu_tensor else value

    with torch._C._DisableAutocast():
        return tree_map(wrap, func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


# Pinned memory. A copy from other host memory counts as a wait, even if it is non_blocking.

_pinned_sizes = {}  # in bytes, by address


def _pinned(tensor):
    storage = tensor.untyped_storage()
    _pinned_sizes[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, _pinned_sizes.pop, storage.data_ptr(), None)
    return tensor


def _is_pinned(tensor):
    address = tensor.data_ptr()
    return not tensor.numel() or any(start <= address < start + size for start, size in _pinned_sizes.copy().items())


def _pin_memory(tensor):
    return tensor if _is_pinned(tensor) else _pinned(tensor.clone())


# Streams and events. Work is done as soon as it is queued, so these only count the host's waits.


def _nothing(*args, **kwargs):
    pass


def _synchronize(device=None):
    waits[f"synchronize {_caller()}"] += 1


class Event:
    """A stand-in for `torch.cuda.Event`."""

    __init__ = record = wait = _nothing

    def query(self):
        return True

    def synchronize(self):
        event_waits[_caller()] += 1


class Stream:
    """A stand-in for `torch.cuda.Stream`."""

    __init__ = __enter__ = __exit__ = wait_stream = wait_event = _nothing
    device = CUDA

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True

    def synchronize(self):
        _synchronize()


def _cuda_stand_ins():
    """What takes the place of the members of `torch.cuda`. The card is an H100."""
    stream = Stream()
    memory = 80 * 2**30
    card = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=memory, multi_processor_count=132)
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "mem_get_info": lambda device=None: (memory, memory),
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "manual_seed": torch.default_generator.manual_seed,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "stream": lambda chosen: stream,
        "synchronize": _synchronize,
        "_lazy_init": _nothing,
        "set_device": _nothing,
        "empty_cache": _nothing,
    }


# Collectives. gloo carries them all.


class _PendingCollective:
    """An asynchronous collective of GPU tensors. Until `wait`, its output holds NaN or -1, so an early read shows."""

    def __init__(self, collective, tensors, other_args, kwargs):
        self._output = tensors[0]
        self._buffers = [tensor.clone() for tensor in tensors]
        self._work = collective(*self._buffers, *other_args, **kwargs)
        self._output.fill_(torch.nan if self._output.is_floating_point() else -1)

    def wait(self, timeout=None):
        if self._work is not None:
            self._work.wait()
            self._output.copy_(self._buffers[0])
            self._work = None
        return True


def _counted_collective(name):
    collective = getattr(dist, name)

    def call(*args, **kwargs):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        (on_gpu, *mixed) = {isinstance(tensor, GpuTensor) for tensor in tensors}
        assert not mixed, f"{name} of host and GPU tensors at {_caller()}"
        assert all(tensor.is_contiguous() for tensor in tensors), f"{name} of a strided tensor at {_caller()}"
        collectives[f"{'nccl' if on_gpu else 'gloo'} {name}"] += 1
        if on_gpu and kwargs.get("async_op"):
            return _PendingCollective(collective, list(map(on_host, tensors)), args[len(tensors) :], kwargs)
        return collective(*map(on_host, args), **kwargs)

    return call


# Switching the device on


@contextmanager
def _in_this_thread():
    """The part of the simulation that torch keeps for each thread."""
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") is a copy that is seen
    try:
        with torch.autograd.set_multithreading_enabled(False), _Dispatcher():
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(False)


def _start_with_gpu(thread, start=threading.Thread.start):
    thread.run = _in_this_thread()(thread.run)
    start(thread)


@contextmanager
def on():
    """Give this thread, and those that it starts, a GPU for a block."""
    if not shim.is_loaded:
        raise RuntimeError("Call shim.load() before importing torch, or run this through SimulatedRanks.")
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **_cuda_stand_ins()))
        stack.enter_context(patch.multiple(torch.Tensor, pin_memory=_pin_memory, is_pinned=_is_pinned))
        stack.enter_context(patch.multiple(dist, **{name: _counted_collective(name) for name in _COLLECTIVES}))
        stack.enter_context(patch.object(threading.Thread, "start", _start_with_gpu))
        # Module.to would otherwise put the GPU tensor's data into the host parameter, which stays a plain tensor.
        stack.enter_context(patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True))
        stack.enter_context(_in_this_thread())
        yield
