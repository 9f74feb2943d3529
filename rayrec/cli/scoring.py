"""Commands that use a trained model."""

import atexit
import gc
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated

from typer import Argument, Exit, Option

from rayrec.api import scoring
from rayrec.cli.options import Address, AsJson, Code, Data, Local, ModelName, Sets
from rayrec.cli.tables import comparison_lines, evaluation_lines, unmatched_lines

TopK = Annotated[int | None, Option(metavar="K", help="Items for each session or user; by default 20.")]
Out = Annotated[str, Option("-o", "--output", metavar="OUT", help="The file to write, or a folder for parts.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMNS", help="Input columns to copy, with commas; '*' is all.")]
Queries = Annotated[list[str] | None, Argument(metavar="[DATA]...", help="Sessions or users, as predict takes them.")]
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
    importance_rows: Annotated[
        int, Option(min=2, metavar="N", help="The size of the sample for it.")
    ] = scoring.IMPORTANCE_ROWS,
    as_json: AsJson = False,
    sets: Sets = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Settings as for --set, from a YAML file.")] = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Print a model's metrics on labelled rows."""
    _import_torch()
    from rayrec.inference.load import overrides_in

    result = scoring.evaluate(
        model,
        data,
        group=group,
        weight=weight,
        by=_split_names(by),
        importance=importance,
        importance_rows=importance_rows,
        device=device,
        code=code or (),
        overrides=(overrides_in(config) if config else []) + (sets or []),
        local=local,
        address=address,
    )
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
    _import_torch()
    from rayrec.tasks.jackknife import WORSE

    result = scoring.compare(
        model_a,
        model_b,
        data,
        group=group,
        metric=metric,
        weight=weight,
        device=device,
        code=code or (),
        overrides=sets or (),
        local=local,
        address=address,
    )
    print(json.dumps(result) if as_json else "\n".join(comparison_lines(result)))
    raise Exit(1 if gate and result["verdict"] == WORSE else 0)


def predict(
    model: ModelName,
    data: Data,
    out: Out,
    keep: Keep = None,
    top_k: TopK = None,
    exclude_seen: Annotated[bool, Option("--exclude-seen", help="Leave out items that a row has seen.")] = False,
    allow_items: Annotated[str | None, Option(metavar="FILE", help="Offer only these items, one id a line.")] = None,
    exclude_items: Annotated[str | None, Option(metavar="FILE", help="Never offer these items.")] = None,
    exact: Annotated[bool, Option("--exact", help="Search all items, even if the model has an index.")] = False,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Score rows into a .parquet, .csv or .txt file, or a folder of parts: one row for each input row, in order."""
    _import_torch()
    with _warnings_as_notes():
        result = scoring.predict(
            model,
            data,
            out,
            keep=_split_names(keep),
            top_k=top_k,
            exclude_seen=exclude_seen,
            allow_items=allow_items,
            exclude_items=exclude_items,
            exact=exact,
            device=device,
            code=code or (),
            overrides=sets or (),
            local=local,
            address=address,
        )
    print(f"{result['rows']:,} rows in {result['output']}", *unmatched_lines(result), sep="\n")


def embed(
    model: ModelName,
    out: Out,
    data: Queries = None,
    items: Annotated[bool, Option("--items", help="All items, or those that DATA describes.")] = False,
    keep: Keep = None,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Write the vectors of a model's items, or of the sessions or users in DATA, as Parquet for a vector database."""
    _import_torch()
    result = scoring.embed(
        model,
        data or None,
        out,
        items=items,
        keep=_split_names(keep),
        device=device,
        code=code or (),
        overrides=sets or (),
        local=local,
        address=address,
    )
    print(f"{result['rows']:,} vectors in {result['output']}", *unmatched_lines(result), sep="\n")


def index(
    model: ModelName, data: Queries = None, as_json: AsJson = False, sets: Sets = None, code: Code = None
) -> None:
    """Build the approximate index of a large catalogue, and measure its recall on DATA or on the run's own data."""
    _import_torch()
    from rayrec.inference.index.stored import describe

    report = scoring.index(model, data or None, code=code or (), overrides=sets or ())
    print(json.dumps(report) if as_json else describe(report))


def export(
    model: ModelName,
    out: Annotated[str, Option("-o", "--output", metavar="FILE.onnx", help="The file to write.")],
    top_k: TopK = None,
    sets: Sets = None,
    code: Code = None,
) -> None:
    """Write a model as ONNX, with the spec of its features, after checking it in onnxruntime."""
    _import_torch()
    print(*scoring.export(model, out, top_k=top_k, code=code or (), overrides=sets or ()), sep="\n")


def _import_torch() -> None:
    """Import torch with the garbage collector off. Looking among its objects now and at exit takes half a second."""
    gc.disable()
    try:
        import_module("rayrec.inference.load")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Print the warnings of a block as plain lines, without the place in the code that they come from."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *place: print(message, file=sys.stderr)
        yield


def _split_names(options: list[str] | None) -> list[str]:
    """The distinct names in an option that may be repeated and may hold commas."""
    return list(dict.fromkeys(name.strip() for names in options or [] for name in names.split(",") if name.strip()))
