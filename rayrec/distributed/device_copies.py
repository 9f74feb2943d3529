"""Copies between host memory and the device that a worker computes on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

HostArray = np.ndarray | torch.Tensor
ToDevice = Callable[[HostArray], torch.Tensor]
_ALIGNMENT = 256  # bytes, as for a tensor of its own: compiled kernels count on aligned inputs


class DeviceCopier:
    """Copies arrays to a device. A copy to a GPU runs beside the queued kernels, and the host does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_device(self, array: np.ndarray | torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """`array` as a tensor on `device`, by default the copier's. If it is already there, it shares its memory."""
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        device = device or self.device
        if self._stream is None or not tensor.is_cpu or device.type == "cpu":
            return tensor.to(device)
        compute_stream = torch.cuda.current_stream(device)
        with torch.cuda.stream(self._stream):
            tensor = tensor.pin_memory().to(device, non_blocking=True)
        compute_stream.wait_stream(self._stream)
        tensor.record_stream(compute_stream)  # or the allocator could reuse the memory while kernels still read it
        return tensor


def start_copy_to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start copying a tensor from the device. Returns a function that waits for the copy, but for no later work."""
    if tensor.is_cpu:
        return lambda: tensor
    on_host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> torch.Tensor:
        copied.synchronize()
        return on_host

    return wait


class _Slot(NamedTuple):
    """Where one array lies among packed bytes."""

    first_byte: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


class PackedArrays:
    """Host arrays laid end to end in pinned memory, so that one copy takes them all to a GPU.

    The memory comes from torch's cache of pinned blocks, which hands a block out again once its copy has finished.
    Any thread may pack, as that starts no work on the device.
    """

    def __init__(self, arrays: Sequence[HostArray]) -> None:
        self._arrays = {id(array): array for array in arrays}  # holding them keeps their ids from being used again
        tensors = {key: torch.as_tensor(array).contiguous() for key, array in self._arrays.items()}
        self._slots: dict[int, _Slot] = {}
        size = 0
        for key, tensor in tensors.items():
            self._slots[key] = _Slot(size, tensor.dtype, tensor.shape, tensor.stride())
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        view = _viewer(self._bytes)
        self._on_host = {key: view(self._slots[key]).copy_(tensor) for key, tensor in tensors.items()}

    def refresh(self, array: np.ndarray) -> None:
        """Take in the changes to an array since it was packed, if it was. This must come before `send`."""
        if id(array) in self._on_host:
            self._on_host[id(array)].numpy()[...] = array

    def send(self, to_device: ToDevice) -> ToDevice:
        """Start the copy. Returns a `to_device` that needs no further copy for the packed arrays."""
        view = _viewer(to_device(self._bytes))

        def find_or_copy(array: HostArray) -> torch.Tensor:
            return view(self._slots[id(array)]) if id(array) in self._slots else to_device(array)

        return find_or_copy


def _viewer(packed: torch.Tensor) -> Callable[[_Slot], torch.Tensor]:
    """A function that gives an array of the `packed` bytes. It takes one torch call, as a step waits for each."""
    as_type: dict[torch.dtype, torch.Tensor] = {}

    def view(slot: _Slot) -> torch.Tensor:
        if slot.dtype not in as_type:
            as_type[slot.dtype] = packed.view(slot.dtype)
        return as_type[slot.dtype].as_strided(slot.shape, slot.strides, slot.first_byte // slot.dtype.itemsize)

    return view
