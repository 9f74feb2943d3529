"""The driver's part of a run, wherever the workers are: the folder, the signals, the progress and the result."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from rayrec.checkpoints import lock
from rayrec.checkpoints.fences import FolderLost
from rayrec.checkpoints.history import read_lines
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.input_names import check_run_is_outside_inputs
from rayrec.config.loading import to_yaml
from rayrec.config.schema import Config
from rayrec.data.loader import Loader, LocalLoader
from rayrec.data.preparation import run_here
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import Interrupted
from rayrec.reports.run import run_report
from rayrec.runtime.process import computing, local_device
from rayrec.signals import stopping_at_once
from rayrec.storage import Location
from rayrec.training.caching import cache_root, caching
from rayrec.training.loop import Result, train
from rayrec.training.monitor import Monitor, say
from rayrec.training.plan import Event, Plan, Reporter
from rayrec.training.preparation import prepare
from rayrec.training.tracking import Tracker, tracked

WorkerJob = Callable[[Plan, ProcessGroup, Loader, Reporter], Any]
"""What every worker runs. Rank 0's result counts."""
Executor = Callable[[WorkerJob, Plan, "Driver"], Any]


class Driver:
    """The driver's end of the Link."""

    def __init__(self, emit: Callable[[Event], None], has_folder: bool = True) -> None:
        self._show, self.has_folder = emit, has_folder
        self.tracker: Tracker | None = None
        self.stopping = False
        self._lost_folder = False

    def emit(self, event: Event) -> None:
        if self.tracker and event["kind"] == "line":
            self.tracker.add_line(event["line"])
        self._show(event)

    def note(self, text: str) -> None:
        self.emit({"kind": "note", "text": text})

    def lose_folder(self) -> None:
        self._lost_folder = True

    def stop_requested(self) -> bool:
        if self._lost_folder:
            raise FolderLost
        return self.stopping

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM ask the workers to save and stop. A second Ctrl-C does not wait for them."""

        def handle(number: int, frame: Any) -> None:
            if not self.has_folder or (self.stopping and number == signal.SIGINT):
                raise Interrupted("Stopped without saving.")
            self.stopping = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def launch(config: Config, execute: Executor, started: float, resume_command: str = "") -> Result:
    """`started` is when the user's command began, by `time.time`."""
    plan, monitor = Plan.of(config), Monitor(config)
    say(to_yaml(config.as_dict()))

    def execute_in_view(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        announce(RunFolder.of(config).root, resume_command)
        with monitor:
            return execute(job, plan, driver)

    return run_in_folder(plan, execute_in_view, Driver(monitor.emit), started)


def announce(folder: Location, resume_command: str) -> None:
    say(f"Run folder: {folder}")
    if resume_command:
        say(f"To resume: {resume_command}")


def run_in_folder(plan: Plan, execute: Executor, driver: Driver, started: float) -> Result:
    folder = RunFolder.of(plan.config)
    folder.check_is_ours()
    check_run_is_outside_inputs(plan.config, folder.root)
    plan.check_warm_start()
    with lock.hold(folder.root, driver.lose_folder) as fence:
        folder.claim(plan.config, plan.fingerprints())
        with tracked(plan.config.run, plan.config.as_dict(), resumed=bool(folder.checkpoint_steps())) as tracker:
            driver.tracker = tracker
            result = execute(partial(train, fence), plan, driver)
            _write_result(folder, plan.config, result, started)
            if tracker:
                tracker.add_result(result)
    return result


def _write_result(folder: RunFolder, config: Config, result: Result, started: float) -> None:
    first_step, curves = result.pop("first_step_time"), result.pop("curves")
    result["timings"] |= {"first_step_at": first_step, "startup": first_step and round(first_step - started, 3)}
    lines, config_text = read_lines(folder.root / "metrics.jsonl"), to_yaml(config.as_dict())
    (folder.root / "report.html").write(run_report(folder.root.name, result, lines, curves, config_text))
    result["timings"]["total"] = round(time.time() - started, 3)
    (folder.root / "result.json").write_json(result)


def run_alone(job: WorkerJob, plan: Plan, reporter: Reporter) -> Any:
    """With this process as the only worker."""
    config = plan.config
    group = ProcessGroup(device=local_device(config.cluster.device))
    with computing(config.cluster.threads, config.train.kernels), torch.random.fork_rng([]), torch.enable_grad():
        return job(plan, group, LocalLoader(plan.sources), reporter)


def execute_locally(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
    with stopping_at_once("Stopped while preparing the data."):
        plan = prepare(plan, run_here)
    with driver.catching_signals(), caching(plan, cache_root(plan.config, one_machine=True)):
        return run_alone(job, plan, driver)


def without_folder(job: WorkerJob, plan: Plan, execute: Executor) -> Any:
    """For jobs that write nothing."""
    return execute(job, plan, Driver(lambda event: say(event["text"]), has_folder=False))
