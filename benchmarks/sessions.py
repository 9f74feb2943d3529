"""SR-GNN's step at the paper's settings against RecBole's, and the whole `diginetica-fast` command against its epoch.

RAYREC_DIGINETICA names the training sessions, one a line, and RAYREC_DIGINETICA_TEST those to score.
The project ships no data.
"""

import os
import sys
from collections.abc import Callable
from itertools import count, islice

import torch

from benchmarks.common import medians, report, run_command, scratch_folder, seconds, train
from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.storage import Location
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams

BATCH, STEPS = 100, 50


def floor(num_items: int) -> Callable[[], float]:
    """The three products with the table of items, by `torch.mm`."""
    sessions, items, errors = torch.randn(BATCH, 100), torch.randn(num_items, 100), torch.randn(BATCH, num_items)
    products = [(sessions, items.T), (errors, items), (errors.T, sessions)] * STEPS
    return lambda: STEPS * BATCH / seconds(lambda: [None for pair in products if torch.mm(*pair) is None])


def main(rounds: int) -> None:
    if not (sessions := os.environ.get("RAYREC_DIGINETICA")):
        return print("| Sessions | skipped: RAYREC_DIGINETICA is not set | | |")
    from benchmarks.peers.recbole_srgnn import RecBoleSRGNN

    config = load_config("diginetica-srgnn", {"data.train": sessions, "train.epochs": 1})
    with scratch_folder() as scratch, computing():
        plan = prepare(Plan.of(config), run_here, Location.of(scratch))
        batches = [each.rows for each in Streams(plan, LocalLoader(plan.sources), ProcessGroup()).training(Position())]
        train_step, numbers, mine = TrainStep.fresh(config, ProcessGroup(), plan.task), count(), iter(batches)
        peer, theirs = RecBoleSRGNN(len(plan.task.vocabulary)), iter(batches)

        def ours() -> float:
            return (
                STEPS
                * BATCH
                / seconds(lambda: [train_step.step(rows, next(numbers))() for rows in islice(mine, STEPS)])
            )

        def recbole() -> float:
            ready = [
                peer.prepare(rows["clicks"].offsets, rows["clicks"].values, rows["target"])
                for rows in islice(theirs, STEPS)
            ]
            return STEPS * BATCH / seconds(lambda: list(map(peer.step, ready)))

        speeds = medians(
            {"rayrec": ours, "RecBole": recbole, "floor by torch.mm": floor(len(plan.task.vocabulary))}, rounds
        )
    for name in list(speeds)[1:]:
        report("Step, `diginetica-srgnn`", speeds["rayrec"], name, speeds[name], "examples/s")
    with scratch_folder() as scratch:
        whole = train(scratch, "diginetica-fast", f"data.train={sessions}", "cache.use=false")["wall"]
        if test := os.environ.get("RAYREC_DIGINETICA_TEST"):
            print(run_command(["-m", "rayrec", "eval", scratch, test]), file=sys.stderr)
    epoch = sum(len(rows["target"]) for rows in batches) / speeds["RecBole"]
    report("`diginetica-fast`, the whole command", whole, "one epoch of RecBole at that rate", epoch, "s")
