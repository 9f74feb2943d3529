"""Logging a run to MLflow. A thread does all the talking, so a slow or absent server never holds training up."""

import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from rayrec.checkpoints.history import Line, read_lines
from rayrec.config.loading import flatten
from rayrec.config.schema import RunConfig
from rayrec.errors import Interrupted, UserError, import_extra
from rayrec.storage import Location
from rayrec.training.monitor import say

_RECORD = "mlflow.json"
_PAUSE_SECONDS, _PATIENCE_SECONDS = 5, 30
_LONGEST_VALUE = 5000
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}
_PROMPT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}  # the thread retries


@contextmanager
def tracked(run: RunConfig, settings: Mapping[str, Any], resumed: bool) -> Iterator["Tracker | None"]:
    """A run or a sweep, whose folder this process holds. None unless `run.mlflow` is set."""
    if not run.mlflow:
        yield None
        return
    tracker, status = Tracker(run, settings, resumed), "FAILED"
    try:
        yield tracker
        status = "FINISHED"
    except (Interrupted, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        tracker.end(status)


class Tracker:
    def __init__(self, run: RunConfig, settings: Mapping[str, Any], resumed: bool) -> None:
        assert run.dir
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") if run.mlflow == "env" else run.mlflow
        if not self._uri:
            raise UserError("run.mlflow is env, but MLFLOW_TRACKING_URI is not set.")
        os.environ.update(_PROMPT | dict(os.environ) | _QUIET)
        self._mlflow, self._experiment = import_extra("mlflow", "mlflow"), run.mlflow_experiment
        self._folder, self._settings = Location.of(run.dir), settings
        if not resumed:
            (self._folder / _RECORD).delete()
        # An earlier start may have failed to send some of its lines.
        earlier = read_lines(self._folder / "metrics.jsonl") if resumed else []
        self._waiting = deque(point for line in earlier for point in _points(line))
        self._sent: set[tuple[str, int]] = set()  # the sections and steps that MLflow has from earlier starts
        self._client: Any = None
        self._run_id, self._status, self._failing = "", "", False
        self._ending, self._tried = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="rayrec-mlflow", daemon=True)
        self._thread.start()

    def wait_until_open(self) -> None:
        self._tried.wait(_PATIENCE_SECONDS)

    def add_line(self, line: Line) -> None:
        self._waiting.extend(_points(line))

    def add_result(self, result: Mapping[str, Any]) -> None:
        """The kept model's metrics go under their bare names."""
        values = result["metrics"] | {f"test/{name}": value for name, value in result.get("test_metrics", {}).items()}
        self._waiting.extend(_named(values, result["steps"]))

    def end(self, status: str) -> None:
        self._status = status
        self._ending.set()
        self._thread.join(_PAUSE_SECONDS if self._failing else _PATIENCE_SECONDS)
        if self._failing or self._thread.is_alive():
            say("MLflow lacks some of this run. Repeat the command with the same run.dir to send the rest.")

    def _keep_sending(self) -> None:
        while True:
            status = self._status
            try:
                self._send(status)
                self._failing = False
            except Exception as error:  # whatever a store or its driver raises, training goes on
                if not self._failing:
                    reason = re.sub(r"(?<=://)\S*@|\?\S*", "", str(error).partition("\n")[0])[:200]
                    say(f"MLflow cannot be written to, and the run goes on without it: {reason}")
                self._failing = True
            self._tried.set()
            if status:
                return
            self._ending.wait(_PAUSE_SECONDS)

    def _send(self, status: str) -> None:
        if not self._run_id:
            self._open()
        while points := [self._waiting[at] for at in range(min(1000, len(self._waiting)))]:
            new = [
                self._mlflow.entities.Metric(name, value, when, step)
                for name, value, when, step in points
                if (name.partition("/")[0], step) not in self._sent
            ]
            self._client.log_batch(self._run_id, metrics=new)
            for _ in points:
                self._waiting.popleft()
        if status:
            self._client.set_terminated(self._run_id, status)

    def _open(self) -> None:
        client = self._client = self._mlflow.MlflowClient(self._uri)
        run = self._recorded_run(self._folder) or self._new_run()
        run_id, known, entities = run.info.run_id, run.data.params, self._mlflow.entities
        client.update_run(run_id, "RUNNING")
        values = ((_as_name(key), _as_text(value)) for key, value in flatten(self._settings))
        changed = ((key, text) for key, text in values if known.get(key) != text)
        while some := list(islice(changed, 100)):  # a parameter cannot change, so its new value becomes a tag
            params = [entities.Param(key, text) for key, text in some if key not in known]
            tags = [entities.RunTag(f"resumed_with.{key}", text) for key, text in some if key in known]
            client.log_batch(run_id, params=params, tags=tags)
        for section in ("train", "valid"):
            self._sent |= {(section, point.step) for point in client.get_metric_history(run_id, f"{section}/epoch")}
        self._run_id = run_id

    def _recorded_run(self, folder: Location) -> Any:
        try:
            run = self._client.get_run((folder / _RECORD).read_json()["run_id"])
        except (FileNotFoundError, ValueError, KeyError):
            return None
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        client, tags = self._client, {"rayrec.run_dir": str(self._folder)}
        if client.get_experiment_by_name(self._experiment) is None:
            with suppress(self._mlflow.MlflowException):  # another run made it meanwhile
                client.create_experiment(self._experiment)
        if (self._folder / "trial.json").exists() and (sweep := self._recorded_run(self._folder.parent.parent)):
            tags["mlflow.parentRunId"] = sweep.info.run_id
        if (experiment := client.get_experiment_by_name(self._experiment)) is None:
            raise UserError(f"the experiment {self._experiment} cannot be made")
        run = client.create_run(experiment.experiment_id, tags=tags, run_name=self._folder.name)
        (self._folder / _RECORD).write_json({"run_id": run.info.run_id})
        return run


def _points(line: Line) -> list[tuple[str, float, int, int]]:
    section = "train" if "loss" in line else "valid"
    return _named({f"{section}/{name}": value for name, value in line.items() if name != "step"}, line["step"])


def _named(values: Mapping[str, Any], step: int) -> list[tuple[str, float, int, int]]:
    now = int(time.time() * 1000)
    return [(_as_name(name), value, now, step) for name, value in values.items() if value is not None]


def _as_name(key: str) -> str:
    """In the characters that MLflow allows."""
    return re.sub(r"[^\w\-. /]", "_", key.replace("@", "_at_"))[:230]


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
