"""The Python calls that use a trained model. The commands of the same names call these."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeAlias

from rayrec.api.inputs import Data, Name, Names, as_inputs, with_frames_stored
from rayrec.api.runners import runner
from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.api.model import LoadedModel
    from rayrec.checkpoints.snapshot import Snapshot
    from rayrec.config.loading import Overrides
    from rayrec.inference.compare import ComparisonResult
    from rayrec.inference.drift import DriftResult
    from rayrec.inference.evaluate import EvaluationResult
    from rayrec.inference.index.stored import IndexReport
    from rayrec.inference.item_lists import Items
    from rayrec.inference.model import Model
    from rayrec.inference.predict import PredictionResult

ModelSource: TypeAlias = "Name | Model"
"""A run folder, its `model/` or one of its checkpoints, or a model that was loaded from one."""
IMPORTANCE_ROWS = 250_000


def load(
    model: Name, device: str = "auto", *, code: Names = (), overrides: Overrides = (), mmap: bool | None = None
) -> LoadedModel:
    """Open a run folder, its `model/` or one of its checkpoints for scoring.

    `device` is `cpu`, `cuda`, or `auto` for a GPU if there is one. `code` names the files or modules of your own that
    the model needs. `mmap` says whether tables stay in their files. By default they do, where they are large and on a
    local disk.
    """
    from rayrec.api.model import LoadedModel

    loaded = LoadedModel(_open(model, overrides, code), device, mmap)
    loaded.open_index()  # now, so that the model no longer needs its folder and the first query is quick
    return loaded


def evaluate(
    model: ModelSource,
    data: Data,
    *,
    group: str | None = None,
    weight: str | None = None,
    by: str | Sequence[str] = (),
    importance: bool = False,
    importance_rows: int = IMPORTANCE_ROWS,
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
    local: bool = False,
    address: str | None = None,
) -> EvaluationResult:
    """Measure a model on labelled rows, and return what `rayrec eval --json` prints.

    `group` adds the AUC within that column's values, and `by` the metrics for each value of those columns. `weight`
    names a column in place of `features.weight`. `importance` adds each feature's permutation loss on a sample of
    `importance_rows`. The work runs on the Ray cluster at `address`, or with `local` in this process.
    """
    from rayrec.inference.evaluate import evaluate_files
    from rayrec.inference.kept_columns import column_names

    if importance and importance_rows < 2:
        raise UserError("importance_rows should be at least 2.")
    snapshot = _open(model, overrides, code)
    run = runner(local, address, snapshot, device)
    sampled = importance_rows if importance else 0
    with as_inputs(data) as names:
        data_config = snapshot.config.data
        return evaluate_files(snapshot, names, data_config, run, group, column_names(by), sampled, weight, device)


def predict(
    model: ModelSource,
    data: Data,
    out: Name,
    *,
    keep: str | Sequence[str] = (),
    top_k: int | None = None,
    exclude_seen: bool = False,
    allow_items: Name | Items | None = None,
    exclude_items: Name | Items | None = None,
    exact: bool = False,
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
    local: bool = False,
    address: str | None = None,
) -> PredictionResult:
    """Write a prediction for each row of `data` to `out`, and return the number of `rows` and the `output`'s name.

    `out` is a .parquet, .csv or .txt file, or a folder of Parquet parts. `keep` names input columns to copy, and `*`
    stands for all. The options from `top_k` to `exact` are for models that recommend items, and are those of
    `Model.predict`, except that a list of items may also be a file. The rest is as for `evaluate`.
    """
    from rayrec.inference.kept_columns import column_names
    from rayrec.inference.predict import ItemLists, predict_files
    from rayrec.tasks.base import PredictOptions

    snapshot = _without_training_filter(_open(model, overrides, code), overrides, code)
    run = runner(local, address, snapshot, device)
    options = PredictOptions(top_k, exclude_seen, exact=exact)
    lists = ItemLists(allow_items, exclude_items)
    with as_inputs(data) as names:
        return predict_files(snapshot, names, os.fspath(out), column_names(keep), options, run, device, lists)


def embed(
    model: ModelSource,
    data: Data = None,
    out: Name | None = None,
    *,
    items: bool = False,
    keep: str | Sequence[str] = (),
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
    local: bool = False,
    address: str | None = None,
) -> PredictionResult:
    """Write a vector for each session or user of `data` to `out`, or with `items` one for each of the model's items.

    With both, each row of `data` describes an item, which may be new. `out` is a .parquet file or a folder of parts.
    The rest is as for `predict`.
    """
    from rayrec.inference.embed import embed_catalogue, embed_files
    from rayrec.inference.kept_columns import column_names
    from rayrec.inference.model import check_what_to_embed

    if out is None:
        raise UserError("Name the file to write, as in out='vectors.parquet'. For a table, use a loaded model's embed.")
    check_what_to_embed(data is not None, items, column_names(keep))
    snapshot = _without_training_filter(_open(model, overrides, code), overrides, code)
    if data is None:
        return embed_catalogue(snapshot, os.fspath(out), device)
    run = runner(local, address, snapshot, device)
    with as_inputs(data) as names:
        return embed_files(snapshot, names, os.fspath(out), column_names(keep), items, run, device)


def index(model: ModelSource, data: Data = None, *, code: Names = (), overrides: Overrides = ()) -> IndexReport:
    """Build the approximate index of a model's items, store it with the model, and return what was measured.

    Its recall is measured on the sessions or users of `data`, by default on those of the model's run. Training does
    this by itself where faiss is installed.
    """
    from rayrec.inference.index.building import build_index

    snapshot = _open(model, overrides, code)
    if data is None:
        return build_index(snapshot)
    with as_inputs(data) as names:
        return build_index(_without_training_filter(snapshot, overrides, code), names)


def compare(
    a: ModelSource,
    b: ModelSource,
    data: Data,
    *,
    group: str | None = None,
    metric: str | Sequence[str] | None = None,
    weight: str | None = None,
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
    local: bool = False,
    address: str | None = None,
) -> ComparisonResult:
    """Judge model `b` against `a` on `data`, and return what `rayrec compare --json` prints.

    Its `verdict` is `worse` where `--gate` would stop `b`. `metric` names the metrics that give it; by default they
    are those of the ranking and of the probabilities. The rest is as for `evaluate`.
    """
    from rayrec.inference.compare import compare_files
    from rayrec.settings import as_list

    first, second = (_open(model, overrides, code) for model in (a, b))
    run_a, run_b = (runner(local, address, snapshot, device) for snapshot in (first, second))
    metrics = list(map(str, as_list(metric or ())))
    with as_inputs(data) as names:
        return compare_files(first, second, names, group, metrics, run_a, run_b, weight, device)


def drift(
    model: ModelSource,
    data: Data,
    *,
    ignore: str | Sequence[str] = (),
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
    local: bool = False,
    address: str | None = None,
) -> DriftResult:
    """Compare `data` with the profile that training stored, and return what `rayrec drift --json` prints.

    It has `drifted` where `--gate` would stop. The features and scores that `ignore` names are measured, but get no
    flag. The rest is as for `evaluate`.
    """
    from rayrec.inference.drift import drift_of_files
    from rayrec.inference.kept_columns import column_names

    snapshot = _without_training_filter(_open(model, overrides, code), overrides, code)
    with as_inputs(data) as names:
        return drift_of_files(snapshot, names, column_names(ignore), runner(local, address, snapshot), device)


def export(
    model: ModelSource, out: Name, *, top_k: int | None = None, code: Names = (), overrides: Overrides = ()
) -> list[str]:
    """Write a model to the .onnx file `out`, after checking it in onnxruntime. Returns the files, the graph's first."""
    from rayrec.inference.export import export_model

    return list(map(str, export_model(_open(model, overrides, code), os.fspath(out), top_k)))


def _without_training_filter(snapshot: Snapshot, overrides: Overrides, code: Names) -> Snapshot:
    """The model with no `data.where` but the caller's own. Otherwise an output would not line up with its input."""
    keys = [overrides] if isinstance(overrides, str) else overrides
    if not snapshot.config.data.where or any(key.partition("=")[0] == "data.where" for key in keys):
        return snapshot
    from rayrec.inference.load import open_model

    return open_model(snapshot, {"data.where": None}, code)


def _open(model: ModelSource, overrides: Overrides, code: Names) -> Snapshot:
    """The stored model. A frame among the overrides, such as a side table, is read into it."""
    from rayrec.inference.load import open_model
    from rayrec.inference.model import Model

    if not isinstance(model, str | os.PathLike | Model):
        raise UserError(
            f'Give the model as its folder, such as result["run_dir"], or loaded; not as a {type(model).__name__}.'
        )
    with ExitStack() as stack:
        if overrides and isinstance(overrides, Mapping):
            overrides = stack.enter_context(with_frames_stored(overrides))
        return open_model(model.snapshot if isinstance(model, Model) else model, overrides, code)
