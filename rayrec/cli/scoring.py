"""Commands that use a trained model."""

from __future__ import annotations

import atexit
import gc
import json
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from rayrec.cli.options import Address, AsJson, Code, Data, Local, ModelName, Out, Sets
from rayrec.cli.tables import comparison_lines, evaluation_lines

if TYPE_CHECKING:
    from rayrec.checkpoints.snapshot import Snapshot
    from rayrec.data.preparation import Work
    from rayrec.data.source import Source
    from rayrec.inference.runner import Runner

LARGE_INPUT_BYTES = 4 * 2**30  # from here on, starting Ray costs little beside the work
TopK = Annotated[int | None, Option(metavar="K", help="Items for each session; by default 20.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to score; auto takes GPUs if there are any.")]
Weight = Annotated[
    str | None, Option(metavar="COLUMN", help="How much each row counts; by default features.weight, if it is there.")
]


def evaluate(
    model: ModelName,
    data: Data,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Add gauc, the AUC within this column's values.")
    ] = None,
    weight: Weight = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Add metrics for each value of these.")] = None,
    importance: Annotated[bool, Option("--importance", help="Add each feature's permutation loss.")] = False,
    importance_rows: Annotated[int, Option(min=2, metavar="N", help="The size of the sample for it.")] = 250_000,
    as_json: AsJson = False,
    sets: Sets = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Settings as for --set, from a YAML file.")] = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Print a model's metrics on labelled rows."""
    snapshot = _open_model(model, sets, code, config)
    from rayrec.inference.evaluate import evaluate_files

    run = runner(local, address, snapshot, device)
    sampled = importance_rows if importance else 0
    result = evaluate_files(snapshot, data, snapshot.config.data, run, group, _split_names(by), sampled, weight, device)
    print(json.dumps(result) if as_json else "\n".join(evaluation_lines(result)))


def compare(
    model_a: Annotated[str, Argument(metavar="MODEL_A", help="The model to beat.")],
    model_b: Annotated[str, Argument(metavar="MODEL_B", help="The new model.")],
    data: Data,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Rows that share its value are resampled as one.")
    ] = None,
    weight: Weight = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="These give the verdict; by default those of the ranking and the probabilities."),
    ] = None,
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if B is worse than A in any of those metrics.")] = False,
    as_json: AsJson = False,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Say whether B is better than A, with a paired 95% interval for each metric."""
    a, b = _open_model(model_a, sets, code), _open_model(model_b, sets, code)
    from rayrec.inference.compare import compare_files
    from rayrec.tasks.jackknife import WORSE

    run_a, run_b = runner(local, address, a, device), runner(local, address, b, device)
    result = compare_files(a, b, data, group, metric or (), run_a, run_b, weight, device)
    print(json.dumps(result) if as_json else "\n".join(comparison_lines(result)))
    raise Exit(1 if gate and result["verdict"] == WORSE else 0)


def predict(
    model: ModelName,
    data: Data,
    out: Out,
    keep: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Input columns to copy, with commas.")] = None,
    top_k: TopK = None,
    exclude_seen: Annotated[bool, Option("--exclude-seen", help="Leave out a session's own items.")] = False,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Score rows into a .parquet or .csv file, or text into a .txt file: one row for each input row, in order."""
    snapshot = _open_model(model, sets, code)
    from rayrec.inference.predict import predict_files
    from rayrec.tasks.base import PredictOptions

    options = PredictOptions(top_k, exclude_seen)
    run = runner(local, address, snapshot, device)
    num_rows, where = predict_files(snapshot, data, out, _split_names(keep), options, run, device)
    print(f"{num_rows:,} rows in {where}")


def export(
    model: ModelName,
    out: Annotated[str, Option("-o", "--output", metavar="FILE.onnx", help="The file to write.")],
    top_k: TopK = None,
    sets: Sets = None,
    code: Code = None,
) -> None:
    """Write a click or session model as ONNX, with the spec of its features, after checking it in onnxruntime."""
    snapshot = _open_model(model, sets, code)
    from rayrec.inference.export import export_model

    print(*export_model(snapshot, out, top_k), sep="\n")


def _open_model(model: str, sets: list[str] | None, code: list[str] | None, config: str | None = None) -> Snapshot:
    """Open a stored model with the settings of `--config` and `--set`. This is where torch is first imported."""
    # Looking for garbage among torch's objects, while it is imported and at exit, would take half a second.
    gc.disable()
    try:
        from rayrec.inference.load import open_model, overrides_in
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)
    return open_model(model, (overrides_in(config) if config else []) + (sets or []), code)


def _split_names(options: list[str] | None) -> list[str]:
    """The distinct names in an option that may be repeated and may hold commas."""
    return list(dict.fromkeys(name.strip() for names in options or [] for name in names.split(",") if name.strip()))


def runner(local: bool, address: str | None, model: Snapshot | None = None, device: str = "cpu") -> Runner:
    """A function that runs scoring work: on Ray if a cluster is named or the input is large, and else here."""

    def run(work: Sequence[Work], source: Source) -> Iterator[Any]:
        large = source.nbytes > LARGE_INPUT_BYTES and len(work) > 1
        if local or not (address or os.environ.get("RAY_ADDRESS") or large):
            from rayrec.data.preparation import run_here

            return run_here(work)
        from rayrec.cluster.scoring import run_on_ray

        return run_on_ray(address, work, source, model, device)

    return run
