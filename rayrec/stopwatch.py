"""Where a worker's time goes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    """Seconds by phase. Phases may nest; time counts for the innermost alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.settle: Callable[[], None] = lambda: None  # set to wait for a GPU at each boundary
        self._phase, self._whole = "other", False
        self._since = perf_counter()

    @contextmanager
    def phase(self, name: str, whole: bool = False) -> Iterator[None]:
        """With `whole`, the phases inside this one count for it."""
        if self._whole:
            yield
            return
        outer, self._whole = self._switch(name), whole
        try:
            yield
        finally:
            self._whole = False
            self._switch(outer)

    def reset(self) -> None:
        self._switch(self._phase)
        self.seconds.clear()

    def _switch(self, name: str) -> str:
        self.settle()
        now = perf_counter()
        self.seconds[self._phase] += now - self._since
        outer, self._phase, self._since = self._phase, name, now
        return outer
