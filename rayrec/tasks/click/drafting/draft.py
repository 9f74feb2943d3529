"""Writing a commented config from a survey of the data."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from rayrec.data.config import DataConfig
from rayrec.data.formats.base import fold
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions, comment, commented, setting_line
from rayrec.inspection.wording import as_column, as_yaml, counted, listed, one_line, percent
from rayrec.tasks.click.drafting import recipe
from rayrec.tasks.click.drafting.estimates import Diversity
from rayrec.tasks.click.drafting.relations import leave_out_leaks, pair_lists
from rayrec.tasks.click.drafting.roles import Role, is_a_user, role_of
from rayrec.tasks.click.drafting.survey import Survey, survey_data

_DENSE = ("number", "vector")
_QUANTILES = 16
_KIND_NOUNS = {
    "number": "number",
    "vector": "vector",
    "id": "id column",
    "id_vector": "id vector",
    "bag": "list",
    "history": "list",
}


def draft_config(data: DataConfig, options: DraftOptions) -> Draft:
    """Draft a config for `data.train`. The keys that are set in `data` go into it as they are."""
    if len(options.labels) != 1:
        raise UserError("Name the column to predict with --label.")
    survey = survey_data(data, options.labels[0])
    roles = [role_of(column, decimal_commas=survey.head.separator == ";") for column in survey.columns]
    leave_out_leaks(roles, survey.labels)
    pair_lists(roles)
    validation = _validation(roles, survey, data)
    left_out = survey.unusable | _left_out(roles, validation.time)
    used = [role for role in roles if role.kind not in ("none", "time")]
    if not used:
        reasons = listed(f"{name} ({reason})" for name, reason in left_out.items())
        raise UserError(one_line(f"No column besides the label can be a feature. {reasons}".strip()))
    histories = [role for role in used if role.kind == "history"]
    can_attend = bool(histories) and all(role.table for role in histories)
    num_fields = sum(role.width if role.kind == "id_vector" else 1 for role in used if role.kind not in _DENSE)
    training = recipe.training(survey.extent.all_rows, survey.labels.mean(), num_fields, can_attend)
    lines = [
        comment(f"Drafted by `rayrec init` from {survey.extent}. Each role is a guess: read the reasons."),
        *_data_lines(survey, data, validation),
        *_feature_lines(survey, used, validation.time),
        *(comment(f"Left out: {name}: {reason}", 1) for name, reason in left_out.items()),
        *(setting_line(0, *section) for section in training),
    ]
    kinds = Counter(_KIND_NOUNS[role.kind] for role in used)
    summary = {
        "sampled": str(survey.extent),
        "label": f"{survey.label.strip()}, true in {percent(survey.labels.mean())}",
        "features": ", ".join(counted(count, kind) for kind, count in kinds.items()),
        "left out": listed(left_out),
        "validation": f"{validation.setting}: {validation.reason}",
    }
    warnings = survey.warnings + [f"{role.column.name}: {_reason(role)}." for role in roles if role.warning]
    return Draft("\n".join(lines) + "\n", {title: text for title, text in summary.items() if text}, warnings)


def _validation(roles: list[Role], survey: Survey, data: DataConfig) -> recipe.Validation:
    """The user's `data.valid` if it is set, and otherwise the recipe's."""
    proposed = recipe.validation(roles, survey)
    if "valid" not in data.model_fields_set:
        return proposed
    setting = ", ".join(data.valid or ["none"])
    time = None
    if "after:" in setting:
        time = next((role for role in roles if role.kind == "time"), None)
    return recipe.Validation(setting, time, "as you set it")


def _left_out(roles: list[Role], time: Role | None) -> dict[str, str]:
    """The reason for each column that is neither a feature, nor a list's weights, nor the `time` of the validation."""
    in_use = [time, *(role.weights for role in roles)]
    reasons = {}
    for role in roles:
        if any(role is used for used in in_use):
            continue
        if role.kind == "time":
            reasons[role.column.name] = "a time, which later rows will not repeat"
        elif role.kind == "none":
            reasons[role.column.name] = _reason(role)
    return reasons


def _data_lines(survey: Survey, data: DataConfig, validation: recipe.Validation) -> list[str]:
    head = survey.head
    given = data.model_dump(mode="json", exclude_unset=True)
    layout = f"{head.format} files"
    if head.separator:
        layout = f"text with {head.separator!r} between cells and {'a' if head.header else 'no'} header"
    inputs = given.pop("train")
    lines = [
        "data:",
        setting_line(1, "train", inputs if len(inputs) > 1 else inputs[0], layout),
        setting_line(1, "valid", given.pop("valid", validation.setting), validation.reason),
    ]
    if given.get("columns"):
        given["columns"] = list(map(as_column, given["columns"]))
    if "pad_short_rows" in survey.reading and "pad_short_rows" not in given:
        lines.append(
            setting_line(1, "pad_short_rows", True, "many lines lack their last cells, which are taken to be empty")
        )
    if "columns" in survey.reading and "columns" not in given:
        reason = "the files do not name them; rename them here and below as you like"
        lines.append(setting_line(1, "columns", _with_ranges(survey.reading["columns"]), reason))
    return lines + [setting_line(1, key, value) for key, value in given.items()]


def _with_ranges(names: list[str]) -> list[str]:
    """The names, with each run of generated ones shortened to a range such as `column2..column9`."""
    runs: list[list[str]] = []
    for name in names:
        number = re.fullmatch(r"(column|slot)(\d+)", name)
        if number and runs and runs[-1][-1] == f"{number[1]}{int(number[2]) - 1}":
            runs[-1].append(name)
        else:
            runs.append([as_column(name)])
    return [run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]


def _feature_lines(survey: Survey, roles: list[Role], time: Role | None) -> list[str]:
    """The `features` section, for the `roles` that are features."""
    lines = [
        "features:",
        setting_line(1, "label", survey.label, f"true in {percent(survey.labels.mean())} of the rows"),
    ]
    if time:
        lines.append(setting_line(1, "time", as_column(time.column.name), "only for the cut of data.valid"))
    users = [role.column for role in roles if role.kind == "id" and is_a_user(role.column)]
    if users and len(survey.labels) >= max(1000, 5 * users[0].num_distinct):
        lines.append(setting_line(1, "group", users[0].name, "gauc is the AUC within each of them"))
    dense = [role for role in roles if role.kind in _DENSE]
    if dense:
        lines += ["  dense:", setting_line(2, "scale", "log")]
        if any(len(role.column.known_numbers) < len(survey.labels) * role.width for role in dense):
            lines.append(setting_line(2, "flag_missing", True, "so that a missing value differs from 0"))
        lines.append("    columns:")
        lines += [commented(f"      - {as_yaml(_column_setting(role))}", _reason(role)) for role in dense]
    lines.append("  fields:")
    fields = [role for role in roles if role.kind not in _DENSE]
    numbers = [role for role in dense if role.kind == "number"]
    keys = _field_keys([role.column.name for role in fields], [role.column.name for role in dense])
    lines += [_field_line(role, fields, keys, survey.extent.growth) for role in fields]
    if (numbers and survey.extent.all_rows < recipe.SMALL_ROWS) or not fields:
        binned = {
            "columns": [_column_setting(role) for role in numbers or dense],
            "ids": "buckets",
            "quantiles": _QUANTILES,
        }
        lines += [comment("The numbers again, by interval, so that their effect need not be smooth.", 2)]
        lines += [setting_line(2, keys[None], binned)]
    return lines


def _field_keys(columns: list[str], dense: list[str]) -> dict[str | None, str]:
    """The key under `features.fields` for each column, and under None the key of the field of buckets.

    Overrides join keys with dots, so a key holds only letters, digits and underscores.
    """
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
    """The line of one id field. `growth` is how many times more rows the data has than the sample."""
    column = role.column
    key = keys[column.name]
    settings: dict[str, Any] = {} if key == _column_setting(role) else {"columns": [_column_setting(role)]}
    if role.kind in ("bag", "history"):
        settings["holds"] = role.kind
        if role.separator:
            settings["separator"] = role.separator
    if role.weights:
        settings["weights"] = as_column(role.weights.column.name)
    if role.table:
        settings["table"] = keys[role.table.column.name]
        return setting_line(2, key, settings, f"{role.reason}, which are those of {role.table.column.name}")
    diversities = _diversities(role, fields)
    distinct = max(diversity.distinct(growth) for diversity in diversities)
    count = f"{len(column.distinct):,} distinct"
    if distinct > 1.1 * max(diversity.seen for diversity in diversities):
        count += f", perhaps {float(f'{distinct:.2g}'):,.0f} in all rows"
    rows = recipe.table_rows(distinct)
    return setting_line(2, key, settings | {"rows": rows}, _reason(replace(role, reason=f"{role.reason}; {count}")))


def _diversities(role: Role, fields: list[Role]) -> list[Diversity]:
    """The diversity of each column that uses the table of `role`. An id vector counts by its most diverse position."""
    column = role.column
    if role.kind == "id_vector":
        chunks = column.chunks[column.rows[:: role.width]]
        by_position = [Diversity.of(codes, chunks) for codes in column.codes.reshape(-1, role.width).T]
        return [max(by_position, key=lambda diversity: diversity.seen)]
    return [field.column.diversity for field in fields if field is role or field.table is role]


def _column_setting(role: Role) -> str:
    """How the config names the column: `price`, or `vector[0..15]`."""
    if role.kind in ("vector", "id_vector"):
        return f"{role.column.name}[0..{role.width - 1}]"
    return as_column(role.column.name)


def _reason(role: Role) -> str:
    """The comment on a column: the reason for its role, how much of it is missing, and any warning."""
    column = role.column
    missing = 1 - (column.filled if column.lengths is None else column.lengths > 0).mean()
    notes = [role.reason, f"{percent(missing)} missing" if missing and role.kind != "none" else None, role.warning]
    return "; ".join(filter(None, notes))
