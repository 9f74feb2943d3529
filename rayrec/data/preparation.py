"""What tasks share that must pass over their data before training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

Work = partial[Iterator[Any]]
RunWork = Callable[[Sequence[Work]], Iterator[Any]]
"""Does the work, in this process or on Ray Data, and yields what it yields, in order."""

FittedState = dict[str, np.ndarray]
"""What a task learned from its data, such as a vocabulary. It is stored with the weights."""


@dataclass(frozen=True)
class Prepared:
    fitted_state: FittedState
    folders: list[str]
    """The sources (`train`, `valid`, `test`) that are to be read from the folder of that name, not as given."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Counts of good rows that will not be trained on, by reason, as in `too_long`. The run reports them."""


def run_here(work: Sequence[Work]) -> Iterator[Any]:
    for task in work:
        yield from task()
