"""Scoring and encoding on Ray Data."""

from collections.abc import Iterator, Sequence
from typing import Any

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.cluster.connection import connected
from rayrec.cluster.pipeline import ReaderPool
from rayrec.cluster.visibility import check_visible
from rayrec.data.preparation import Work
from rayrec.data.source import Source


def run_on_ray(address: str | None, work: Sequence[Work], source: Source, model: Snapshot | None) -> Iterator[Any]:
    """Run work over `source` on every CPU of a cluster, and yield its results in order.

    `model` is the one that the work loads, if any. Each task then reserves enough of a node to hold it.
    """
    with connected(address):
        check_visible([model.manifest_file(), *source.files] if model else source.files)
        readers = ReaderPool.everywhere(source.config.block_bytes, memory=model.weight_bytes() if model else 0)
        yield from readers.results(work)
