"""Logging a run to MLflow. A thread does all the talking, so a slow or absent server never holds training up.

MLflow's own asynchronous logging cannot stand in for that thread. It creates and ends a run synchronously, drops a
batch that fails rather than send it again, and waits for its queue without limit when the program exits.
"""

import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rayrec.checkpoints.history import Line, read_lines
from rayrec.config.loading import flatten
from rayrec.config.schema import RunConfig
from rayrec.errors import Interrupted, UserError, import_extra
from rayrec.storage import Location
from rayrec.training.monitor import say

RUN_ID_FILE = "mlflow.json"
_SEND_EVERY_SECONDS = 5
_LONGEST_WAIT_SECONDS = 30
# Within MLflow's limits.
_METRICS_PER_BATCH = 1000
_PARAMS_PER_BATCH = 100
_LONGEST_NAME = 230
_LONGEST_VALUE = 5000
_FORCED_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
# Requests fail promptly, since the thread tries again by itself.
_DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class _MetricPoint(NamedTuple):
    """The arguments of MLflow's Metric."""

    name: str
    value: float
    milliseconds: int
    step: int


def tracking_uri(run: RunConfig) -> str:
    """The URI that `run.mlflow` stands for."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") if run.mlflow == "env" else run.mlflow
    if not uri:
        raise UserError("run.mlflow is env, but MLFLOW_TRACKING_URI is not set.")
    return uri


def import_mlflow() -> Any:
    """The mlflow module, with its telemetry off."""
    os.environ.update(_DEFAULT_ENVIRONMENT | dict(os.environ) | _FORCED_ENVIRONMENT)
    return import_extra("mlflow", "mlflow")


@contextmanager
def tracked(run: RunConfig, settings: Mapping[str, Any], resumed: bool) -> Iterator["Tracker | None"]:
    """Track a run or a sweep, whose folder this process holds. Yields None unless `run.mlflow` is set."""
    if not run.mlflow:
        yield None
        return
    tracker = Tracker(run, settings, resumed)
    status = "FAILED"
    try:
        yield tracker
        status = "FINISHED"
    except (Interrupted, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        tracker.end(status)


class Tracker:
    """Queues a run's metrics, and sends them to MLflow from a thread that outlasts failures of the server."""

    def __init__(self, run: RunConfig, settings: Mapping[str, Any], resumed: bool) -> None:
        assert run.dir
        folder = Location.of(run.dir)
        self._run = _MlflowRun(tracking_uri(run), run.mlflow_experiment, folder, settings)
        self._queue: deque[_MetricPoint] = deque()
        if resumed:  # an earlier start may have failed to send some of its lines
            for line in read_lines(folder / "metrics.jsonl"):
                self.add_line(line)
        else:
            (folder / RUN_ID_FILE).delete()
        self._final_status: str | None = None
        self._failing = False
        self._ending = threading.Event()
        self._tried_once = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="rayrec-mlflow", daemon=True)
        self._thread.start()

    def wait_until_open(self) -> None:
        """Wait, for a limited time, until the run exists in MLflow or the first try to create it has failed."""
        self._tried_once.wait(_LONGEST_WAIT_SECONDS)

    def add_line(self, line: Line) -> None:
        """Queue a line of metrics.jsonl, under `train/` or `valid/`."""
        section = "train" if "loss" in line else "valid"
        self._add({f"{section}/{name}": value for name, value in line.items() if name != "step"}, line["step"])

    def add_result(self, result: Mapping[str, Any]) -> None:
        """Queue the kept model's metrics: those of validation under their bare names, and the others under `test/`."""
        test_metrics = {f"test/{name}": value for name, value in result.get("test_metrics", {}).items()}
        self._add(result["metrics"] | test_metrics, result["steps"])

    def end(self, status: str) -> None:
        """Send what is left and the run's final status, waiting only for a limited time."""
        self._final_status = status
        self._ending.set()
        self._thread.join(_SEND_EVERY_SECONDS if self._failing else _LONGEST_WAIT_SECONDS)
        if self._failing or self._thread.is_alive():
            say("MLflow lacks some of this run. Repeat the command with the same run.dir to send the rest.")

    def _add(self, values: Mapping[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            if value is not None:
                self._queue.append(_MetricPoint(_as_name(name), value, now, step))

    def _keep_sending(self) -> None:
        while True:
            final_status = self._final_status  # read first, so that all that was queued before the end is sent
            try:
                self._send(final_status)
                self._failing = False
            except Exception as error:  # whatever a store or its driver raises, training goes on
                if not self._failing:
                    say(f"MLflow cannot be written to, and the run goes on without it: {without_secrets(error)}")
                self._failing = True
            self._tried_once.set()
            if final_status:
                return
            self._ending.wait(_SEND_EVERY_SECONDS)

    def _send(self, final_status: str | None) -> None:
        """Empty the queue. A point leaves it only once MLflow has taken it."""
        if not self._run.is_open:
            self._run.open()
        while count := min(_METRICS_PER_BATCH, len(self._queue)):
            self._run.log([self._queue[index] for index in range(count)])
            for _ in range(count):
                self._queue.popleft()
        if final_status:
            self._run.close(final_status)


class _MlflowRun:
    """The run in MLflow that belongs to a run folder. Every method but the constructor may block or raise."""

    def __init__(self, uri: str, experiment: str, folder: Location, settings: Mapping[str, Any]) -> None:
        self._mlflow = import_mlflow()
        self._uri = uri
        self._experiment = experiment
        self._folder = folder
        self._settings = settings
        self._client: Any = None
        self._run_id: str | None = None
        self._logged_before: set[tuple[str, int]] = set()  # the sections and steps that earlier starts have sent

    @property
    def is_open(self) -> bool:
        return self._run_id is not None

    def open(self) -> None:
        """Take up the run that the folder names, or create one, and log the config to it."""
        self._client = self._mlflow.MlflowClient(self._uri)
        run = self._recorded_run(self._folder) or self._new_run()
        run_id = run.info.run_id
        self._client.update_run(run_id, "RUNNING")
        self._log_settings(run_id, run.data.params)
        for section in ("train", "valid"):
            history = self._client.get_metric_history(run_id, f"{section}/epoch")
            self._logged_before |= {(section, point.step) for point in history}
        self._run_id = run_id

    def log(self, points: Sequence[_MetricPoint]) -> None:
        """Log the points that no earlier start has."""
        new = [point for point in points if (point.name.partition("/")[0], point.step) not in self._logged_before]
        self._client.log_batch(self._run_id, metrics=[self._mlflow.entities.Metric(*point) for point in new])

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run_id, status)

    def _log_settings(self, run_id: str, known: Mapping[str, str]) -> None:
        """Log each config key as a parameter. A parameter cannot change, so the new value of a known one is a tag."""
        entities = self._mlflow.entities
        values = ((_as_name(key), _as_text(value)) for key, value in flatten(self._settings))
        changed = ((key, text) for key, text in values if known.get(key) != text)
        while batch := list(islice(changed, _PARAMS_PER_BATCH)):
            params = [entities.Param(key, text) for key, text in batch if key not in known]
            tags = [entities.RunTag(f"resumed_with.{key}", text) for key, text in batch if key in known]
            self._client.log_batch(run_id, params=params, tags=tags)

    def _recorded_run(self, folder: Location) -> Any:
        """The run whose id `folder` holds. None if it holds none, or if that run has been deleted."""
        try:
            run = self._client.get_run((folder / RUN_ID_FILE).read_json()["run_id"])
        except (FileNotFoundError, ValueError, KeyError):
            return None
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        """Create a run, under its sweep's if it is a trial, and record its id in the folder."""
        client = self._client
        if client.get_experiment_by_name(self._experiment) is None:
            with suppress(self._mlflow.MlflowException):  # another run made it meanwhile
                client.create_experiment(self._experiment, _artifact_folder(self._uri))
        tags = {"rayrec.run_dir": str(self._folder)}
        if (self._folder / "trial.json").exists() and (sweep := self._recorded_run(self._folder.parent.parent)):
            tags["mlflow.parentRunId"] = sweep.info.run_id
        if (experiment := client.get_experiment_by_name(self._experiment)) is None:
            raise UserError(f"the experiment {self._experiment} cannot be made")
        run = client.create_run(experiment.experiment_id, tags=tags, run_name=self._folder.name)
        (self._folder / RUN_ID_FILE).write_json({"run_id": run.info.run_id})
        return run


def _artifact_folder(uri: str) -> str | None:
    """Where a new experiment keeps its models: beside a SQLite file, and otherwise where MLflow chooses.

    MLflow would choose the working directory, which Ray deletes after a job.
    """
    match = re.match(r"sqlite:///([^?]+)", uri)
    return str(Path(match[1]).absolute().with_name("mlruns")) if match else None


def without_secrets(error: Exception) -> str:
    """The start of an error's message, without the credentials and the options of any URI in it."""
    first_line = str(error).partition("\n")[0]
    return re.sub(r"(?<=://)\S*@|\?\S*", "", first_line)[:200]


def _as_name(key: str) -> str:
    """A key in the characters that MLflow allows in a name."""
    return re.sub(r"[^\w\-. /]", "_", key.replace("@", "_at_"))[:_LONGEST_NAME]


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
