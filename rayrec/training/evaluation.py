"""Metrics over every row of a source, whichever rank scored it."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import islice

import torch

from rayrec.data.batches import Batch
from rayrec.data.rejects import Rejects
from rayrec.data.rows import concat_rows
from rayrec.tasks.base import Curves, Metrics, Network, Task


@contextmanager
def scoring(network: Network) -> Iterator[None]:
    was_training = network.model.training
    network.model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.model.train(was_training)


def evaluate(
    task: Task, network: Network, batches: Generator[Batch, None, None], rejects: Rejects, limit: int | None = None
) -> tuple[Metrics, Curves]:
    """Over the first `limit` batches, or all. Every rank gets the result."""
    observed = []
    with scoring(network), closing(batches):
        for batch in islice(batches, limit):
            rejects.add(batch.bad_rows)
            observed.append(task.observe(network, batch.rows))
    found: tuple[Metrics, Curves] = {}, {}
    if from_all_ranks := network.group.collect(concat_rows(observed)):
        rows = concat_rows(from_all_ranks)
        found = task.metrics(rows), task.curves(rows)
    return network.group.share(found)[0]
