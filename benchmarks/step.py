"""The training step on fresh batches, against TorchRec and against the model's matrix products alone."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import torch

from benchmarks.common import medians, report, seconds
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.formats.synthetic import generate
from rayrec.data.rows import Rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing
from rayrec.training.step import TrainStep

BATCH = 2048


def fresh_batches(config: Config) -> Iterator[Rows]:
    """No batch is used twice."""
    encoder, size = config.build_task().inputs.encoder(), config.train.batch_size
    for seed in count():
        rows = encoder.encode(generate(encoder.columns, 16 * size, (seed,)))[0]
        yield from (slice_rows(rows, start, start + size) for start in range(0, 16 * size, size))


def timed(
    config: Config, steps: int, step: Callable[..., Any], prepare: Callable[[Rows], tuple]
) -> Callable[[], float]:
    batches = map(prepare, fresh_batches(config))
    for batch in islice(batches, min(10, steps)):
        step(*batch)

    def measure() -> float:
        ready = list(islice(batches, steps))
        return steps * config.train.batch_size / seconds(lambda: [step(*batch) for batch in ready])

    return measure


def ours(config: Config, steps: int) -> Callable[[], float]:
    train_step, numbers = TrainStep.fresh(config, ProcessGroup()), count()
    return timed(config, steps, lambda rows: train_step.step(rows, next(numbers))(), lambda rows: (rows,))


def torchrec(config: Config, steps: int) -> Callable[[], float]:
    from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

    shape = config.embeddings.dim, config.model.bottom_mlp, config.model.top_mlp
    peer = TorchRecDLRM(
        [table.rows for table in config.build_task().tables()], *shape, sgd=config.optimizer.name == "sgd"
    )
    return timed(config, steps, peer.step, lambda rows: peer.prepare(rows["label"], rows["dense"], rows["ids"]))


def floor(config: Config, steps: int, onednn: bool) -> Callable[[], float]:
    """Each layer's three products on ready operands: by `torch.mm`, or each by the quicker of that and oneDNN."""
    layers = [layer for layer in config.build_task().build_model().modules() if isinstance(layer, torch.nn.Linear)]
    products, size = [], config.train.batch_size
    for number, layer in enumerate(layers):
        weight = layer.weight.detach()
        x, gradient = torch.randn(size, layer.in_features), torch.randn(size, layer.out_features)
        products += [(x, weight.t()), (gradient.t().contiguous(), x), *[(gradient, weight)] * (number > 0)]
    ways = [torch.mm, lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")][: 1 + onednn]

    def time_of(way: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> float:
        way(a, b)
        return seconds(lambda: [None for _ in range(steps) if way(a, b) is None])

    return lambda: steps * config.train.batch_size / sum(min(time_of(way, a, b) for way in ways) for a, b in products)


def main(rounds: int) -> None:
    light = load_config("criteo-light")
    small_terabyte = {"features": light.as_dict()["features"], "embeddings.max_rows": None, "train.batch_size": BATCH}
    configs = {
        "criteo-light": (light, 100),
        "criteo-kaggle": (load_config("criteo-kaggle"), 30),
        "criteo-terabyte": (load_config("criteo-terabyte", small_terabyte), 8),
    }
    with computing():
        for name, (config, steps) in configs.items():
            contenders = {
                "rayrec": ours(config, steps),
                "TorchRec, fused": torchrec(config, steps),
                "floor by torch.mm": floor(config, steps, onednn=False),
                "floor by oneDNN": floor(config, steps, onednn=True),
            }
            speeds = medians(contenders, rounds)
            for peer in list(contenders)[1:]:
                report(f"Step, `{name}`", speeds["rayrec"], peer, speeds[peer], "rows/s")
            del contenders
        dynamic = load_config(light, {"features.sparse.ids": "dynamic"})
        speeds = medians({"dynamic": ours(dynamic, 100), "hashed": ours(light, 100)}, rounds)
        report("Step, `criteo-light`, dynamic tables", speeds["dynamic"], "hashed tables", speeds["hashed"], "rows/s")
