"""The driver's part of a run, wherever the workers are: the folder, the signals, the progress and the result."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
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
from rayrec.retries import stopping_on
from rayrec.runtime.cuda import cuda_obstacle, require_cuda
from rayrec.runtime.gpu_faults import recognizing_gpu_faults
from rayrec.runtime.process import computing, local_device
from rayrec.signals import stopping_at_once
from rayrec.storage import Location
from rayrec.training.caching import cache_root, caching
from rayrec.training.events import Event, NoteEvent
from rayrec.training.loop import train
from rayrec.training.monitor import Monitor, say
from rayrec.training.plan import Plan, Reporter
from rayrec.training.preparation import prepare
from rayrec.training.result import Outcome, Result
from rayrec.training.status import titled
from rayrec.training.summary import introduce
from rayrec.training.tracking import Tracker, tracked

WorkerJob = Callable[[Plan, ProcessGroup, Loader, Reporter], Any]
"""A function that every worker runs, such as the training loop. The result of rank 0 goes back to the driver."""
Executor = Callable[[WorkerJob, Plan, "Driver"], Any]
"""Runs a job on the workers of a plan, in this process or on Ray, and returns its result."""


class Driver:
    """The Reporter in the process that started a run: it shows the workers' events, and can ask them to stop."""

    def __init__(self, emit: Callable[[Event], None], has_folder: bool = True) -> None:
        """`has_folder` is false for a job that saves nothing, and can therefore be stopped at once."""
        self._show = emit
        self.has_folder = has_folder
        self.tracker: Tracker | None = None
        self.stopping = False
        self._lost_folder = False

    def emit(self, event: Event) -> None:
        if self.tracker and event["kind"] == "line":
            self.tracker.add_line(event["line"])
        self._show(event)

    def note(self, text: str) -> None:
        self.emit(NoteEvent(kind="note", text=text))

    def lose_folder(self) -> None:
        """Record that another run has taken over the folder's lock. The lock's thread calls this."""
        self._lost_folder = True

    def stop_requested(self) -> bool:
        """Whether the workers should save and stop. Raises FolderLost if they may no longer save."""
        if self._lost_folder:
            raise FolderLost
        return self.stopping

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn Ctrl-C and SIGTERM into a request to save and stop. A second Ctrl-C does not wait for the workers."""

        def handle(number: int, frame: FrameType | None) -> None:
            if not self.has_folder or (self.stopping and number == signal.SIGINT):
                raise Interrupted("Stopped without saving.")
            self.stopping = True

        earlier_handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                earlier_handlers[number] = signal.signal(number, handle)
        try:
            with stopping_on(lambda: self.stopping):
                yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, handler)


def launch(config: Config, execute: Executor, started: float, resume_command: str = "") -> Result:
    """Train a config, showing its progress. `started` is when the user's command began, by `time.time`."""
    plan = Plan.of(config)
    folder = RunFolder.of(config).root
    monitor = Monitor(folder / "tensorboard" if config.run.tensorboard else None)

    def execute_with_monitor(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
        introduce(plan)
        announce(folder, resume_command)
        with monitor:
            return execute(job, plan, driver)

    return run_in_folder(plan, execute_with_monitor, Driver(monitor.emit), started)


def announce(folder: Location, resume_command: str) -> None:
    """Tell the user where the run is written, and how to resume it."""
    say(titled("run folder", str(folder)))
    if resume_command:
        say(titled("to resume", resume_command))


def run_in_folder(plan: Plan, execute: Executor, driver: Driver, started: float) -> Result:
    """Check and lock the run folder, train in it, and write result.json and the report."""
    folder = RunFolder.of(plan.config)
    folder.check_is_ours()
    check_run_is_outside_inputs(plan.config, folder.root)
    plan.check_warm_start()
    with lock.hold(folder.root, driver.lose_folder) as fence:
        folder.claim(plan.config, plan.fingerprints())
        with tracked(plan.config.run, plan.config.as_dict(), resumed=bool(folder.checkpoint_steps())) as tracker:
            driver.tracker = tracker
            outcome: Outcome = execute(partial(train, fence), plan, driver)
            result = _write_result(folder, plan.config, outcome, started)
            if tracker:
                tracker.add_result(result)
    return result


def _write_result(folder: RunFolder, config: Config, outcome: Outcome, started: float) -> Result:
    """Add the driver's timings to the result, and write it after the report."""
    result, curves = outcome
    timings = result["timings"]
    first_step_at = timings["first_step_at"]
    timings["startup"] = None if first_step_at is None else round(first_step_at - started, 3)
    lines = read_lines(folder.root / "metrics.jsonl")
    report = run_report(folder.root.name, result, lines, curves, to_yaml(config.as_dict()))
    (folder.root / "report.html").write(report)
    timings["total"] = round(time.time() - started, 3)
    (folder.root / "result.json").write_json(result)
    return result


def run_alone(job: WorkerJob, plan: Plan, reporter: Reporter) -> Any:
    """Run a job on a prepared plan, with this process as the only worker."""
    config = plan.config
    with recognizing_gpu_faults():
        group = ProcessGroup(device=_choose_device(config.cluster.device, reporter))
        with computing(config.cluster.threads, config.train.kernels), torch.random.fork_rng([]), torch.enable_grad():
            return job(plan, group, LocalLoader(plan.sources), reporter)


def _choose_device(choice: str, reporter: Reporter) -> torch.device:
    """This process's device for `cluster.device`. The user is told if `auto` has to pass a GPU over."""
    if choice == "cuda":
        require_cuda("cluster.device is cuda, but this machine")
    elif choice == "auto" and (obstacle := cuda_obstacle()):
        choice = "cpu"
        if obstacle.has_card:
            text = f"Training on the CPU, as torch cannot use this machine's GPU. {obstacle.advice}"
            reporter.emit(NoteEvent(kind="note", text=text))
    return local_device(choice)


def execute_locally(job: WorkerJob, plan: Plan, driver: Driver) -> Any:
    """The Executor of `--local`: it prepares the data and runs the job in this process, without Ray."""
    with stopping_at_once("Stopped while preparing the data."):
        plan = prepare(plan, run_here)
    with driver.catching_signals(), caching(plan, cache_root(plan.config, one_machine=True)) as plan:
        return run_alone(job, plan, driver)


def show_notes(event: Event) -> None:
    """Print an event if it is a note. This is all the output of a driver that has no progress to show."""
    if event["kind"] == "note":
        say(event["text"])


def run_without_folder(job: WorkerJob, plan: Plan, execute: Executor) -> Any:
    """Run a job that writes nothing, such as those of `rayrec time` and `rayrec verify`."""
    return execute(job, plan, Driver(show_notes, has_folder=False))
