"""Commands that use a trained model."""

import json
from typing import Annotated

from typer import Argument, Exit, Option

from rayrec.api import scoring
from rayrec.cli.options import Address, AsJson, Code, Data, Local, ModelName, Sets, split_names
from rayrec.cli.tables import comparison_lines, evaluation_lines, unmatched_lines
from rayrec.cli.waiting import working_on

TopK = Annotated[int | None, Option(metavar="K", help="How many items each session or user gets. Default: 20.")]
Out = Annotated[str, Option("-o", "--output", metavar="OUT", help="The file to write, or a folder for parts.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMNS", help="Input columns to copy, as a,b,c or '*' for all.")]
Queries = Annotated[list[str] | None, Argument(metavar="[DATA]...", help="Sessions or users, as predict takes them.")]
Device = Annotated[str, Option(metavar="NAME", help="Where to score: auto, cpu or cuda. auto takes any GPUs.")]
Weight = Annotated[
    str | None, Option(metavar="COLUMN", help="How much each row counts. Default: features.weight, if DATA has it.")
]


def evaluate(
    model: ModelName,
    data: Data,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Add gauc, the AUC within this column's values.")
    ] = None,
    weight: Weight = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMNS", help="Add metrics for each value of a column.")] = None,
    importance: Annotated[bool, Option("--importance", help="Show what shuffling each feature costs.")] = False,
    importance_rows: Annotated[
        int, Option(min=2, metavar="N", help="How many rows --importance samples.")
    ] = scoring.IMPORTANCE_ROWS,
    as_json: AsJson = False,
    sets: Sets = None,
    config: Annotated[str | None, Option(metavar="FILE", help="Settings as for --set, from a YAML file.")] = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Print a model's metrics on labelled rows.

    Examples:
      rayrec eval runs/first logs/test
      rayrec eval runs/first logs/test --by country,device --importance
    """
    with working_on("Scoring"):
        from rayrec.inference.load import overrides_in

        result = scoring.evaluate(
            model,
            data,
            group=group,
            weight=weight,
            by=split_names(by),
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
        str | None, Option(metavar="COLUMN", help="Treat rows with one value of this column, such as a user's, as one.")
    ] = None,
    weight: Weight = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The metrics for the verdict. Default: those of ranking and of probabilities."),
    ] = None,
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if B is worse than A in any of those metrics.")] = False,
    as_json: AsJson = False,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Say whether a new model is better than an old one.

    Both models score the same labelled rows. The difference in each metric is shown with a paired 95% interval.

    Examples:
      rayrec compare runs/old runs/new logs/test
      rayrec compare runs/old runs/new logs/test --group user_id --gate
    """
    with working_on("Scoring with both models"):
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
    from rayrec.tasks.jackknife import WORSE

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
    """Write scores or recommendations for rows.

    The output has one row for each input row, in the same order. It is a .parquet, .csv or .txt file, or a folder of
    parts.

    Examples:
      rayrec predict runs/first logs/today -o scores.parquet --keep request_id
      rayrec predict runs/shop sessions.csv -o next.parquet --top-k 10
    """
    with working_on("Scoring"):
        result = scoring.predict(
            model,
            data,
            out,
            keep=split_names(keep),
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
    items: Annotated[bool, Option("--items", help="Embed all items, or those that DATA describes.")] = False,
    keep: Keep = None,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Write the vectors of items, sessions or users.

    The output is Parquet, for a vector database. This needs a session or a retrieval model.

    Examples:
      rayrec embed runs/shop --items -o items.parquet
      rayrec embed runs/shop sessions.csv -o sessions.parquet
    """
    with working_on("Computing the vectors"):
        result = scoring.embed(
            model,
            data or None,
            out,
            items=items,
            keep=split_names(keep),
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
    """Build the index that searches a large catalogue quickly.

    The search is approximate, so its recall is measured, on DATA or else on the run's own data.

    Examples:
      rayrec index runs/shop
      rayrec index runs/shop sessions.csv --json
    """
    with working_on("Building the index"):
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
    """Write a model as ONNX.

    The spec of its features is written beside it. The exported model is first checked in onnxruntime.

    Examples:
      rayrec export runs/first -o serving/model.onnx
    """
    with working_on("Exporting and checking the model"):
        files = scoring.export(model, out, top_k=top_k, code=code or (), overrides=sets or ())
    print(*files, sep="\n")
