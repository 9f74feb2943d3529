"""Running a function so that all ranks get its result or its error, as when one of them lists or writes a folder."""

from collections.abc import Callable
from typing import TypeVar, cast

from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError, with_outage_named

T = TypeVar("T")


def on_every_rank(group: ProcessGroup, function: Callable[[], T]) -> list[T]:
    """Run `function` on all ranks, and return all results. If storage or a file fails one rank, all raise its error."""
    if group.size == 1:
        return [function()]
    result, failure = None, None
    try:
        result = function()
    except (UserError, OSError) as error:
        failure = with_outage_named(error)
    outcomes = group.all_gather((result, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [cast(T, result) for result, _ in outcomes]


def on_rank_zero(group: ProcessGroup, function: Callable[[], T]) -> T:
    """Like `on_every_rank`, but only rank 0 runs `function`. The others wait for its result or its error."""
    return cast(T, on_every_rank(group, function if group.rank == 0 else lambda: None)[0])
