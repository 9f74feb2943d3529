"""The types of a pass over the data before training: its work, who runs that, and its result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

Work = partial[Iterator[Any]]
"""One task: a generator function with its arguments, which can be pickled and sent to another process."""
RunWork = Callable[[Sequence[Work]], Iterator[Any]]
"""A function that runs tasks, in this process or on Ray Data, and yields what they yield, in order."""

FittedState = dict[str, np.ndarray]
"""What a task learned from its data, such as a vocabulary. It is stored with the weights."""
Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Prepared:
    """The result of `TaskInputs.prepare`."""

    fitted_state: FittedState
    folders: list[str]
    """The roles whose rows were rewritten, each into the folder of its name. Those are read in place of the files."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Counts of good rows that will not be trained on, by reason, as in `too_long`. The run reports them."""


def as_record(record: BaseModel) -> np.ndarray:
    """A record as an array of a FittedState: the bytes of its JSON."""
    return np.frombuffer(record.model_dump_json().encode(), np.uint8)


def read_record(kind: type[Record], array: np.ndarray) -> Record:
    """The inverse of `as_record`."""
    return kind.model_validate_json(array.tobytes())


def run_here(work: Sequence[Work]) -> Iterator[Any]:
    """The RunWork that does each task in this process, one after another."""
    for task in work:
        yield from task()
