"""What a DLRM step asks of a GPU and of the host that drives it, counted on the simulated GPU of the tests.

The model has the layers and tables of `criteo-terabyte`, with narrower hidden layers, which changes no count. The proof
runs in full, with a graph that replays its operations. After it, graph replays, Triton kernels and the copy into the
graph's inputs are only counted, since moving a GPU's data would empty the host's caches.

Host time is the CPU time of the stepping thread outside the simulated operations. Torch enters the simulation through
Python, for each operation and even to ask for a tensor's device. That cost is measured apart, and the time is given
with and without it. Neither figure has what CUDA takes for a launch.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from threading import get_ident
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.step import fresh_batches
from rayrec.config.loading import load_config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops import torch_compat, triton_launch
from rayrec.runtime.process import computing
from rayrec.training.step import TrainStep

ROWS = 6912  # of one rank in eight
_WARM_UP_STEPS = 3


class StepCost(NamedTuple):
    """The median step of one rank."""

    launches: float  # with NCCL's collectives
    copies: float
    waits: float
    host_ms: float
    net_host_ms: float  # without the cost of entering the simulation
    new_rows_ms: float  # the part of `host_ms` in which a dynamic table creates rows
    new_rows: float


def measure(overrides: dict[str, Any], rows: int, steps: int, group: ProcessGroup) -> StepCost:
    """Train with `rows` on each rank. This must run on the simulated GPU."""
    from tests.gpu import graphs, simulated

    narrow = {"model.bottom_mlp": [16, 16, 128], "model.top_mlp": [16] * 4, "train.batch_size": rows * group.size}
    config = load_config("criteo-terabyte", narrow | overrides)
    inputs = islice(fresh_batches(load_config(config, {"train.batch_size": rows})), _WARM_UP_STEPS + steps)
    batches: list[Any] = [SimpleNamespace(rows=rows) for rows in inputs]
    seconds: defaultdict[str, float] = defaultdict(float)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start, simulating = time.thread_time(), seconds[f"simulation {get_ident()}"]
            result = function(*args)
            elapsed = time.thread_time() - start - (seconds[f"simulation {get_ident()}"] - simulating)
            seconds[f"{name} {get_ident()}"] += elapsed
            return result

        return call

    entries: Counter[str] = Counter()  # of the stepping thread into the simulation
    stepping_thread, simulate = get_ident(), simulated._run

    def counted(function: Any, *args: Any) -> Any:
        if get_ident() == stepping_thread:
            entries["query" if function is torch.ops.prim.device.default else "operation"] += 1
        return simulate(function, *args)

    def outside_simulation(function: Callable[[], Any]) -> float:
        """The seconds of one call, at its quickest, so that too little is taken off rather than too much."""
        rounds = []
        for _ in range(5):
            seconds.clear()
            timed("calls", lambda: [function() for _ in range(200)])()
            rounds.append(seconds[f"calls {stepping_thread}"] / 200)
        return min(rounds)

    costs = []
    with computing(1), graphs.on(), ExitStack() as stack:
        train_step = TrainStep.fresh(config, group)
        train_step.step(batches[0].rows, 0)
        if train_step.fast_path:
            train_step.fast_path.uses_triton = True
        stack.enter_context(patch.object(graphs.Graph, "replay", lambda _: simulated.launches.update(["graph"])))
        stack.enter_context(patch.object(triton_launch, "launch", lambda name, *_: simulated.launches.update([name])))
        stack.enter_context(patch.object(torch_compat, "copy_each", lambda *_: simulated.launches.update(["copy"])))
        stack.enter_context(patch.object(simulated, "_run", timed("simulation", counted)))
        tensor = torch.zeros(1, device=group.device)
        query_seconds = outside_simulation(lambda: tensor.device)
        operation_seconds = outside_simulation(tensor.zero_)
        with _disable_current_modes():  # a real operation pays for torch's own dispatch too
            operation_seconds -= outside_simulation(torch.zeros(1).zero_)
        (table,) = train_step.network.tables.collections.values()
        stack.enter_context(patch.object(table, "admit", timed("admit", table.admit)))
        ahead = stack.enter_context(closing(train_step.working_ahead(iter(batches[1:]), 1)))
        for number, batch in enumerate(ahead, 1):
            simulated.reset()
            seconds.clear()
            entries.clear()
            rows_before = getattr(table.shard, "num_rows", 0)
            timed("step", train_step.step)(batch.rows, number)
            nccl = sum(count for name, count in simulated.collectives.items() if name.startswith("nccl"))
            entering = entries["query"] * query_seconds + entries["operation"] * operation_seconds
            costs.append(
                StepCost(
                    simulated.launches.total() + nccl,
                    simulated.copies.total(),
                    simulated.waits.total(),
                    1000 * seconds[f"step {get_ident()}"],
                    1000 * (seconds[f"step {get_ident()}"] - entering),
                    1000 * seconds[f"admit {get_ident()}"],
                    getattr(table.shard, "num_rows", 0) - rows_before,
                )
            )
    return StepCost(*map(statistics.median, zip(*costs[_WARM_UP_STEPS - 1 :], strict=True)))


def main(rounds: int) -> None:
    from tests.gpu.processes import SimulatedRanks

    hashed = {"features.sparse": {"columns": "C1..C26", "ids": "hashed", "rows": 10_000}, "embeddings.max_rows": None}
    print("| Step | Launches | Copies | Waits | Host, ms | Without the simulation | Of that, for new rows | New rows |")
    print("|---" * 8 + "|")
    with SimulatedRanks() as ranks:
        for name, overrides, size, rows in [
            ("Dynamic tables", {}, 1, ROWS),
            ("Hashed tables", hashed, 1, ROWS),
            ("Dynamic tables, two ranks of 512 rows", {}, 2, 512),
            ("The plain path, 512 rows", {"train.kernels": "torch"}, 1, 512),
        ]:
            cost = ranks.run(size, partial(measure, overrides, rows, 4 * rounds), one_machine=True)[0]
            times = " | | | "
            if rows == ROWS:
                times = f"{cost.host_ms:.2f} | {cost.net_host_ms:.2f} | {cost.new_rows_ms:.2f} | {cost.new_rows:,.0f}"
            print(f"| {name} | {cost.launches:g} | {cost.copies:g} | {cost.waits:g} | {times} |", flush=True)
