"""Metrics over every row of a source, whichever rank scored it."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice

import torch

from rayrec.data.batches import Batch
from rayrec.data.rejects import Rejects
from rayrec.data.rows import concat_rows
from rayrec.tasks.base import Curves, Metrics, Task
from rayrec.tasks.network import Network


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
    task: Task,
    network: Network,
    sources: Mapping[str, Generator[Batch, None, None]],
    rejects: Rejects,
    limit: int | None = None,
) -> tuple[Metrics, Curves]:
    """Over the first `limit` batches of each source, or all; and for each that has a name. Every rank gets it."""
    by_source = {}
    for name, batches in sources.items():
        observed = []
        with scoring(network), closing(batches):
            for batch in islice(batches, limit):
                rejects.add(batch.bad_rows)
                observed.append(task.eval_step(network, batch.rows))
        if from_all_ranks := network.group.gather(concat_rows(observed)):
            by_source[name] = concat_rows(from_all_ranks)
    found: tuple[Metrics, Curves] = {}, {}
    if by_source:
        rows = concat_rows(list(by_source.values())) if len(by_source) > 1 else by_source[name]
        found = task.metrics(rows), task.curves(rows)
        for name in filter(None, by_source):
            found[0].update({f"{name}/{metric}": value for metric, value in task.metrics(by_source[name]).items()})
    return network.group.all_gather(found)[0]
