"""The process group: the collective operations between the workers of a run, each of which has a rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rayrec.distributed.device_copies import DeviceCopier
from rayrec.distributed.shared_memory import SharedMemory
from rayrec.errors import PeerLost
from rayrec.stopwatch import Stopwatch

T = TypeVar("T")
ALLOCATION_FAILURES = ("out of memory", "DefaultCPUAllocator", "std::bad_alloc", "_ALLOC_FAILED")
"""How torch and the libraries under it word a RuntimeError for lack of memory."""
# Errors of a collective that do not mean a lost peer. A retry would meet them again.
_LOCAL_FAULTS = (*ALLOCATION_FAILURES, "CUDA error", "invalid usage", "invalid argument")


class ProcessGroup:
    """One worker's handle on all workers: its `rank`, their number `size`, and collectives that all must call.

    The collectives use torch's default process group: gloo for host tensors and NCCL for a GPU's. If all workers are
    on `one_machine`, host tensors go through shared memory instead. In a group of one, each collective returns its
    input, so one code path serves any number of workers. A collective raises PeerLost if another worker has died.

    The group also carries the worker's `device` and its stopwatch, `watch`, in which collectives count as "exchange".
    """

    def __init__(
        self, rank: int = 0, size: int = 1, device: torch.device | str = "cpu", one_machine: bool = False
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = torch.device(device)
        self.watch = Stopwatch()
        self._copier = DeviceCopier(self.device)
        self.timeout: timedelta | None = None
        """How long a collective of `for_background` may wait for a peer. None leaves it to torch."""
        self._torch_group: dist.ProcessGroup | None = None  # None is torch's default group
        self._shared_memory = None
        if one_machine and size > 1:
            self._shared_memory = SharedMemory.connect(rank, size, self.all_gather)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle a group of one by making a new group, since a CUDA stream cannot be copied."""
        if self.size > 1:
            raise TypeError("A group of several workers cannot be copied or pickled.")
        return ProcessGroup, (self.rank, self.size, self.device)

    @cached_property
    def for_background(self) -> "ProcessGroup":
        """A second group of the same ranks, for the host tensors of a background thread. Its first use is a collective.

        Collectives are matched by their order, and two threads have none between them, so each needs its own group.
        """
        group = ProcessGroup(self.rank, self.size)
        if self.size > 1:
            with self._communicating():
                group._torch_group = dist.new_group(backend="gloo", timeout=self.timeout)
            if self._shared_memory:
                group._shared_memory = SharedMemory.connect(self.rank, self.size, self.all_gather)
        return group

    def to_device(self, array: np.ndarray | torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """`array` as a tensor on this worker's device, or on `device`. The host does not wait for a GPU."""
        return self._copier.to_device(array, device)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace `tensor` by its sum over the ranks."""
        if self.size > 1:
            with self._communicating():
                if self._shared_memory and tensor.is_cpu:
                    self._shared_memory.all_reduce(tensor.numpy())
                else:
                    dist.all_reduce(tensor, group=self._torch_group)
        return tensor

    @contextmanager
    def all_reducing(self, tensor: torch.Tensor) -> Iterator[None]:
        """`all_reduce` a GPU's tensor beside the work of a block, which must leave it alone. The host does not wait."""
        if self.size == 1:
            yield
            return
        with self._communicating():
            work = dist.all_reduce(tensor, group=self._torch_group, async_op=True)
        yield
        with self._communicating():
            work.wait()

    def all_to_all(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Send the next `sent[r]` rows to rank r, and return the `received[r]` rows from each."""
        if self.size == 1:
            return rows
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        with self._communicating():
            if self._shared_memory and rows.is_cpu:
                self._shared_memory.all_to_all(rows.numpy(), sent, result.numpy())
            else:
                dist.all_to_all_single(result, rows, list(received), list(sent), group=self._torch_group)
        return result

    def all_to_all_counts(self, sent: Sequence[int]) -> list[int]:
        """Tell rank r that it will get `sent[r]` rows, and return how many rows each rank will send here."""
        if self.size == 1:
            return list(sent)
        return self.all_to_all(torch.tensor(sent), [1] * self.size, [1] * self.size).tolist()

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, which may be any picklable object, on every rank. It is also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._communicating():
                dist.all_gather_object(values, value, group=self._torch_group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        values: list[Any] = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with self._communicating():
                dist.gather_object(value, values or None, group=self._torch_group)
        return values

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """Time a collective, and turn torch's error for a broken connection into PeerLost."""
        with self.watch.phase("exchange"):
            try:
                yield
            except RuntimeError as error:
                if any(words in str(error) for words in _LOCAL_FAULTS):
                    raise
                raise PeerLost(str(error)) from error
