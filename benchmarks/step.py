"""The training step on fresh batches, against TorchRec and against the model's matrix products alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

import torch

from benchmarks.common import medians, report, seconds
from benchmarks.peers.set_ups import PRECISIONS, SET_UPS, SetUp
from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.data.formats.synthetic import generate
from rayrec.data.rows import Rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops.torch_compat import onednn_linear
from rayrec.runtime.process import computing
from rayrec.training.step import TrainStep

BATCH = 2048
Measure = Callable[[], float]
"""Times some steps, and returns their rate."""


def fresh_batches(config: Config) -> Iterator[Rows]:
    """No batch is used twice."""
    encoder, size = config.build_task().inputs.encoder(), config.train.batch_size
    for seed in count():
        rows = encoder.encode(generate(encoder.columns, 16 * size, (seed,)))[0]
        yield from (slice_rows(rows, start, start + size) for start in range(0, 16 * size, size))


def timed(batches: Iterator[tuple], rows: int, steps: int, step: Callable[..., Any]) -> Measure:
    """The rate of `step` on the next `steps` batches of `rows` rows, which are made before the clock starts.

    Two more steps go first, which bring the contender's code and weights back into the caches.
    """

    def measure() -> float:
        ready = list(islice(batches, 2 + steps))
        for batch in ready[:2]:
            step(*batch)
        return steps * rows / seconds(lambda: [step(*batch) for batch in ready[2:]])

    return measure


def stepping(train_step: TrainStep, lr_scale: float = 1) -> Callable[[Rows], None]:
    """A function that trains on one batch. It refuses a run that diverges, whose steps would skip their updates."""
    numbers = count()

    def step(rows: Rows) -> None:
        if not math.isfinite(train_step.step(rows, next(numbers), lr_scale)().loss):
            raise RuntimeError("The loss is not finite.")

    return step


def ours(config: Config, steps: int, precision: str, batches: Callable[..., Iterator[Rows]] = fresh_batches) -> Measure:
    config = load_config(config, {"train.precision": precision})
    step = stepping(TrainStep.fresh(config, ProcessGroup()))
    return timed(zip(batches(config)), config.train.batch_size, steps, step)


def in_quickest_set_up(peer: Any, measure: Measure, set_ups: Sequence[SetUp] = SET_UPS) -> SetUp:
    """Time a peer twice in each set-up, and leave it in the quickest."""

    def rate(set_up: SetUp) -> float:
        peer.set_up = set_up
        return measure()

    rates = medians({str(set_up): partial(rate, set_up) for set_up in set_ups}, rounds=2)
    peer.set_up = max(set_ups, key=lambda set_up: rates[str(set_up)])
    return peer.set_up


def torchrec(config: Config, steps: int) -> tuple[str, Measure]:
    """TorchRec in its quickest set-up for this shape, and the name of that."""
    from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

    shape = config.embeddings.dim, config.model.bottom_mlp, config.model.top_mlp
    table_rows = [table.rows for table in config.build_task().tables()]
    peer = TorchRecDLRM(table_rows, *shape, sgd=config.optimizer.name == "sgd")
    batches = (peer.prepare(rows["label"], rows["dense"], rows["ids"]) for rows in fresh_batches(config))
    timing = partial(timed, batches, config.train.batch_size, step=peer.step)
    set_up = in_quickest_set_up(peer, timing(max(2, steps // 3)))
    return f"TorchRec (fused, {set_up})", timing(steps)


def products_alone(config: Config, repeats: int, precision: str, history_length: float = 0) -> Measure:
    """The rate of each layer's three products on ready operands, each by the quicker of `torch.mm` and oneDNN."""
    dtype, size = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision], config.train.batch_size
    products = []
    for name, layer in config.build_task().build_model().named_modules():
        if isinstance(layer, torch.nn.Linear):
            rows = round(size * history_length) if name.startswith("attention") else size
            weight = layer.weight.detach().to(dtype)
            x, gradient = (torch.randn(rows, width, dtype=dtype) for width in (layer.in_features, layer.out_features))
            products += [(x, weight.t()), (gradient.t().contiguous(), x)]
            if name != "bottom.layers.0":  # the dense values need no gradient
                products.append((gradient, weight))
    ways = [torch.mm, lambda a, b: onednn_linear(a, b.t())]

    def time_of(way: Callable[..., Any], a: torch.Tensor, b: torch.Tensor) -> float:
        way(a, b)
        return seconds(lambda: [None for _ in range(repeats) if way(a, b) is None])

    return lambda: repeats * size / sum(min(time_of(way, a, b) for way in ways) for a, b in products)


def compare_shape(name: str, config: Config, steps: int, rounds: int) -> None:
    peer, theirs = torchrec(config, steps)
    quickest = PRECISIONS[-1]
    products = f"its {quickest} products alone"
    contenders = {precision: ours(config, steps, precision) for precision in PRECISIONS}
    speeds = medians(contenders | {peer: theirs, products: products_alone(config, steps // 4, quickest)}, rounds)
    for precision in PRECISIONS:
        report(f"Step, `{name}`, {precision}", speeds[precision], peer, speeds[peer], "rows/s")
    report(f"Step, `{name}`, {quickest}", speeds[quickest], products, speeds[products], "rows/s")


def main(rounds: int) -> None:
    light = load_config("criteo-light")
    small_terabyte = {"features": light.as_dict()["features"], "embeddings.max_rows": None, "train.batch_size": BATCH}
    small_terabyte |= {"optimizer.lr": 0.02, "embeddings.optimizer.lr": 0.02}  # the peer's; its own need their warm-up
    with computing():
        compare_shape("criteo-light", light, 100, rounds)
        compare_shape("criteo-kaggle", load_config("criteo-kaggle"), 40, rounds)
        compare_shape("criteo-terabyte", load_config("criteo-terabyte", small_terabyte), 10, rounds)
        dynamic = load_config(light, {"features.sparse.ids": "dynamic"})
        speeds = medians({"dynamic": ours(dynamic, 100, "fp32"), "hashed": ours(light, 100, "fp32")}, rounds)
        report("Step, dynamic tables, fp32", speeds["dynamic"], "hashed tables", speeds["hashed"], "rows/s")
