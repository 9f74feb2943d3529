"""Which of PaddleRec's models a job trains, and the settings of that model and its readers."""

import math
import os
import re
from typing import Any, NamedTuple

from rayrec.config.loading import read_settings
from rayrec.errors import UserError
from rayrec.settings import MAX_COLUMNS
from rayrec.storage import Location
from rayrec.upstream.importers.job import RUNTIME, Job
from rayrec.upstream.importers.paddlerec.schema import PACKAGE, Dataset, Document, HyperParameters


class StockModel(NamedTuple):
    """One of PaddleRec's own models, of which rayrec has a version."""

    title: str
    home: str  # under PaddleRec's models/
    keys: tuple[str, ...]  # of hyper_parameters, that only this model reads; it needs the first
    converters: tuple[str, ...]  # the files of its readers


TEST_CONVERTER = "evaluate_reader.py"
SRGNN = StockModel("SR-GNN", "recall/gnn", ("gnn_propogation_steps", "corpus_size"), ("reader.py", TEST_CONVERTER))
DNN = StockModel("DNN", "rank/dnn", ("fc_sizes", "sparse_inputs_slots", "dense_input_dim"), ("benchmark_reader.py",))
_KNOWN = "rayrec knows PaddleRec's SR-GNN (models/recall/gnn) and DNN (models/rank/dnn)"


def identify(document: Document, stock_code: bool) -> StockModel:
    """The stock model that a job trains. Nearly all are in a model.py, so its keys and folder must fit too."""
    given = document.hyper_parameters.model_dump(exclude_none=True)
    fitting = [model for model in (SRGNN, DNN) if given.keys() & model.keys]
    if len(fitting) != 1 or fitting[0].keys[0] not in given:
        raise UserError(
            f"hyper_parameters should have either {SRGNN.keys[0]} or {DNN.keys[0]}, and no key of the other model. "
            f"{_KNOWN}."
        )
    (model,) = fitting
    package = f"{PACKAGE}models.{model.home.replace('/', '.')}"
    if document.workspace.startswith(PACKAGE) and document.workspace != package:
        raise UserError(f"workspace is {document.workspace}, but hyper_parameters are those of {package}. {_KNOWN}.")
    for name, phase in document.phase.items():
        _check_is_stock(f"phase.{name}.model", phase.model, ("model.py",), model, stock_code)
    for name, dataset in document.dataset.items():
        if file := dataset.data_converter:
            _check_is_stock(f"dataset.{name}.data_converter", file, model.converters, model, stock_code)
    return model


def _check_is_stock(key: str, file: str, names: tuple[str, ...], model: StockModel, stock_code: bool) -> None:
    """Refuse a Python file that may be the user's own code, which the imported job would not run."""
    folder, name = os.path.split(os.path.normpath(file))
    home = re.search(r"(?:^|/)models/(\w+/\w+)$", folder)
    if name not in names or (home and home[1] != model.home):
        raise UserError(
            f"{key}: {file} is unknown. For {model.title}, rayrec stands in for {' and '.join(names)} of "
            f"models/{model.home}. Code of your own can become a plug-in: see docs/plugins.md."
        )
    if not home and not stock_code and Location.of(file).exists():
        raise UserError(
            f"{key}: {file} may be code of your own, which rayrec would not run. If it is an unchanged copy of "
            f"PaddleRec's models/{model.home}/{name}, add --stock-code."
        )


def reading_settings(model: StockModel, name: str, document: Document, job: Job) -> dict[str, Any]:
    """The settings that say how the dataset `name` is read: `task`, `data` and `features`."""
    dataset = document.dataset[name]
    hyper = document.hyper_parameters
    prefix = f"dataset.{name}."
    job.ignore(dataset, ["type"], RUNTIME, prefix)
    if model is SRGNN:
        if dataset.sparse_slots or dataset.dense_slots:
            raise UserError(f"dataset.{name} declares slots, but SR-GNN reads sessions.")
        features = {"layout": "sessions", "max_length": 1000, "max_items": hyper.sparse_feature_number - 1}
        return {"task": "session", "data": {"format": "text"}, "features": features}
    if dataset.sparse_slots:
        job.ignore(dataset, ["data_converter"], "declared slots are read without one, upstream or here", prefix)
        return {"data": {"format": "slot", "shuffle": False}, "features": _slot_features(dataset, hyper, prefix)}
    if not dataset.data_converter or dataset.dense_slots:
        raise UserError(
            f"dataset.{name} needs either sparse_slots or a data_converter, and dense_slots needs the first."
        )
    _check_widths(hyper, 26, 13, dataset.data_converter)
    features = read_settings("criteo-dnn", {"features.sparse.rows": hyper.sparse_feature_number})["features"]
    return {"data": {"format": "text", "separator": "\t", "quotes": False, "shuffle": False}, "features": features}


def _slot_features(dataset: Dataset, hyper: HyperParameters, prefix: str) -> dict[str, Any]:
    """The `features` section for a dataset's declared slots. The first sparse slot is the label."""
    label, *sparse = dataset.sparse_slots.split() or [""]
    dense = []
    width = 0
    for slot in dataset.dense_slots.split():
        match = re.fullmatch(r"([^:]+):(\d{1,9}|\[\d{1,9}(?:,\d{1,9}){0,31}])", slot)
        if not match or not 0 < (size := math.prod(map(int, re.findall(r"\d+", match[2])))) <= MAX_COLUMNS:
            raise UserError(
                f"{prefix}dense_slots: {slot:.80} should read name:13 or name:[2,3], "
                f"with at most {MAX_COLUMNS:,} values."
            )
        dense.append(f"{match[1]}[0..{size - 1}]")
        width += size
    _check_widths(hyper, len(sparse), width, prefix.rstrip("."))
    return {
        "label": label,
        "dense": {"columns": dense, "scale": "none"},
        "sparse": {"columns": sparse, "ids": "integer", "shared": True, "rows": hyper.sparse_feature_number},
    }


def _check_widths(hyper: HyperParameters, num_sparse: int, num_dense: int, source: str) -> None:
    """Refuse `hyper_parameters` that expect other numbers of inputs than `source` gives."""
    if hyper.sparse_inputs_slots not in (None, num_sparse + 1):
        raise UserError(
            f"sparse_inputs_slots is {hyper.sparse_inputs_slots}, but {source} gives {num_sparse + 1}, with the label."
        )
    if hyper.dense_input_dim not in (None, num_dense):
        raise UserError(f"dense_input_dim is {hyper.dense_input_dim}, but {source} gives {num_dense} dense values.")


def model_settings(model: StockModel, hyper: HyperParameters, batch_size: int, job: Job) -> dict[str, Any]:
    """The settings of the model, its optimizers and their schedule."""
    given = hyper.optimizer
    prefix = "hyper_parameters.optimizer."
    job.ignore(hyper, ["distributed_embedding"], RUNTIME, "hyper_parameters.")
    job.ignore(given, ["strategy"], RUNTIME, prefix)
    if "adam_lazy_mode" in given.model_fields_set and given.adam_lazy_mode != (model is DNN):
        raise UserError(f"{prefix}adam_lazy_mode: rayrec updates the DNN's table lazily, and SR-GNN's items in full.")
    optimizer = {"name": given.kind, "lr": given.learning_rate, "weight_decay": given.l2}
    settings: dict[str, Any]
    if model is SRGNN:
        settings = {"model": {"name": "srgnn", "dim": hyper.sparse_feature_dim, "steps": hyper.gnn_propogation_steps}}
    else:
        table = {"dim": hyper.sparse_feature_dim, "init_range": 1, "optimizer": optimizer}
        settings = {"model": {"name": "dnn", "mlp": hyper.fc_sizes}, "embeddings": table}
    return settings | {"optimizer": optimizer, "schedule": _schedule(hyper, batch_size, job)}


def _schedule(hyper: HyperParameters, batch_size: int, job: Job) -> dict[str, Any]:
    epochs = hyper.optimizer.decay_steps
    rate = hyper.optimizer.decay_rate
    if (epochs is None) != (rate is None):
        raise UserError("hyper_parameters.optimizer needs both decay_steps and decay_rate, or neither.")
    if epochs is None:
        job.ignore(hyper, ["corpus_size"], "it only times the decay, and there is none", "hyper_parameters.")
        return {}
    if hyper.corpus_size is None:
        return {"decay": "exponential", "factor": rate, "decay_epochs": epochs}
    steps = math.ceil(epochs * max(1, hyper.corpus_size // batch_size))
    return {"decay": "exponential", "factor": rate, "decay_steps": steps}
