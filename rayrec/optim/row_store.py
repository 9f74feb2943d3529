"""Rows of weights with their optimizer state, in device memory, host memory or a mapped file."""

import math
import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from rayrec.errors import UserError

# The names of a store's arrays. Checkpoints hold them, so they cannot change.
WEIGHTS = "weights"
MEAN = "mean"  # the running mean of the gradient, or the momentum buffer
SQUARES = "squares"  # the running mean or the sum of the squared gradient


class StoreTooLarge(UserError):
    """The arrays of a RowStore do not fit in the memory or on the disk that was chosen for them."""


class RowStore:
    """Named float32 arrays [rows, width] with the same number of rows: the weights, and an optimizer's state."""

    def __init__(
        self, num_rows: int, widths: Mapping[str, int], device: torch.device, folder: Path | None = None
    ) -> None:
        """`widths` names the arrays: WEIGHTS and the optimizer's. All start at zero. With `folder` they are files."""
        self.device = device
        self._folder = folder
        self.arrays = {name: self._zeros(num_rows, width) for name, width in widths.items()}

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def weights(self) -> torch.Tensor:
        return self.arrays[WEIGHTS]

    def reserve(self, num_rows: int) -> None:
        """Grow to at least `num_rows` rows. The size at least doubles, and `arrays` then holds new tensors."""
        if num_rows > len(self):
            self.grow(max(num_rows, 2 * len(self)))

    def grow(self, num_rows: int) -> None:
        """Grow to exactly `num_rows` rows. `arrays` then holds new tensors."""
        for name, old in self.arrays.items():
            self.arrays[name] = self._zeros(num_rows, old.shape[1])
            self.arrays[name][: len(old)] = old

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A copy on the host of some rows of one array."""
        if self.device.type == "cpu" and len(rows):
            # Huge pages fill several times as fast as torch's own memory, and a checkpoint's stall is this copy.
            width = self.arrays[name].shape[1]
            copy = torch.frombuffer(_map_memory(4 * len(rows) * width), dtype=torch.float32).view(len(rows), width)
            return torch.index_select(self.arrays[name], 0, torch.from_numpy(rows), out=copy).numpy()
        return self.arrays[name].index_select(0, self.to_device(torch.from_numpy(rows))).cpu().numpy()

    def write(self, name: str, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrite distinct rows of one array. `rows` and `values` may be on any device."""
        self.arrays[name].index_copy_(0, self.to_device(rows), self.to_device(values))

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` on the store's device. The host does not wait for a copy to a GPU."""
        if tensor.is_cpu and self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _zeros(self, *shape: int) -> torch.Tensor:
        nbytes = 4 * math.prod(shape)
        try:
            if self.device.type != "cpu" or not nbytes:
                return torch.zeros(shape, device=self.device)
            memory = _map_file(self._folder, nbytes) if self._folder else _map_memory(nbytes)
        except (OSError, OverflowError, torch.OutOfMemoryError):
            raise StoreTooLarge(
                f"No room for {nbytes / 2**30:,.1f} GiB of table rows in {self._folder or f'{self.device} memory'}. "
                "Use fewer rows, more workers, or embeddings.placement=host or disk (see embeddings.disk_dir)."
            ) from None
        return torch.frombuffer(memory, dtype=torch.float32).view(shape)


def _map_file(folder: Path, nbytes: int) -> mmap.mmap:
    """Zero pages that a temporary file in `folder` backs."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:  # nameless, so no crash leaves it behind
        file.truncate(nbytes)
        if hasattr(os, "posix_fallocate"):  # a full disk should be an error now, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, nbytes)
        memory = mmap.mmap(file.fileno(), nbytes)
    memory.madvise(mmap.MADV_RANDOM)
    return memory


def _map_memory(nbytes: int) -> mmap.mmap:
    """Zero pages that cost nothing until touched, aligned so that a row of 16 is one cache line."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
