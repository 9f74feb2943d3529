"""Looking at the run folder once for all workers, who might each see it at another moment."""

from collections.abc import Callable
from typing import TypeVar, cast

from rayrec.distributed.process_group import ProcessGroup

T = TypeVar("T")


def on_first_rank(group: ProcessGroup, function: Callable[[], T]) -> T:
    """Every rank calls this. Rank 0 alone runs `function`, and all get its result."""
    return cast(T, group.all_gather(function() if group.rank == 0 else None)[0])
