"""The results of eval and compare, as plain text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_LONGEST_CELL = 60


def evaluation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    from rayrec.training.monitor import format_metrics

    rejected = f"  rejected {count:,}" if (count := result["rows"]["rejected"]) else ""
    yield f"{format_metrics(result['metrics'])}  rows {result['rows']['read']:,}{rejected}"
    for column, by_value in result.get("by", {}).items():
        rows = [
            [value or "(empty)", f"{found['rows']:,}", *(_number(each, ".4f") for each in found["metrics"].values())]
            for value, found in by_value.items()
        ]
        yield from ["", *_aligned([[column, "rows", *result["metrics"]], *rows])]
    if losses := result.get("importance"):
        rows = [[name, *(_number(each, "+.5f") for each in found.values())] for name, found in losses.items()]
        yield from ["", "How much worse each metric gets when a column is shuffled"]
        yield from _aligned([["column", *next(iter(losses.values()))], *rows])


def comparison_lines(result: Mapping[str, Any]) -> Iterator[str]:
    for name, model in result["models"].items():
        yield f"{name.upper()}  {model['path']}, step {model['step']:,}"
    changed = [[key, *map(_setting, values.values())] for key, values in result["config"].items()]
    yield from ["", *(_aligned([["setting", "A", "B"], *changed], "<<<") if changed else ["The configs are the same."])]
    rows = [
        [name, _number(found["a"], ".5f"), _number(found["b"], ".5f"), *_difference(found), found["verdict"]]
        for name, found in result["metrics"].items()
    ]
    yield from ["", *_aligned([["metric", "A", "B", "B - A", "95% interval", "B is"], *rows], "<>>><<"), ""]
    compared, rejected = result["rows"].values()
    grouped = f" in {result['groups']:,} groups" * (result["groups"] < compared)
    left_out = f"; {rejected:,} bad rows were left out for both" * bool(rejected)
    verdict = result["verdict"] + (" than" if result["verdict"] in ("better", "worse") else " from")
    yield f"B is {verdict} A by {result['metric']}, on {compared:,} rows{grouped}{left_out}."


def _difference(found: Mapping[str, Any]) -> list[str]:
    interval = "undefined" if found["low"] is None else f"{found['low']:+.5f} to {found['high']:+.5f}"
    return [_number(found["difference"], "+.5f"), interval]


def _number(value: float | None, form: str) -> str:
    return "undefined" if value is None else format(value, form)


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _aligned(rows: Sequence[Sequence[str]], sides: str = "<") -> Iterator[str]:
    """Columns past those in `sides` are set to the right."""
    shown = [list(map(_shown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for row in shown:
        cells = zip(row, sides.ljust(len(row), ">"), widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()


def _shown(cell: str) -> str:
    """Cells come from users' files, and must not steer the terminal."""
    text, half = cell if cell.isprintable() else repr(cell), _LONGEST_CELL // 2
    return text if len(text) <= _LONGEST_CELL else f"{text[: half - 3]}...{text[-half:]}"
