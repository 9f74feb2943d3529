"""Looking at the run folder once for all workers, who might each see it at another moment."""

from collections.abc import Callable
from typing import TypeVar, cast

from rayrec.embeddings.group import Group

T = TypeVar("T")


def on_first_rank(group: Group, function: Callable[[], T]) -> T:
    """Every rank calls this. Rank 0 alone runs `function`, and all get its result."""
    return cast(T, group.share(function() if group.rank == 0 else None)[0])
