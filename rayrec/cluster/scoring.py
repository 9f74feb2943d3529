"""Scoring and encoding on Ray Data."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from rayrec.cluster.connection import connected
from rayrec.cluster.pipeline import Readers, Work, fetch
from rayrec.cluster.visibility import check_visible
from rayrec.data.files import InputFile


def run_on_ray(
    address: str | None, work: Sequence[Work], files: Sequence[InputFile], block_bytes: int
) -> Iterator[Any]:
    with connected(address):
        check_visible(files)
        with closing(Readers.everywhere(block_bytes).run(work)) as references:
            yield from map(fetch, references)
