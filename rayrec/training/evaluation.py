"""Metrics over every row of a source, whichever rank scored it."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import NamedTuple

import torch

from rayrec.data.batches import Batch
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Rows, concat_rows
from rayrec.tasks.base import Curves, Metrics, Task
from rayrec.tasks.network import Network


class Evaluation(NamedTuple):
    """The metrics on some data, with the curves for the report."""

    metrics: Metrics
    curves: Curves


@contextmanager
def scoring(network: Network) -> Iterator[None]:
    """Switch dropout and gradients off for a block."""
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
    max_batches: int | None = None,
) -> Evaluation:
    """Score the first `max_batches` of each source, or all. It is a collective, and every rank gets the result.

    The metrics are over all sources together. A source that has a name also gets its own, as `NAME/METRIC`.
    """
    observed_by_source: dict[str, Rows] = {}
    for name, batches in sources.items():
        observed = []
        with scoring(network), closing(batches):
            for batch in islice(batches, max_batches):
                rejects.add(batch.bad_rows)
                observed.append(task.eval_step(network, batch.rows))
        if from_all_ranks := network.group.gather(concat_rows(observed)):  # only rank 0 receives them
            observed_by_source[name] = concat_rows(from_all_ranks)
    evaluation = _summarize(task, observed_by_source) if observed_by_source else Evaluation({}, {})
    return network.group.all_gather(evaluation)[0]


def _summarize(task: Task, observed_by_source: Mapping[str, Rows]) -> Evaluation:
    parts = list(observed_by_source.values())
    all_observed = concat_rows(parts) if len(parts) > 1 else parts[0]
    metrics = task.metrics(all_observed)
    for name, observed in observed_by_source.items():
        if name:
            metrics |= {f"{name}/{metric}": value for metric, value in task.metrics(observed).items()}
    return Evaluation(metrics, task.curves(all_observed))
