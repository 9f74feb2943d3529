"""A commented config from a survey of the data."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from rayrec.data.config import DataConfig
from rayrec.data.formats.base import fold
from rayrec.errors import UserError
from rayrec.inspection.wording import as_column, as_yaml, counted, listed, one_line, percent
from rayrec.tasks.click.drafting import recipe
from rayrec.tasks.click.drafting.estimates import Diversity
from rayrec.tasks.click.drafting.relations import leave_out_leaks, pair_lists
from rayrec.tasks.click.drafting.roles import Role, is_a_user, role_of
from rayrec.tasks.click.drafting.survey import Survey, survey

_DENSE = ("number", "vector")
_QUANTILES = 16
_COMMENT_AT = 44
_READING_REASONS = {
    "columns": "the files do not name them; rename them here and below as you like",
    "pad_short_rows": "many lines lack their last cells, which are taken to be empty",
}
_KINDS = {
    "number": "number",
    "vector": "vector",
    "id": "id column",
    "places": "id vector",
    "bag": "list",
    "history": "list",
}


@dataclass(frozen=True)
class Draft:
    text: str
    summary: dict[str, str]
    warnings: list[str]


def draft_config(data: DataConfig, label: str) -> Draft:
    """The keys that are set in `data` go into the config as they are."""
    found = survey(data, label)
    roles = [role_of(column, decimal_commas=found.first.separator == ";") for column in found.columns]
    leave_out_leaks(roles, found.labels)
    pair_lists(roles)
    valid, time, why = recipe.validation(roles, found)
    if "valid" in data.model_fields_set:
        valid, why = ", ".join(data.valid or ["none"]), "as you set it"
        time = (
            next((role for role in roles if role is time or role.kind == "time"), None) if "after:" in valid else None
        )
    in_use = [time, *(role.weights for role in roles)]
    left_out = found.unusable | {
        role.column.name: "a time, which later rows will not repeat" if role.kind == "time" else _reason(role)
        for role in roles
        if role.kind in ("none", "time") and not any(role is each for each in in_use)
    }
    used = [role for role in roles if role.kind not in ("none", "time")]
    if not used:
        reasons = listed(f"{name} ({reason})" for name, reason in left_out.items())
        raise UserError(one_line(f"No column besides the label can be a feature. {reasons}".strip()))
    histories = [role for role in used if role.kind == "history"]
    attends = bool(histories) and all(role.table for role in histories)
    num_fields = sum(role.width if role.kind == "places" else role.kind not in _DENSE for role in used)
    training = recipe.training(found.extent.all_rows, found.labels.mean(), num_fields, attends)
    lines = [
        _comment(f"Drafted by `rayrec init` from {found.extent}. Each role is a guess: read the reasons."),
        *_data_lines(found, data, valid, why),
        *_feature_lines(found, used, time),
        *(_comment(f"Left out: {name}: {reason}", 1) for name, reason in left_out.items()),
        *(_line(0, *section) for section in training),
    ]
    kinds = Counter(_KINDS[role.kind] for role in used)
    summary = {
        "sampled": str(found.extent),
        "label": f"{found.label.strip()}, true in {percent(found.labels.mean())}",
        "features": ", ".join(counted(count, kind) for kind, count in kinds.items()),
        "left out": listed(left_out),
        "validation": f"{valid}: {why}",
    }
    warnings = found.warnings + [f"{role.column.name}: {_reason(role)}." for role in roles if role.warning]
    return Draft("\n".join(lines) + "\n", {title: text for title, text in summary.items() if text}, warnings)


def _data_lines(found: Survey, data: DataConfig, valid: str, why: str) -> list[str]:
    first, given = found.first, data.model_dump(mode="json", exclude_unset=True)
    layout = f"{first.format} files"
    if first.separator:
        layout = f"text with {first.separator!r} between cells and {'a' if first.header else 'no'} header"
    inputs = given.pop("train")
    lines = [
        "data:",
        _line(1, "train", inputs if len(inputs) > 1 else inputs[0], layout),
        _line(1, "valid", given.pop("valid", valid), why),
    ]
    if given.get("columns"):
        given["columns"] = list(map(as_column, given["columns"]))
    for key, value in found.reading.items():
        if key not in given:
            lines.append(_line(1, key, _with_ranges(value) if key == "columns" else value, _READING_REASONS[key]))
    return lines + [_line(1, key, value) for key, value in given.items()]


def _with_ranges(names: list[str]) -> list[str]:
    runs: list[list[str]] = []
    for name in names:
        number = re.fullmatch(r"(column|slot)(\d+)", name)
        if number and runs and runs[-1][-1] == f"{number[1]}{int(number[2]) - 1}":
            runs[-1].append(name)
        else:
            runs.append([as_column(name)])
    return [run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]


def _feature_lines(found: Survey, roles: list[Role], time: Role | None) -> list[str]:
    lines = ["features:", _line(1, "label", found.label, f"true in {percent(found.labels.mean())} of the rows")]
    if time:
        lines.append(_line(1, "time", as_column(time.column.name), "only for the cut of data.valid"))
    users = [role.column for role in roles if role.kind == "id" and is_a_user(role.column)]
    if users and len(found.labels) >= max(1000, 5 * users[0].num_distinct):
        lines.append(_line(1, "group", users[0].name, "gauc is the AUC within each of them"))
    dense = [role for role in roles if role.kind in _DENSE]
    if dense:
        lines += ["  dense:", _line(2, "scale", "log")]
        if any(len(role.column.known_numbers) < len(found.labels) * role.width for role in dense):
            lines.append(_line(2, "flag_missing", True, "so that a missing value differs from 0"))
        lines.append("    columns:")
        lines += [_commented(f"      - {as_yaml(_stored_as(role))}", _reason(role)) for role in dense]
    lines.append("  fields:")
    fields = [role for role in roles if role.kind not in _DENSE]
    numbers = [role for role in dense if role.kind == "number"]
    keys = _field_keys([role.column.name for role in fields], [role.column.name for role in dense])
    lines += [_field_line(role, fields, keys, found.extent.growth) for role in fields]
    if (numbers and found.extent.all_rows < recipe.SMALL_ROWS) or not fields:
        binned = {"columns": [_stored_as(role) for role in numbers or dense], "ids": "buckets", "quantiles": _QUANTILES}
        lines += [_comment("The numbers again, by interval, so that their effect need not be smooth.", 2)]
        lines += [_line(2, keys[None], binned)]
    return lines


def _field_keys(columns: list[str], dense: list[str]) -> dict[str | None, str]:
    """By column, and under None that of the buckets. A key is dotted in overrides, so it holds only plain words."""
    plain = [name for name in columns if re.fullmatch(r"\w{1,60}", name)]
    keys: dict[str | None, str] = {name: name for name in plain}
    taken = set(map(fold, [*plain, *dense]))
    for name in [*(name for name in columns if name not in keys), None]:
        key = stem = "buckets" if name is None else re.sub(r"\W+", "_", name).strip("_")[:60] or "field"
        while fold(key) in taken:
            key = f"{stem}_{len(taken)}" if key == stem else f"{key}_"
        keys[name] = key
        taken.add(fold(key))
    return keys


def _field_line(role: Role, fields: list[Role], keys: dict[str | None, str], growth: float) -> str:
    column, key = role.column, keys[role.column.name]
    settings: dict[str, Any] = {} if key == _stored_as(role) else {"columns": [_stored_as(role)]}
    if role.kind in ("bag", "history"):
        settings |= {"holds": role.kind} | ({"separator": role.separator} if role.separator else {})
    if role.weights:
        settings["weights"] = as_column(role.weights.column.name)
    if role.table:
        settings["table"] = keys[role.table.column.name]
        return _line(2, key, settings, f"{role.reason}, which are those of {role.table.column.name}")
    if role.kind == "places":
        places = column.codes.reshape(-1, role.width).T
        diversities = [max((Diversity.of(own, column.pieces[column.rows[:: role.width]]) for own in places), key=_seen)]
    else:
        diversities = [each.column.diversity for each in fields if each is role or each.table is role]
    distinct = max(each.distinct(growth) for each in diversities)
    count = f"{len(column.distinct):,} distinct"
    if distinct > 1.1 * max(map(_seen, diversities)):
        count += f", perhaps {float(f'{distinct:.2g}'):,.0f} in all rows"
    rows = recipe.table_rows(distinct)
    return _line(2, key, settings | {"rows": rows}, _reason(replace(role, reason=f"{role.reason}; {count}")))


def _seen(diversity: Diversity) -> int:
    return diversity.seen


def _stored_as(role: Role) -> str:
    if role.kind in ("vector", "places"):
        return f"{role.column.name}[0..{role.width - 1}]"
    return as_column(role.column.name)


def _reason(role: Role) -> str:
    column = role.column
    missing = 1 - (column.filled if column.lengths is None else column.lengths > 0).mean()
    notes = [role.reason, f"{percent(missing)} missing" if missing and role.kind != "none" else None, role.warning]
    return "; ".join(filter(None, notes))


def _line(depth: int, key: str, value: object, reason: str = "") -> str:
    return _commented(f"{'  ' * depth}{as_yaml(key)}: {as_yaml(value)}", reason)


def _commented(text: str, reason: str) -> str:
    return f"{text:<{_COMMENT_AT}}  {_comment(reason)}" if reason else text


def _comment(text: str, depth: int = 0) -> str:
    return f"{'  ' * depth}# {one_line(text)}"
