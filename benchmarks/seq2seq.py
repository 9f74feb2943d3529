"""Training steps and beam search against the ProphetNet of `transformers`, at equal shape and precision.

RAYREC_DATA names a folder that holds multi30k/train.en and so on. The project ships no data.
Both sides get the same batches, grouped by length. Both decode with untrained weights, so every beam runs for the same
number of steps: stopping early earns nothing here.
"""

import os
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.common import medians, report, scratch_folder, seconds
from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.data.ragged import Ragged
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

STEPS, SENTENCES, PEER_SENTENCES, DECODE_LENGTH = 5, 128, 32, 16
SHAPE = {
    "features.vocabulary.size": 8000,
    "model": {"encoder_layers": 4, "decoder_layers": 4, "norm": "after", "dropout": 0.1, "attention_dropout": 0.1},
    "model.max_decode_length": DECODE_LENGTH,
    "train.batch_size": 64,
    "cluster.device": "cpu",
}


def lists(side: Ragged, column: int) -> list[list[int]]:
    return as_lists(Ragged(side.offsets, side.values[:, column]))


def compare(corpus: Path, scratch: Path, precision: str, rounds: int) -> None:
    from benchmarks.peers.transformers_prophetnet import TransformersProphetNet

    config = load_config("multi30k", SHAPE | {"data.train": str(corpus / "train"), "train.precision": precision})
    plan = prepare(Plan.of(config), run_here, Location.of(scratch))
    task, numbers = plan.task, count()
    batches = [
        each.rows
        for each in islice(Streams(plan, LocalLoader(plan.sources), ProcessGroup()).training(Position()), STEPS)
    ]
    train_step = TrainStep.fresh(config, ProcessGroup(), task)
    peer = TransformersProphetNet(task.model, len(task.vocabulary), precision == "bf16")

    sentences = (corpus / "valid.en").read_text().splitlines()[:SENTENCES]
    rows = task.inputs.encoder("predict").encode(pa.table({"en": sentences}))[0]
    sources = sorted(lists(rows["source"], TOKEN), key=len)
    padded = [peer.prepare(sources[at : at + PEER_SENTENCES]) for at in range(0, SENTENCES, PEER_SENTENCES)]

    def write() -> None:
        with scoring(train_step.network):
            task.predict(train_step.network, rows, PredictOptions())

    work = {"rayrec": write, "transformers": lambda: [peer.write(each, DECODE_LENGTH) for each in padded]}
    speeds = rates(work, SENTENCES, rounds)
    report(
        f"Beam search, width 5, {precision}", speeds["rayrec"], "transformers", speeds["transformers"], "sentences/s"
    )

    ready = [peer.prepare(lists(each["source"], TOKEN), lists(each["decoder"], TARGET)) for each in batches]
    work = {
        "rayrec": lambda: [train_step.step(each, next(numbers), 0.025)() for each in batches],
        "transformers": lambda: list(map(peer.step, ready)),
    }
    speeds = rates(work, int(np.sum([each["decoder"].lengths for each in batches])), rounds)
    report(
        f"Step, ProphetNet, {precision}", speeds["rayrec"], "transformers", speeds["transformers"], "target tokens/s"
    )


def rates(work: dict, amount: int, rounds: int) -> dict[str, float]:
    for warm_up in work.values():
        warm_up()
    return medians({name: lambda each=each: amount / seconds(each) for name, each in work.items()}, rounds)


def main(rounds: int) -> None:
    if not (data := os.environ.get("RAYREC_DATA")):
        return print("| Sequence to sequence | skipped: RAYREC_DATA is not set | | |")
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    with scratch_folder() as scratch, computing():
        for precision in ("fp32", "bf16")[: 1 + has_bf16]:
            compare(Path(data) / "multi30k", scratch, precision, rounds)
