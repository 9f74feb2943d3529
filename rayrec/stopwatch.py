"""Measuring how a worker's time divides among the phases of training."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    """Wall-clock seconds by phase. Phases may nest, and time counts for the innermost one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        # Called whenever the phase changes. Set it to wait for a GPU, so that kernels count where they were launched.
        self.settle: Callable[[], None] = lambda: None
        self._phase = "other"
        self._ignoring_inner_phases = False
        self._since = perf_counter()

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """Count the time inside this block for `name`. With `whole`, that includes the phases nested in it."""
        if self._ignoring_inner_phases:
            yield
            return
        outer = self._phase
        self._switch_to(name)
        self._ignoring_inner_phases = whole
        try:
            yield
        finally:
            self._ignoring_inner_phases = False
            self._switch_to(outer)

    def reset(self) -> None:
        """Forget the time so far, and stay in the current phase."""
        self._switch_to(self._phase)
        self.seconds.clear()

    def _switch_to(self, name: str) -> None:
        self.settle()
        now = perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase = name
        self._since = now
