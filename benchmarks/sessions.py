"""SR-GNN's step at the paper's settings against RecBole's. Both sides build their graphs while the clock runs.

RAYREC_DIGINETICA names the training sessions, one a line. The project ships no data.
"""

import os
from itertools import islice

from benchmarks.common import medians, report, scratch_folder
from benchmarks.peers.set_ups import EAGER_SET_UPS
from benchmarks.step import in_quickest_set_up, stepping, timed
from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.storage import Location
from rayrec.tasks.session.features.encoder import session_graphs
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams

BATCH, STEPS = 100, 30


def main(rounds: int) -> None:
    if not (sessions := os.environ.get("RAYREC_DIGINETICA")):
        return print("| Sessions | skipped: RAYREC_DIGINETICA is not set | | |")
    from benchmarks.peers.recbole_srgnn import RecBoleSRGNN

    config = load_config("diginetica-srgnn", {"data.train": sessions})
    with scratch_folder() as scratch, computing():
        plan = prepare(Plan.of(config), run_here, Location.of(scratch))
        stream = Streams(plan, LocalLoader(plan.sources), ProcessGroup()).training(Position())
        batches = [each.rows for each in islice(stream, (rounds + 2) * (STEPS + 2))]
        step = stepping(TrainStep.fresh(config, ProcessGroup(), plan.task))

        def step_with_graphs(rows: Rows) -> None:
            offsets = rows["clicks"].offsets
            nodes, weights = session_graphs(offsets, rows["clicks"].values)
            step(rows | {"nodes": Ragged(offsets, nodes), "edge_weights": Ragged(offsets, weights)})

        peer = RecBoleSRGNN(len(plan.task.vocabulary))
        padded = [(peer.prepare(rows["clicks"].offsets, rows["clicks"].values, rows["target"]),) for rows in batches]
        set_up = in_quickest_set_up(peer, timed(reversed(padded), BATCH, STEPS // 3, peer.step), EAGER_SET_UPS)
        contenders = {
            "rayrec": timed(zip(batches), BATCH, STEPS, step_with_graphs),
            "peer": timed(iter(padded), BATCH, STEPS, peer.step),
        }
        speeds = medians(contenders, rounds)
    peer_name = f"RecBole (fused Adam, {set_up})"
    report("Step, `diginetica-srgnn`, fp32", speeds["rayrec"], peer_name, speeds["peer"], "examples/s")
