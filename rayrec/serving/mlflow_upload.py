"""Logging the kept model of a finished run or sweep to MLflow, whose registry can then version, load and serve it."""

import tempfile
from pathlib import Path
from typing import Any

from rayrec.config.schema import RunConfig
from rayrec.serving.sighting import Sighting, look_at
from rayrec.storage import Location
from rayrec.training import status
from rayrec.training.tracking import RUN_ID_FILE, import_mlflow, tracking_uri, without_secrets

_NAME = "model"
_DIGEST_TAG = "rayrec.digest"


def upload_model(run: RunConfig) -> None:
    """Log the model in `run.dir` under that folder's MLflow run. A failure is reported, and does not fail the run."""
    assert run.dir
    folder = Location.of(run.dir)
    if not (folder / RUN_ID_FILE).exists():  # MLflow was never reached, and the user has been told
        return
    status.waiting_for("Logging the model to MLflow")
    try:
        client = import_mlflow().MlflowClient(tracking_uri(run))
        model_id = _upload_once(client, (folder / RUN_ID_FILE).read_json()["run_id"], look_at(folder))
    except Exception as error:  # whatever a store or its driver raises, the run folder has the model
        status.say(f"MLflow did not take the model: {without_secrets(error)}")
        status.say("Repeat the command with the same run.dir to send it again.")
    else:
        status.say(f"The model in MLflow: models:/{model_id}")


def _upload_once(client: Any, run_id: str, sighting: Sighting) -> str:
    """The id of the run's logged model with these files. An upload that an earlier command began is finished."""
    from mlflow.entities import LoggedModelOutput, LoggedModelStatus

    from rayrec.serving.mlflow_flavor import save_model

    run = client.get_run(run_id)
    earlier = [client.get_logged_model(output.model_id) for output in run.outputs.model_outputs]
    logged = next((model for model in earlier if model.tags.get(_DIGEST_TAG) == sighting.identity), None)
    if logged is None:
        logged = client.create_logged_model(run.info.experiment_id, _NAME, run_id, {_DIGEST_TAG: sighting.identity})
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, sighting.snapshot.state["step"])])
    if logged.status != LoggedModelStatus.READY:
        with tempfile.TemporaryDirectory(prefix="rayrec-") as scratch:
            save_model(sighting, Path(scratch), run_id, logged.model_id)
            client.log_model_artifacts(logged.model_id, scratch)
        client.finalize_logged_model(logged.model_id, LoggedModelStatus.READY)
    return logged.model_id
