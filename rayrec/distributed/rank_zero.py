"""Doing something on rank 0 for all ranks, such as listing a folder that each might see in another state."""

from collections.abc import Callable
from typing import TypeVar, cast

from rayrec.distributed.process_group import ProcessGroup

T = TypeVar("T")


def on_rank_zero(group: ProcessGroup, function: Callable[[], T]) -> T:
    """Run `function` on rank 0 alone, and return its result on every rank. All ranks must call this."""
    return cast(T, group.all_gather(function() if group.rank == 0 else None)[0])
