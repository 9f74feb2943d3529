"""A trained model in MLflow's format: the model's own files under `model/`, beside an `MLmodel` that names this module.

Logged models hold the name of this module, so it cannot move. Nothing in them is pickled.
"""

import shutil
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.errors import UserError
from rayrec.inference.load import open_model
from rayrec.inference.model import Model
from rayrec.serving.sighting import Sighting
from rayrec.tasks.catalogue.recommender import DEFAULT_TOP_K

_DEFAULT_MODEL_CONFIG = {"device": "cpu", "code": [], "overrides": []}
"""The arguments of `rayrec.load`, which a caller of MLflow's `load_model` may change in `model_config`."""


def save_model(sighting: Sighting, folder: Path, run_id: str, model_id: str) -> None:
    """Write a model to the new `folder`, in order to upload it. Local files are linked to, and not copied."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # which would put a row of the user's data in MLflow
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            mlflow_model=MlflowModel(run_id=run_id, model_id=model_id),
            signature=_signature(sighting.snapshot),
            model_config=_DEFAULT_MODEL_CONFIG,
            pip_requirements=[f"rayrec[index,text]=={version('rayrec')}", f"mlflow-skinny=={mlflow.__version__}"],
        )
    (folder / "model").mkdir()
    for name in sighting.files:
        source, target = sighting.snapshot.folder / name, folder / "model" / name
        if source.is_local:
            target.symlink_to(source.path)
        else:
            with source.open() as original, target.open("wb") as copy:
                shutil.copyfileobj(original, copy)


def _signature(snapshot: Snapshot) -> ModelSignature:
    """The model's columns, without types, so that MLflow takes an id as a number or as text, and converts neither."""
    task = snapshot.build_task()
    optional = {*snapshot.config.data.optional_columns, *task.inputs.optional_columns}
    is_required: dict[str, bool] = {}
    for name in task.inputs.encoder("predict").columns:
        is_required[name] = name not in optional and "." not in name
        parts = name.split(".")
        for length in range(1, len(parts)):  # MLflow drops undeclared columns, and user.id may come within user
            is_required.setdefault(".".join(parts[:length]), False)
    inputs = Schema([ColSpec(AnyType(), name, required) for name, required in is_required.items()])
    outputs = Schema([ColSpec(AnyType())])
    if not task.recommends:
        return ModelSignature(inputs, outputs)
    options = [ParamSpec("top_k", "long", DEFAULT_TOP_K), ParamSpec("exclude_seen", "boolean", False)]
    return ModelSignature(inputs, outputs, ParamSchema(options))


class FrameScorer:
    """What MLflow calls to score: `predict` from a pandas frame to a pandas frame."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, frame: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        try:
            return self._model.predict(frame, **(params or {})).to_pandas()
        except UserError as error:  # MLflow's server shows its caller the message of no other kind of error
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from None

    def get_raw_model(self) -> Model:
        """The model itself, for MLflow's method of the same name."""
        return self._model


def _load_pyfunc(folder: str, model_config: Mapping[str, Any]) -> FrameScorer:
    """MLflow calls this to load a logged model."""
    model = Model(open_model(folder, model_config["overrides"], model_config["code"]), model_config["device"])
    model.open_index()
    return FrameScorer(model)
