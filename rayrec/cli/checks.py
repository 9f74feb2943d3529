"""Commands that try a config without keeping a run."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any
from uuid import uuid4

from typer import Exit, Option

from rayrec.api.training import executor
from rayrec.cli.options import Address, AsJson, ConfigName, Overrides
from rayrec.cli.waiting import working_on

if TYPE_CHECKING:
    from rayrec.training.launch import WorkerJob
    from rayrec.training.plan import Plan


def time_steps(
    config: ConfigName,
    overrides: Overrides = None,
    steps: Annotated[int, Option(min=1, metavar="N", help="How many steps to time, after ten to warm up.")] = 50,
    feed_data: Annotated[bool, Option("--feed-data", help="Fetch a fresh batch for each step.")] = False,
    as_json: AsJson = False,
    address: Address = None,
) -> None:
    """Show where the time of a training step goes.

    A step is split into waiting for data, the forward pass, the backward pass, exchanges between workers and the
    update. Without data.train, the rows are generated.

    Examples:
      rayrec time criteo-light --steps 100
      rayrec time criteo-light data.train=logs/train --feed-data
    """
    with working_on("Timing the steps"), _plan(config, overrides, {}) as plan:
        from rayrec.training.timing import TimeSteps

        timed = _run(TimeSteps(steps, feed_data), plan, address)
    if as_json:
        print(json.dumps(timed))
        return
    from rayrec.inspection.wording import counted

    workers, threads = counted(timed["workers"], "worker"), counted(timed["threads"], "thread")
    print(f"{workers} on {timed['device']}, {threads} each, batch {timed['batch_size']:,}")
    for phase, ms in timed["ms"].items():
        print(f"{'data wait' if phase == 'data' else phase:<10}{ms:9.2f} ms {ms / timed['ms_per_step']:5.0%}")
    print(f"{'step':<10}{timed['ms_per_step']:9.2f} ms  {timed['rows_per_second']:,.0f} rows/s")


def verify(
    config: ConfigName,
    overrides: Overrides = None,
    steps: Annotated[int, Option(min=1, max=100, metavar="N", help="How many steps to train, up to 100.")] = 3,
    address: Address = None,
) -> None:
    """Check a few training steps against plain PyTorch.

    The steps run on cluster.workers workers, and their updates are compared with those of torch.optim. The gradients
    are compared with finite differences. It exits with 1 if any differ.

    Examples:
      rayrec verify demo
      rayrec verify demo cluster.workers=2
    """
    with working_on("Training and comparing"), _plan(config, overrides, {"train.precision": "fp32"}) as plan:
        from rayrec.training.verify import TrainBriefly, compare_with_reference

        trained = _run(TrainBriefly(steps), plan, address)
        checks = list(compare_with_reference(plan, steps, trained))
    titles = {
        "update": f"{steps} steps with {trained['where']}, against torch.optim in one process on the CPU",
        "gradient": "Gradients against finite differences",
    }
    width = max(len(check.name) for check in checks)
    for kind, title in titles.items():
        print(title)
        for check in checks:
            if check.kind != kind:
                continue
            largest = "" if check.largest_difference is None else f"  largest difference {check.largest_difference:.1e}"
            verdict = "" if check.passed else "  MISMATCH"
            print(f"  {check.name:<{width}}  relative error {check.error:.1e}{largest}{verdict}")
    failed = sum(not check.passed for check in checks)
    print(f"{failed} of {len(checks)} checks failed." if failed else f"All {len(checks)} checks passed.")
    raise Exit(1 if failed else 0)


@contextmanager
def _plan(name: str, overrides: list[str] | None, fixed: dict[str, Any]) -> Iterator[Plan]:
    """A prepared plan for a few steps of a config, with the `fixed` settings. Its files are deleted afterwards."""
    from rayrec.config.loading import load_config
    from rayrec.data.preparation import run_here
    from rayrec.storage import Location
    from rayrec.training.monitor import say
    from rayrec.training.plan import Plan
    from rayrec.training.preparation import prepare

    # A few steps are not worth a pass that measures or shuffles the whole input.
    fixed = fixed | {"data.valid": None, "data.test": None, "data.order": "streamed"}
    config = load_config(load_config(name, overrides or []), fixed)
    if not config.data.train and not config.data.sources:
        say("data.train is not set, so the rows are synthetic.")
        config = load_config(config, {"data.train": f"synthetic:{max(2**20, config.train.batch_size)}"})
    # On several nodes, whatever a task prepares must lie where all can see it, as the cache does.
    scratch = Location.of(config.cache.dir or tempfile.gettempdir()) / f"rayrec-{uuid4().hex}"
    try:
        yield prepare(Plan.of(config), run_here, scratch)
    finally:
        scratch.delete()


def _run(job: WorkerJob, plan: Plan, address: str | None) -> Any:
    """Run a job on the plan's workers: in this process if there is one, and on Ray otherwise."""
    from rayrec.training.launch import run_without_folder

    return run_without_folder(job, plan, executor(plan.config.cluster.workers == 1 and not address, address))
