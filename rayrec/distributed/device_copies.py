"""Copies from host memory to the device that a worker computes on."""

import numpy as np
import torch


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
