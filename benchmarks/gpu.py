"""Every task on one GPU: checked against the reference, then timed beside plain PyTorch and TorchRec.

It needs no Ray and no data, and ends within ten minutes. Steps are timed on batches that are encoded already, so
reading is left out; collating and the copies to the GPU are included. One case runs by itself as
`python -m benchmarks.gpu NAME`.
"""

import argparse
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import medians, report, scratch_folder
from benchmarks.gpu_cases import CASES, Case, Settings
from benchmarks.peers.plain_pytorch import PlainPyTorch
from rayrec.config.loading import load_config
from rayrec.data.batches import Batch, Position
from rayrec.data.loader import LocalLoader
from rayrec.data.preparation import run_here
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.runtime.process import computing, local_device
from rayrec.storage import Location
from rayrec.training.launch import Driver, run_alone, show_notes
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams
from rayrec.training.verify import Check, TrainBriefly, compare_with_reference

TIME_LIMIT_SECONDS = 570
_CHECKED_STEPS = 3
_BF16_TOLERANCE = 0.15  # of the median error; a parameter whose gradient is near zero may be far off by rounding alone
# With SGD the error of an update is that of its gradient. Adaptive optimizers would magnify bf16's rounding.
_SGD = {"name": "sgd", "lr": 0.1}

Step = Callable[[], object]
"""Trains on the next batch."""


class Effort(NamedTuple):
    """How much work a case does."""

    rounds: int
    device: str = "cuda"
    batch_size: int | None = None  # by default the case's own
    checked_batch_size: int = 256
    num_batches: int = 12  # which are trained on in turn
    seconds: float = 0.7  # of each contender in a round


def main(rounds: int) -> None:
    if not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no GPU here, so the GPU benchmark has checked and timed nothing.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    if not find_spec("torchrec"):
        print("TorchRec is not installed, so it is left out.", flush=True)
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    failures = []
    for number, name in enumerate(CASES):
        # In a process of its own, a case frees the GPU when it ends, and its fault or hang spares the others.
        command = [sys.executable, "-m", "benchmarks.gpu", name, f"--rounds={rounds}"]
        seconds = (deadline - time.monotonic()) / math.ceil((len(CASES) - number) / 2)  # up to twice its share
        try:
            if subprocess.run(command, timeout=seconds).returncode:
                failures.append(f"{name} failed.")
        except subprocess.TimeoutExpired:
            failures.append(f"{name} ran out of time. `python -m benchmarks.gpu {name}` has no limit.")
    if failures:
        sys.exit("\n".join(failures))


def run_case(name: str, case: Case, effort: Effort) -> bool:
    """Print a case's checks and speeds, and return whether it passed the checks."""
    batch_size = effort.batch_size or case.batch_size
    with scratch_folder() as folder:
        small = _Inputs(case, folder / "checked", _CHECKED_STEPS * effort.checked_batch_size, effort.device)
        passed = _check(name, small, effort.checked_batch_size)
        inputs = _Inputs(case, folder / "timed", effort.num_batches * batch_size, effort.device)
        with computing():
            _time(name, inputs.plan({"train.batch_size": batch_size}), effort)
    return passed


class _Inputs:
    """Generated rows of a case, from which plans with different settings are made."""

    def __init__(self, case: Case, folder: Path, num_rows: int, device: str) -> None:
        folder.mkdir()
        self._folder = folder
        self.config = load_config(case.config(folder, num_rows), {"cluster.device": device})

    def plan(self, overrides: Settings) -> Plan:
        return prepare(Plan.of(load_config(self.config, overrides)), run_here, Location.of(self._folder / "prepared"))


def _check(name: str, inputs: _Inputs, batch_size: int) -> bool:
    """Do what `rayrec verify` does: strictly in fp32, and within rounding in the default precision."""

    def checks_with(overrides: Settings) -> list[Check]:
        # Early in a warm-up the updates are so small that the rounding of the weights would hide them.
        plan = inputs.plan(overrides | {"train.batch_size": batch_size, "schedule.warmup_steps": 0})
        trained = run_alone(TrainBriefly(_CHECKED_STEPS), plan, Driver(show_notes, has_folder=False))
        return list(compare_with_reference(plan, _CHECKED_STEPS, trained))

    sgd: Settings = {"optimizer": _SGD}
    if inputs.config.task == "click":
        sgd["embeddings.optimizer"] = _SGD
    # A config's own SGD may have a rate that only a warm-up makes safe.
    in_fp32 = (sgd if inputs.config.optimizer.name == "sgd" else {}) | {"train.precision": "fp32"}
    mismatches = sorted({check.name for check in checks_with(in_fp32) if not check.passed})
    errors = [check.error for check in checks_with(sgd)]
    error = statistics.median(errors) if all(map(math.isfinite, errors)) else math.inf
    passed = not mismatches and error < _BF16_TOLERANCE
    in_words = f"differs in {', '.join(mismatches)}" if mismatches else "matches"
    verdict = "passed" if passed else "FAILED"
    print(f"| Check, `{name}` | {verdict} | fp32 {in_words} | default precision off by {error:.1%} |", flush=True)
    return passed


def _time(name: str, plan: Plan, effort: Effort) -> None:
    device = local_device(effort.device)
    config = plan.config
    with closing(Streams(plan, LocalLoader(plan.sources), ProcessGroup()).training(Position(), endless=True)) as stream:
        batches = list(islice((batch for batch in stream if batch.size == config.train.batch_size), effort.num_batches))

    def speed_of(step: Step) -> Callable[[], float]:
        def rows_per_second(seconds: float = effort.seconds) -> float:
            started = time.perf_counter()
            steps = 0
            while not steps or time.perf_counter() - started < seconds:
                for _ in batches:
                    step()
                steps += len(batches)
            if device.type == "cuda":
                torch.cuda.synchronize()
            return steps * config.train.batch_size / (time.perf_counter() - started)

        for _ in range(2):  # to compile, and to meet every shape
            rows_per_second(0)
        return rows_per_second

    with ExitStack() as stack:
        contenders = {"rayrec": speed_of(stack.enter_context(closing(_our_steps(plan, batches, device))).__next__)}
        for peer, step in _peers(plan, [batch.rows for batch in batches], device):
            contenders[peer] = speed_of(step)
        speeds = medians(contenders, effort.rounds)
    what = f"Step, `{name}`, batch {config.train.batch_size:,}"
    ours = speeds.pop("rayrec")
    if not speeds:
        print(f"| {what} | {ours:,.0f} rows/s | no peer has dynamic tables | |", flush=True)
    for peer, theirs in speeds.items():
        report(what, ours, peer, theirs, "rows/s")


def _our_steps(plan: Plan, batches: list[Batch], device: torch.device) -> Iterator[None]:
    """Make a step for each item. As in the training loop, its loss is read a step later."""
    train_step = TrainStep.fresh(plan.config, ProcessGroup(device=device), plan.task)
    earlier = None
    with closing(train_step.working_ahead(cycle(batches), 0, print)) as ahead:
        for number, batch in enumerate(ahead):
            totals = train_step.step(batch.rows, number, plan.config.schedule.lr_scale(number))
            if earlier and not math.isfinite(earlier().loss):
                raise RuntimeError(f"The loss is not finite at step {number}, so its speed would mean nothing.")
            earlier = totals
            yield


def _peers(plan: Plan, batches: list[Rows], device: torch.device) -> Iterator[tuple[str, Step]]:
    """The name and the step of each peer that can train this model."""
    config = plan.config
    table_rows = [table.rows for table in plan.task.tables()]
    if None in table_rows:
        return
    plain = PlainPyTorch(config, plan.task, device)
    yield "plain PyTorch", map(plain.step, cycle(batches)).__next__
    if config.model.name == "dlrm" and find_spec("torchrec"):
        from benchmarks.peers.torchrec_dlrm import TorchRecDLRM

        shape = config.embeddings.dim, config.model.bottom_mlp, config.model.top_mlp
        peer = TorchRecDLRM(table_rows, *shape, sgd=config.optimizer.name == "sgd", device=device)
        ready = [peer.prepare(rows["label"], rows["dense"], rows["ids"]) for rows in batches]
        yield "TorchRec, fused", (peer.step(*batch) for batch in cycle(ready)).__next__


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check and time one case of the GPU benchmark.")
    parser.add_argument("name", choices=CASES)
    parser.add_argument("--rounds", type=int, default=5, help="runs to take the median of")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here.")
    sys.exit(0 if run_case(arguments.name, CASES[arguments.name], Effort(arguments.rounds)) else 1)
