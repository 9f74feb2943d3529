"""Copies between host memory and the device that a worker computes on."""

from collections.abc import Callable, Sequence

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


class PackedArrays:
    """Host arrays laid end to end in pinned memory, so that one copy takes them all to a GPU.

    The memory comes from torch's cache of pinned blocks, which hands a block out again once its copy has finished.
    Any thread may pack, as that starts no work on the device.
    """

    def __init__(self, arrays: Sequence[HostArray]) -> None:
        self._arrays = {id(array): array for array in arrays}  # holding them keeps their ids from being used again
        tensors = {key: torch.as_tensor(array) for key, array in self._arrays.items()}
        self._layout: dict[int, tuple[slice, torch.dtype, torch.Size]] = {}
        size = 0
        for key, tensor in tensors.items():
            self._layout[key] = slice(size, size + tensor.nbytes), tensor.dtype, tensor.shape
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        for key, tensor in tensors.items():
            self._view(self._bytes, key).copy_(tensor)

    def refresh(self, array: HostArray) -> None:
        """Take in the changes to an array since it was packed, if it was. This must come before `send`."""
        if id(array) in self._layout:
            self._view(self._bytes, id(array)).copy_(torch.as_tensor(array))

    def send(self, to_device: ToDevice) -> ToDevice:
        """Start the copy. Returns a `to_device` that needs no further copy for the packed arrays."""
        on_device = to_device(self._bytes)

        def find_or_copy(array: HostArray) -> torch.Tensor:
            return self._view(on_device, id(array)) if id(array) in self._layout else to_device(array)

        return find_or_copy

    def _view(self, memory: torch.Tensor, key: int) -> torch.Tensor:
        place, dtype, shape = self._layout[key]
        return memory[place].view(dtype).view(shape)
