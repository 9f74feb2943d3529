"""Training steps and beam search against the ProphetNet of `transformers`, at equal shape and precision.

RAYREC_DATA names a folder that holds multi30k/train.en and so on. The project ships no data.
Both sides get the same batches, grouped by length, and no batch twice. Both decode with untrained weights, so every
beam runs for the same number of steps: stopping early earns nothing here.
"""

import os
import random
from itertools import islice
from pathlib import Path

import pyarrow as pa

from benchmarks.common import medians, report, scratch_folder
from benchmarks.peers.set_ups import EAGER_SET_UPS, SetUp
from benchmarks.step import stepping, timed
from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.models.seq2seq.tokens import TARGET, TOKEN, as_lists
from rayrec.runtime.process import computing
from rayrec.storage import Location
from rayrec.tasks.base import PredictOptions
from rayrec.training.evaluation import scoring
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams

BATCH, STEPS, SEARCHES, DECODE_LENGTH = 64, 6, 2, 16
SHAPE = {
    "features.vocabulary.size": 8000,
    "model": {"encoder_layers": 4, "decoder_layers": 4, "norm": "after", "dropout": 0.1, "attention_dropout": 0.1},
    "model.max_decode_length": DECODE_LENGTH,
    "train.batch_size": BATCH,
    "cluster.device": "cpu",
}


def lists(side: Ragged, column: int) -> list[list[int]]:
    return as_lists(Ragged(side.offsets, side.values[:, column]))


def compare(corpus: Path, scratch: Path, set_up: SetUp, rounds: int) -> None:
    from benchmarks.peers.transformers_prophetnet import TransformersProphetNet

    precision, peer_name = set_up.precision, f"transformers ({set_up})"
    config = load_config("multi30k", SHAPE | {"data.train": str(corpus / "train"), "train.precision": precision})
    plan = prepare(Plan.of(config), run_here, Location.of(scratch))
    task = plan.task
    stream = Streams(plan, LocalLoader(plan.sources), ProcessGroup()).training(Position())
    batches = [each.rows for each in islice(stream, rounds * (STEPS + 2))]
    train_step = TrainStep.fresh(config, ProcessGroup(), task)
    peer = TransformersProphetNet(task.model, len(task.vocabulary), set_up)

    def write(rows: Rows) -> None:
        with scoring(train_step.network):
            task.predict(train_step.network, rows, PredictOptions())

    sources = [lists(rows["source"], TOKEN) for rows in batches]
    sentences = sorted((corpus / "train.en").read_text().splitlines()[: len(batches) * BATCH], key=len)
    encoder = task.inputs.encoder("predict")
    groups = [encoder.encode(pa.table({"en": sentences[at : at + BATCH]}))[0] for at in range(0, len(sentences), BATCH)]
    random.Random(0).shuffle(groups)
    padded = ((peer.prepare(lists(rows["source"], TOKEN)), DECODE_LENGTH) for rows in groups)
    searches = {
        "rayrec": timed(zip(groups), BATCH, SEARCHES, write),
        "peer": timed(padded, BATCH, SEARCHES, peer.write),
    }
    speeds = medians(searches, rounds)
    report(f"Beam search, width 5, {precision}", speeds["rayrec"], peer_name, speeds["peer"], "sentences/s")

    pairs = map(peer.prepare, sources, [lists(rows["decoder"], TARGET) for rows in batches])
    steps = {
        "rayrec": timed(zip(batches), BATCH, STEPS, stepping(train_step, lr_scale=0.025)),
        "peer": timed(zip(pairs), BATCH, STEPS, peer.step),
    }
    speeds = medians(steps, rounds)
    report(f"Step, ProphetNet, {precision}", speeds["rayrec"], peer_name, speeds["peer"], "sentence pairs/s")


def main(rounds: int) -> None:
    if not (data := os.environ.get("RAYREC_DATA")):
        return print("| Sequence to sequence | skipped: RAYREC_DATA is not set | | |")
    with scratch_folder() as scratch, computing():
        for set_up in EAGER_SET_UPS:
            compare(Path(data) / "multi30k", scratch, set_up, rounds)
