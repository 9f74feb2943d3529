"""The choice of where work over files runs: in this process, or on Ray."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayrec.checkpoints.snapshot import Snapshot
    from rayrec.data.preparation import Work
    from rayrec.data.source import Source
    from rayrec.inference.runner import Runner

LARGE_INPUT_BYTES = 4 * 2**30  # from here on, starting Ray costs little beside the work


def runner(local: bool, address: str | None, model: Snapshot | None = None, device: str = "cpu") -> Runner:
    """A function that runs scoring work: on Ray if a cluster is named or the input is large, and else here."""

    def run(work: Sequence[Work], source: Source) -> Iterator[Any]:
        large = source.nbytes > LARGE_INPUT_BYTES and len(work) > 1
        if local or not (address or os.environ.get("RAY_ADDRESS") or large):
            return _run_here_with_progress(work)
        from rayrec.cluster.scoring import run_on_ray

        return run_on_ray(address, work, source, model, device)

    return run


def _run_here_with_progress(work: Sequence[Work]) -> Iterator[Any]:
    from rayrec.training import status

    for number, task in enumerate(work, 1):
        yield from task()
        status.show_fraction(number / len(work))
