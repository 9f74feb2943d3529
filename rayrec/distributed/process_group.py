"""The workers of a run, as one of them sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rayrec.distributed.shared_memory import SharedMemory
from rayrec.errors import PeerLost
from rayrec.stopwatch import Stopwatch

T = TypeVar("T")
ALLOCATION_FAILURES = ("out of memory", "DefaultCPUAllocator", "std::bad_alloc", "_ALLOC_FAILED")
"""How torch and the libraries under it word a RuntimeError for lack of memory."""
# A retry would meet these again.
_OWN_FAULTS = (*ALLOCATION_FAILURES, "CUDA error", "invalid usage", "invalid argument")


class ProcessGroup:
    """Collectives over torch's default process group: gloo for host tensors, NCCL for a GPU's.

    On `one_machine`, host tensors go through shared memory.

    Alone, each of them returns its input, so one code path serves any number of workers.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, device: torch.device | str = "cpu", one_machine: bool = False
    ) -> None:
        self.rank, self.size, self.device = rank, size, torch.device(device)
        self.watch = Stopwatch()
        self._copy_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._nearby = SharedMemory.connect(rank, size, self.all_gather) if one_machine and size > 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets a CUDA stream of its own."""
        if self.size > 1:
            raise TypeError("A group of several workers cannot be copied or pickled.")
        return ProcessGroup, (self.rank, self.size, self.device)

    def to_device(self, array: np.ndarray | torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """On the device. To a GPU the copy goes from pinned memory, beside the kernels that are still running."""
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        device = device or self.device
        if self._copy_stream is None or not tensor.is_cpu or device.type == "cpu":
            return tensor.to(device)
        compute_stream = torch.cuda.current_stream(device)
        with torch.cuda.stream(self._copy_stream):
            tensor = tensor.pin_memory().to(device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        tensor.record_stream(compute_stream)
        return tensor

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace `tensor` by its sum over the ranks."""
        if self.size > 1:
            with self._talking():
                if self._nearby and tensor.is_cpu:
                    self._nearby.all_reduce(tensor.numpy())
                else:
                    dist.all_reduce(tensor)
        return tensor

    def all_to_all(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Send the next `sent[r]` rows to rank r, and return the `received[r]` rows from each."""
        if self.size == 1:
            return rows
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        with self._talking():
            if self._nearby and rows.is_cpu:
                self._nearby.all_to_all(rows.numpy(), sent, result.numpy())
            else:
                dist.all_to_all_single(result, rows, list(received), list(sent))
        return result

    def all_to_all_counts(self, sent: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(sent)
        return self.all_to_all(torch.tensor(sent), [1] * self.size, [1] * self.size).tolist()

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0; nothing on the others."""
        values: list[Any] = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with self._talking():
                dist.gather_object(value, values or None)
        return values

    @contextmanager
    def _talking(self) -> Iterator[None]:
        with self.watch.phase("exchange"):
            try:
                yield
            except RuntimeError as error:
                if any(words in str(error) for words in _OWN_FAULTS):
                    raise
                raise PeerLost(str(error)) from error
