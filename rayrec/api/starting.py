"""Getting a run or a sweep under way sooner, by doing its slow first steps side by side."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayrec.config.schema import Config


@contextmanager
def imported(local: bool, address: str | None) -> Iterator[None]:
    """Import what training needs. For a private cluster, another process meanwhile does the same for the workers."""
    with ExitStack() as stack:
        with _without_collecting():
            if not local:
                from rayrec.cluster.private_cluster import getting_ready

                # Where workers start slowly, Ray Train is better imported later, while the readers start.
                if stack.enter_context(getting_ready(address)):
                    import_module("rayrec.cluster.torch_trainer")
            import_module("rayrec.training.launch")
            from rayrec.kernels.numba_compat import load_registries

            load_registries()
        yield


def compiling_ahead(config: Config, local: bool) -> AbstractContextManager[None]:
    """A block in which another process compiles the step's kernels, if they are missing and Ray has yet to start."""
    if local:
        return nullcontext()
    from rayrec.cluster.rehearsal import rehearsing

    return rehearsing(config)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, whose searches through the objects of new modules take a third of their import."""
    if not gc.isenabled() or gc.get_freeze_count():  # the caller's program manages the collector itself
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # which, with the next call, counts the new objects as old without searching them
        gc.unfreeze()
        gc.enable()
