"""Freeing replaced models once their last request has ended, and not on that request's time."""

import gc
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from rayrec.kernels.allocator import return_freed_memory
from rayrec.serving.held_model import HeldModel
from rayrec.serving.service import Service

_LONGEST_REQUEST_SECONDS = 60


def freeze_garbage_collector() -> None:
    """Exempt all that exists now from collection. A pass over torch's objects alone would stop requests for 0.1 s."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@dataclass
class _Entry:
    service: weakref.ref[Service]
    models: Sequence[HeldModel]
    thaw_at: float | None
    """When to search the frozen objects too, should a service that is among them still be alive."""


class Retired:
    """The services that were replaced, oldest first, each with the models that no later one uses."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._is_first = True

    def add(self, service: Service, models: Sequence[HeldModel]) -> None:
        thaw_at = time.monotonic() + _LONGEST_REQUEST_SECONDS if self._is_first else None
        self._entries.append(_Entry(weakref.ref(service), models, thaw_at))
        self._is_first = False

    def free_unused(self) -> None:
        """Free the models of the services that no request refers to any more."""
        if not self._entries:
            return
        for entry in self._entries:
            if entry.service() and entry.thaw_at and time.monotonic() > entry.thaw_at:
                entry.thaw_at = None
                freeze_garbage_collector()
        if any(entry.service() for entry in self._entries):
            gc.collect()  # only a cycle may be left of it
        for entry in [entry for entry in self._entries if entry.service() is None]:
            self._entries.remove(entry)
            for model in entry.models:
                model.free()
            return_freed_memory()

    def release_copies(self) -> None:
        for entry in self._entries:
            for model in entry.models:
                model.release_copy()
