"""Turning PaddleRec's runners and their phases into configs and commands."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rayrec.errors import UserError
from rayrec.storage import Location, absolute, absolute_output
from rayrec.upstream.importers.job import KEEP_EVERY_CHECKPOINT, RUNTIME, Command, Job, model_path
from rayrec.upstream.importers.paddlerec.models import (
    TEST_CONVERTER,
    StockModel,
    identify,
    model_settings,
    reading_settings,
)
from rayrec.upstream.importers.paddlerec.schema import Document, Phase, Runner, read_document

_FEED_AND_FETCH = ("save_inference_feed_varnames", "save_inference_fetch_varnames")
_PARAMETER_SERVER = ("server_num", "fleet_mode", "distribute_strategy")
_SAVING = [name for name in Runner.model_fields if name.startswith("save_") and name not in _FEED_AND_FETCH]
_MAX_COMMANDS = 20_000  # a runner may make one for each of its epochs
_EVAL_DECIDES = "rayrec eval scores on the CPUs that it is given, and prints once"


def import_paddlerec(path: Path, folder: Path, workspace: str | None = None, stock_code: bool = False) -> Job:
    """A job with a config for every runner. Its commands are those of the runners in `mode`, in that order."""
    document = read_document(path, workspace)
    job = Job("PaddleRec", folder)
    model = identify(document, stock_code)
    if workspace and not absolute(workspace).endswith(model.home):  # only data is there, so the code has not moved
        identify(read_document(path, None), stock_code)
    job.notes.append(f"rayrec runs its own version of PaddleRec's {model.title} (models/{model.home}) and its readers.")
    runners = _RunnerImporter(document, model, job)
    for name in dict.fromkeys(document.mode):
        runners.add(name, "")
    for name in [name for name in document.runner if name not in document.mode]:
        try:
            runners.add(name, f"mode does not name {name}")
        except UserError as error:  # upstream would never have looked at it
            job.notes.append(f"{name}, which mode does not name, is not imported: {error}")
    job.notes += [f"No runner reads dataset {name}." for name in document.dataset if name not in runners.datasets_read]
    return job


@dataclass
class _RunnerImporter:
    """Adds the runners of one document to a job."""

    document: Document
    model: StockModel
    job: Job
    datasets_read: set[str] = field(default_factory=set)

    def add(self, name: str, left_out: str) -> None:
        """Add a runner's config and commands. `left_out` is the reason why they are not to be run, if there is one."""
        if len(self.job.commands) > _MAX_COMMANDS:
            raise UserError(f"The runners before {name} make over {_MAX_COMMANDS:,} commands. Save fewer epochs.")
        runner = self.document.runner[name]
        self.job.ignore(runner, [*_FEED_AND_FETCH, *_PARAMETER_SERVER], RUNTIME, f"runner.{name}.")
        dump = runner.runner_result_dump_path and absolute_output(runner.runner_result_dump_path)
        if runner.kind == "infer":
            self._add_inference(name, runner, dump, left_out)
        else:
            self._add_training(name, runner, dump, left_out)

    def _add_training(self, name: str, runner: Runner, dump: str, left_out: str) -> None:
        phases = self._phases(name, runner)
        settings, inputs, batch_size = self._inputs(name, [phase.dataset_name for phase in phases.values()])
        workers = self._workers(name, runner)
        intervals = [interval for interval, path in _save_rules(runner) if interval > 0]
        settings |= model_settings(self.model, self.document.hyper_parameters, batch_size * workers, self.job) | {
            "data.train": inputs,
            "train": {
                "batch_size": batch_size * workers,
                "epochs": runner.epochs,
                "log_every": runner.print_interval,
                "init_from": self._models(name, runner)[-1] if runner.init_model_path else None,
            },
            "checkpoint": {
                "every_epochs": math.gcd(*intervals) or None,
                "every": runner.save_step_interval if runner.save_step_path and runner.save_step_interval > 0 else None,
            },
            **(KEEP_EVERY_CHECKPOINT if intervals or runner.save_step_path else {}),
            "cluster": {
                "workers": workers,
                "device": "cuda" if runner.device == "gpu" else "cpu",
                "threads": max(phase.thread_num for phase in phases.values()),
            },
            "run.dir": self._run_dir(name),
        }
        self.job.add_training(name, settings, dump, left_out)
        self._report_saving(name, runner)
        if runner.save_inference_path:
            self._add_exports(name, runner, left_out)

    def _report_saving(self, name: str, runner: Runner) -> None:
        """Report intervals that have no path to save to, and a path for steps that is not used."""
        for kind in ("checkpoint", "inference", "step"):
            if not getattr(runner, f"save_{kind}_path"):
                reason = f"save_{kind}_path is empty"
                self.job.ignore(runner, [f"save_{kind}_interval"], reason, f"runner.{name}.")
        if runner.save_checkpoint_path and runner.save_step_path:
            self.job.notes.append(
                f"{name} keeps the checkpoints of steps with those of epochs, in {self._run_dir(name)}."
            )

    def _add_exports(self, name: str, runner: Runner, left_out: str) -> None:
        """Add an `export` command for each epoch at which PaddleRec would save a model for inference."""
        if not (runner.save_inference_feed_varnames and runner.save_inference_fetch_varnames):
            left_out = left_out or "PaddleRec exports nothing without feed and fetch names"
        for epoch in _saved_epochs(runner, runner.save_inference_interval):
            file = Location.of(absolute_output(runner.save_inference_path)) / f"{epoch}/model.onnx"
            words = ["export", self._checkpoint(name, epoch), "-o", str(file)]
            self.job.commands.append(Command(words, left_out=left_out))

    def _add_inference(self, name: str, runner: Runner, dump: str, left_out: str) -> None:
        if not runner.init_model_path:
            raise UserError(f"runner.{name}.init_model_path is empty, so there is no model to score with.")
        phases = self._phases(name, runner)
        datasets = [phase.dataset_name for phase in phases.values()] or self._test_datasets()
        if not runner.phases and not self._test_datasets():
            self.job.notes.append(f"{name} names no phases and there is no test dataset, so it scores them all.")
        settings, inputs, batch_size = self._inputs(name, datasets)
        scoring = {"data": settings["data"], "eval.batch_size": batch_size}
        self.job.add_evaluation(name, scoring, self._models(name, runner), inputs, dump, left_out)
        self.job.ignore(runner, ["epochs", "worker_num", *_SAVING], "only training reads it", f"runner.{name}.")
        self.job.ignore(runner, ["device", "selected_gpus", "print_interval"], _EVAL_DECIDES, f"runner.{name}.")
        for phase in phases:
            self.job.ignore(phases[phase], ["thread_num"], _EVAL_DECIDES, f"phase.{phase}.")

    def _phases(self, name: str, runner: Runner) -> dict[str, Phase]:
        """The phases that a runner goes through.

        Upstream's default is all of them, which trains on test data and scores training data. Here a runner that names
        none gets those that suit its class.
        """
        phases = self.document.phase
        tests = self._test_datasets()
        if runner.phases or not tests:
            return {key: phase for key, phase in phases.items() if key in (runner.phases or phases)}
        scores = runner.kind == "infer"
        chosen = {key: phase for key, phase in phases.items() if (phase.dataset_name in tests) == scores}
        if not chosen and not scores:
            raise UserError(f"runner.{name} would train on the test data, {tests[0]}. If it should, name its phases.")
        if chosen != phases:
            does = "scores only" if scores else "does not train on"
            self.job.notes.append(f"{name} names no phases. Unlike in PaddleRec, it {does} {', '.join(tests)}.")
        return chosen

    def _test_datasets(self) -> list[str]:
        """The datasets that hold test rows, to judge by their names, their readers and the runners that use them."""
        phases = self.document.phase
        runners = self.document.runner.values()
        uses = {(phases[phase].dataset_name, runner.kind == "infer") for runner in runners for phase in runner.phases}
        only_scored = {name for name, _ in uses if (name, False) not in uses}
        if only_scored == {phase.dataset_name for phase in phases.values()}:  # then they are the training data too
            only_scored = set()
        return [
            name
            for name, dataset in self.document.dataset.items()
            if name in {"dataset_infer", *only_scored} or Path(dataset.data_converter).name == TEST_CONVERTER
        ]

    def _inputs(self, runner: str, names: list[str]) -> tuple[dict[str, Any], list[str], int]:
        """How the datasets are read, their paths, and their batch size."""
        self.datasets_read.update(names)
        datasets = [self.document.dataset[name] for name in names]
        layouts = [reading_settings(self.model, name, self.document, self.job) for name in names]
        if any(layout != layouts[0] for layout in layouts) or len({dataset.batch_size for dataset in datasets}) > 1:
            raise UserError(
                f"runner.{runner} reads {', '.join(names)}, which differ in batch size or layout. Give each a runner."
            )
        return layouts[0], [absolute(dataset.data_path) for dataset in datasets], datasets[0].batch_size

    def _workers(self, name: str, runner: Runner) -> int:
        """The number of workers. Each has a batch of the dataset's size."""
        prefix = f"runner.{name}."
        gpus = [gpu for gpu in runner.selected_gpus.split(",") if gpu.strip()]
        if runner.device == "cpu":
            self.job.ignore(runner, ["selected_gpus"], "device is cpu", prefix)
        elif gpus:
            self.job.notes.append(f"{name} takes any {len(gpus)} GPUs. Choose them with CUDA_VISIBLE_DEVICES.")
        if runner.kind == "train":
            self.job.ignore(runner, ["worker_num"], "only the cluster classes have workers", prefix)
        per_machine = len(gpus) if runner.device == "gpu" and gpus else 1
        if runner.kind == "local_cluster_train":
            return max(runner.worker_num, per_machine)
        if runner.kind == "cluster_train":
            return runner.worker_num * per_machine
        return per_machine

    def _models(self, name: str, runner: Runner) -> list[str]:
        """What `init_model_path` stands for: all the saved epochs of another runner, one of them, or any model."""
        key = f"runner.{name}.init_model_path"
        wanted = Location.of(absolute_output(runner.init_model_path))
        mode = self.document.mode
        latest_first = [*reversed(mode[: mode.index(name)] if name in mode else mode), *self.document.runner]
        for source in dict.fromkeys(latest_first):
            other = self.document.runner[source]
            if source == name or other.kind == "infer":
                continue
            for interval, path in _save_rules(other):
                saved = _saved_epochs(other, interval)
                folder = Location.of(absolute_output(path))
                if wanted == folder:
                    return [self._checkpoint(source, epoch) for epoch in saved]
                if wanted.parent == folder and wanted.name.isdecimal():
                    if int(wanted.name) not in saved:
                        raise UserError(f"{key}: {source} does not save epoch {wanted.name}. It saves {saved!s:.80}.")
                    return [self._checkpoint(source, int(wanted.name))]
        return [model_path(runner.init_model_path, key)]

    def _run_dir(self, name: str) -> str:
        runner = self.document.runner[name]
        return self.job.run_dir(name, runner.save_checkpoint_path or runner.save_step_path)

    def _checkpoint(self, runner: str, epoch: int) -> str:
        """The path of a runner's checkpoint after `epoch`, which PaddleRec counts from 0."""
        return str(Location.of(self._run_dir(runner)) / f"checkpoints/epoch-{epoch + 1}")


def _save_rules(runner: Runner) -> list[tuple[int, str]]:
    """The interval in epochs and the path of a runner's checkpoints and of its exports, where it has a path."""
    both = [
        (runner.save_checkpoint_interval, runner.save_checkpoint_path),
        (runner.save_inference_interval, runner.save_inference_path),
    ]
    return [(interval, path) for interval, path in both if path]


def _saved_epochs(runner: Runner, interval: int) -> list[int]:
    """The epochs, from 0, after which PaddleRec saves. The last is always among them."""
    last = runner.epochs - 1
    if interval <= 0:
        return [last]
    return [*range(interval - 1, last, interval), last]
