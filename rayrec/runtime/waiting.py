"""Measuring how long a worker has been waiting for its peers or its GPU, which is how a hang is noticed.

No timeout of a collective could do this. A rank may rightly wait for an hour while another saves, reads or validates.
It is a hang only if all ranks wait at once, and the driver's watchdog decides that from their heartbeats.

The measure is taken from outside, by looking at the threads' stacks. It costs the step nothing, and it also sees a
hang in NCCL, whose calls return at once and leave the thread to block wherever it next needs a result.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType

import torch

import rayrec.distributed
import rayrec.storage

_COLLECTIVE_FOLDERS = tuple(
    os.path.dirname(package.__file__ or "") for package in (torch.distributed, rayrec.distributed)
)
# A thread gets a closer look only after it has been seen at one instruction for so long. That look keeps the frame's
# tensors alive for a moment, and its question to CUDA would spoil the capture of a graph.
_SUSPECT_SECONDS = 30.0


class WaitMeter:
    """Tells, when asked every few seconds from another thread, for how long the thread that trains has waited."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._thread: int | None = None
        self._device = torch.device("cpu")
        self._instruction: tuple[CodeType, int] | None = None
        self._call: FrameType | None = None
        self._since = clock()

    def watch_this_thread(self, device: torch.device) -> None:
        """Name the calling thread as the one that trains, on `device`."""
        self._device = device
        self._thread = threading.get_ident()

    def seconds(self) -> float:
        """For how long the thread has stood in one call while a collective or the GPU's work was unfinished."""
        frames = sys._current_frames()
        # In a local variable, this call's own frame would form a cycle that keeps all the others alive.
        frames.pop(threading.get_ident())
        frame = frames.get(self._thread or 0)
        instruction = (frame.f_code, frame.f_lasti) if frame else None
        if instruction is None or instruction != self._instruction:
            self._instruction = instruction
            return self._start_again()
        seconds = self._clock() - self._since
        if seconds < _SUSPECT_SECONDS:
            return 0
        self._call = self._call or frame
        if frame is not self._call or not self._depends_on_others(list(frames.values())):
            return self._start_again()
        return seconds

    def _start_again(self) -> float:
        self._call = None
        self._since = self._clock()
        return 0

    def _depends_on_others(self, frames: list[FrameType]) -> bool:
        """Whether the process, whose threads stand at `frames`, can go on only once a peer or its GPU does."""
        if self._gpu_is_busy():
            return True
        in_collective = any(frame.f_code.co_filename.startswith(_COLLECTIVE_FOLDERS) for frame in frames)
        # The peers may be waiting for a transfer of this process, which has timeouts of its own.
        return in_collective and not any(_uses_storage(frame) for frame in frames)

    def _gpu_is_busy(self) -> bool:
        if self._device.type != "cuda":
            return False
        try:
            return not torch.cuda.default_stream(self._device).query()
        except RuntimeError:  # it has failed, and will never finish
            return True


def _uses_storage(innermost: FrameType) -> bool:
    return any(frame.f_code.co_filename == rayrec.storage.__file__ for frame, _ in traceback.walk_stack(innermost))
