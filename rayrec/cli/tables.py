"""The results of commands, as plain text."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rayrec.reports.numbers import metric_text

_SHORTEST_CELL, _LONGEST_CELL = 16, 60


def print_entry(title: str, text: str) -> None:
    """Print a part of a result under its title, broken into lines if a terminal is too narrow for it."""
    from rayrec.training.status import folded, titled

    print(folded(titled(title, text), sys.stdout))


def fitted(line: str) -> str:
    """A line of a result, broken into several if a terminal is too narrow for it."""
    from rayrec.training.status import folded

    return folded(line, sys.stdout, indent=0)


def unmatched_lines(result: Mapping[str, Any]) -> list[str]:
    """For each side table of `eval` or `predict`, a line on the rows whose key it lacks."""
    from rayrec.data.joins.unmatched import describe_share

    return [describe_share(join, share) for join, share in result.get("unmatched", {}).items()]


def evaluation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """The lines that `eval` prints: the metrics, then any tables of `--by` and `--importance`."""
    from rayrec.training.monitor import format_metrics

    rejected = f"  rejected {count:,}" if (count := result["rows"]["rejected"]) else ""
    weighted = f"  weighted by {result['weight']}" if "weight" in result else ""
    yield fitted(f"{format_metrics(result['metrics'])}  rows {result['rows']['read']:,}{rejected}{weighted}")
    yield from unmatched_lines(result)
    for column, by_value in result.get("by", {}).items():
        rows = [
            [
                value or "(empty)",
                f"{entry['rows']:,}",
                *map(metric_text, entry["metrics"].values()),
            ]
            for value, entry in by_value.items()
        ]
        yield from ["", *aligned([[column, "rows", *result["metrics"]], *rows])]
    if losses := result.get("importance"):
        rows = [
            [name, *(metric_text(loss, 5, "+", like=result["metrics"].get(metric)) for metric, loss in entry.items())]
            for name, entry in losses.items()
        ]
        yield from ["", "How much worse each metric gets when a column is shuffled"]
        yield from aligned([["column", *next(iter(losses.values()))], *rows])


def comparison_lines(result: Mapping[str, Any]) -> Iterator[str]:
    """The lines that `compare` prints: the models, the settings that differ, the metrics and the verdict."""
    for name, model in result["models"].items():
        yield f"{name.upper()}  {model['path']}, step {model['step']:,}"
    changed = [[key, *_settings_apart(*values.values())] for key, values in result["config"].items()]
    yield ""
    if changed:
        yield from aligned([["setting", "A", "B"], *_within_terminal(changed)], "<<<")
    else:
        yield "The configs are the same."
    rows = [
        [name, metric_text(entry["a"], 5), metric_text(entry["b"], 5), *_difference(entry), entry["verdict"]]
        for name, entry in result["metrics"].items()
    ]
    yield from ["", *aligned([["metric", "A", "B", "B - A", "95% interval", "B is"], *rows], "<>>><<"), ""]
    yield from map(fitted, [_verdict_sentence(result), *_gate_sentences(result["gate"])])


def _verdict_sentence(result: Mapping[str, Any]) -> str:
    verdict = result["verdict"]
    compared = result["rows"]["compared"]
    rejected = result["rows"]["rejected"]
    deciding = [name for name, check in result["gate"]["checks"].items() if check["verdict"] == verdict]
    preposition = "than" if verdict in ("better", "worse") else "from"
    sentence = f"B is {verdict} {preposition} A by {_in_words(deciding)}, on {compared:,} rows"
    if result["groups"] < compared:
        sentence += f" in {result['groups']:,} groups"
    if result["weight"]:
        sentence += f", weighted by {result['weight']}"
    if rejected:
        sentence += f"; {rejected:,} bad rows were left out for both"
    return sentence + "."


def _gate_sentences(gate: Mapping[str, Any]) -> Iterator[str]:
    """What was tested, and how often that raises a false alarm."""
    tested = [
        f"{name} (beyond {check['tolerance']:g})" if check["tolerance"] else name
        for name, check in gate["checks"].items()
    ]
    if len(tested) > 1:
        yield f"The verdict tests {_in_words(tested)}, each with a {gate['confidence']:.2%} interval."
    if gate["undefined"]:
        yield f"Undefined on these rows, and so not tested: {_in_words(gate['undefined'])}."
    rate = gate["false_alarm_rate"]
    yield f"False alarms: a B that is as good as A is called worse in up to {rate:.1%} of comparisons."


def _in_words(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _difference(entry: Mapping[str, Any]) -> list[str]:
    difference, low, high = (metric_text(entry[key], 5, "+", like=entry["a"]) for key in ("difference", "low", "high"))
    return [difference, "undefined" if entry["low"] is None else f"{low} to {high}"]


def _settings_apart(a: Any, b: Any) -> list[str]:
    """Two values of a setting. The long numbers that a sweep draws are rounded, as long as they still differ."""
    texts = [_setting(a), _setting(b)]
    rounded = [_setting(float(f"{value:.4g}") if isinstance(value, float) else value) for value in (a, b)]
    return rounded if rounded[0] != rounded[1] else texts


def _setting(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):  # an input, as it was typed
        return value[0]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _within_terminal(settings: list[list[str]]) -> list[list[str]]:
    """Rows of a key and two values, with the values shortened if a terminal is too narrow for them."""
    from rayrec.training.status import columns_of

    columns = columns_of(sys.stdout)
    if columns is None:
        return settings
    longest = max(_SHORTEST_CELL, (columns - max(len(key) for key, *_ in settings)) // 2 - 2)
    return [[key, *(_printable(value, longest) for value in values)] for key, *values in settings]


def aligned(rows: Sequence[Sequence[str]], sides: str = "<") -> Iterator[str]:
    """Rows as lines with aligned columns. `sides` has < or > for the first columns; the rest align right."""
    shown = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        cells = zip(row, sides.ljust(len(row), ">"), widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()


def with_short_names(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Rows for `aligned`, with their first cells shortened if a terminal is too narrow for the table."""
    from rayrec.training.status import columns_of

    columns = columns_of(sys.stdout)
    if columns is None:
        return rows
    _, *others = zip(*rows, strict=True)
    longest = max(_SHORTEST_CELL, columns - sum(2 + max(map(len, column)) for column in others))
    return [[_printable(name, longest), *cells] for name, *cells in rows]


def _printable(cell: str, longest: int = _LONGEST_CELL) -> str:
    """A cell, shortened and with control characters escaped: it comes from a user's file."""
    text = cell if cell.isprintable() else repr(cell)
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 3]}...{text[-half:]}"
