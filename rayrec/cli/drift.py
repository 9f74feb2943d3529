"""`rayrec drift`, and its result as plain text."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from typer import Exit, Option

from rayrec.api import scoring
from rayrec.cli.options import Address, AsJson, Code, Data, Local, ModelName, Sets, split_names
from rayrec.cli.scoring import Device
from rayrec.cli.tables import aligned, fitted, unmatched_lines, with_short_names
from rayrec.cli.waiting import working_on


def drift(
    model: ModelName,
    data: Data,
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if a feature or a score has drifted.")] = False,
    ignore: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Features that are meant to move, such as the day, as a,b,c.")
    ] = None,
    as_json: AsJson = False,
    sets: Sets = None,
    code: Code = None,
    device: Device = "auto",
    local: Local = False,
    address: Address = None,
) -> None:
    """Say whether new rows differ from those of training.

    It compares each feature's shares of missing and unseen values, its values and the model's scores with the profile
    that training stored. The rows need no labels.

    Examples:
      rayrec drift runs/first logs/today
      rayrec drift runs/first logs/today --gate --ignore weekday
    """
    with working_on("Reading the rows"):
        result = scoring.drift(
            model,
            data,
            ignore=split_names(ignore),
            device=device,
            code=code or (),
            overrides=sets or (),
            local=local,
            address=address,
        )
    print(json.dumps(result) if as_json else "\n".join(drift_lines(result)))
    raise Exit(1 if gate and result["drifted"] else 0)


def drift_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """A table of the features and scores, the likely cause of each drift, and the verdict."""
    entries = [*result["features"].items(), *result["scores"].items()]
    rows = [
        [
            name,
            _change(entry["missing"], ".1%"),
            _change(entry["unseen"], ".1%"),
            _change(entry["typical"], ",g"),
            "" if entry["shift"] is None else f"{entry['shift']:.1%}",
            ", ".join(entry["flags"]),
        ]
        for name, entry in entries
    ]
    heading = ["feature", "missing", "unseen", "typical size", "shift", "drift"]
    yield from aligned(with_short_names([heading, *rows]), "<>>>><")
    yield ""
    names_by_cause: dict[str, list[str]] = {}
    for name, entry in entries:
        if entry["flags"]:
            names_by_cause.setdefault(entry["cause"], []).append(name)
    causes = [f"{', '.join(names)}: {cause}" for cause, names in names_by_cause.items()]
    verdict = _verdict_sentence(result, sum(map(len, names_by_cause.values())), len(entries))
    yield from map(fitted, [*causes, *unmatched_lines(result), verdict])


def _change(change: Mapping[str, float] | None, style: str) -> str:
    """The figure of the new rows, after that of the profile if they differ."""
    if change is None:
        return ""
    expected, now = format(change["expected"], style), format(change["now"], style)
    return now if expected == now else f"{expected} -> {now}"


def _verdict_sentence(result: Mapping[str, Any], num_drifted: int, num_compared: int) -> str:
    rows = result["rows"]
    sentence = f"Drift in {num_drifted} of {num_compared} features and scores" if num_drifted else "No drift"
    if rows["compared"] < rows["read"] - rows["rejected"]:
        sentence += f", on a sample of {rows['compared']:,} of {rows['read']:,} rows"
    else:
        sentence += f", on {rows['compared']:,} rows"
    if rows["rejected"]:
        sentence += f"; {rows['rejected']:,} bad rows were left out"
    return sentence + "."
