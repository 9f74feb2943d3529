"""Writing a commented config from a survey of the data."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rayrec.data.columns import times
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import find_columns, fold
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions, comment, commented, data_lines, layout_of, setting_line
from rayrec.inspection.sampling import Heads
from rayrec.inspection.wording import as_column, as_yaml, counted, listed, one_line, percent
from rayrec.settings import as_list
from rayrec.tasks.click.drafting import recipe
from rayrec.tasks.click.drafting.estimates import Diversity
from rayrec.tasks.click.drafting.leaks import leave_out_leaks
from rayrec.tasks.click.drafting.moments import Moments
from rayrec.tasks.click.drafting.names import is_a_user
from rayrec.tasks.click.drafting.relations import adjust_to_joins, find_index_codes, pair_lists, pair_sparse_vectors
from rayrec.tasks.click.drafting.roles import Role, role_of
from rayrec.tasks.click.drafting.survey import Survey, survey_data
from rayrec.tasks.click.drafting.targets import Target, label_advice
from rayrec.tasks.click.drafting.validation import choose_validation

_COLUMN_KEYS = ("time", "group", "weight")  # the keys of `features` by which the user may give a column its role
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
    _check_options(data, options)
    objectives = list(as_list(options.features.get("objective", [])))
    if len(objectives) == 1:
        objectives *= len(options.labels)
    survey = survey_data(data, options.labels, objectives or None)
    head = survey.head
    names = head.table.column_names
    roles = [role_of(column, head.separator == ";", names) for column in survey.columns]
    if head.format in ("libsvm", "libffm"):
        pair_sparse_vectors(roles)
    adjust_to_joins(roles, survey.joined)
    chosen = _chosen_roles(roles, options)
    find_index_codes(roles, survey.targets)
    leave_out_leaks(roles, survey.targets)
    pair_lists(roles)
    validation = choose_validation([chosen["time"]] if "time" in chosen else roles, survey, data)
    if validation.time:
        chosen["time"] = validation.time
    for role in roles:
        if role.column.name in validation.date_parts:
            role.kind = "time"
    left_out = survey.unusable | _left_out(roles, list(chosen.values()))
    used = [role for role in roles if role.kind not in ("none", "time")]
    if not used:
        reasons = listed(f"{name} ({reason})" for name, reason in left_out.items())
        raise UserError(one_line(f"No column besides the label can be a feature. {reasons}".strip()))
    histories = [role for role in used if role.kind == "history"]
    can_attend = bool(histories) and all(role.table for role in histories)
    num_fields = sum(role.width if role.kind == "id_vector" else 1 for role in used if role.kind not in _DENSE)
    training = recipe.training(survey.extent.all_rows, survey.targets, num_fields, can_attend)
    lines = [
        comment(f"Drafted by `rayrec init` from {survey.extent}. Each role is a guess: read the reasons."),
        *data_lines(data, layout_of(head), survey.reading, validation.inputs, validation.reason),
        "features:",
        *_label_lines(survey.targets),
        *_metadata_lines(survey, used, chosen),
        *_feature_lines(survey, used),
        *(comment(f"Left out: {name}: {reason}", 1) for name, reason in left_out.items()),
        *(setting_line(0, *section) for section in training),
    ]
    kinds = Counter(_KIND_NOUNS[role.kind] for role in used)
    summary = {
        "sampled": str(survey.extent),
        "label": "; ".join(f"{target.name}, {target}" for target in survey.targets),
        "features": ", ".join(counted(count, kind) for kind, count in kinds.items()),
        "left out": listed(left_out),
        "validation": f"{listed(validation.inputs, 3)}: {validation.reason}",
    }
    warnings = survey.warnings + [f"{role.column.name}: {_reason(role)}." for role in roles if role.warning]
    return Draft("\n".join(lines) + "\n", {title: text for title, text in summary.items() if text}, warnings)


def _check_options(data: DataConfig, options: DraftOptions) -> None:
    allowed = ("objective", *_COLUMN_KEYS)
    if refused := [key for key in options.features if key not in allowed]:
        raise UserError(f"Of features, init takes {', '.join(allowed)}; it drafts features.{refused[0]} itself.")
    if not options.labels:
        advice = ""
        with suppress(UserError):  # a file of sessions is no table
            advice = label_advice(Heads.of(data).head)
        raise UserError(
            f"Name the column to predict with --label. {advice}".strip()
            + "\nTo predict the next item from a log of events or a file of sessions, add --task session."
        )


def _chosen_roles(roles: list[Role], options: DraftOptions) -> dict[str, Role]:
    """Give the columns that the user named in `features` their roles, and return those by key."""
    names = [role.column.name for role in roles]
    chosen = {}
    for key in _COLUMN_KEYS:
        if not (name := options.features.get(key)):
            continue
        role = chosen[key] = roles[find_columns([name], names, f"features.{key}: besides the labels, the data")[name]]
        if key == "weight":
            role.kind, role.warning = "none", None
        elif key == "time":
            role.kind, role.warning = "time", None
            role.moments = role.moments or _as_moments(role)
    return chosen


def _as_moments(role: Role) -> Moments:
    """The times in a column that only the user takes for such. Small numbers then give the order of the rows."""
    column = role.column
    seconds = times.seconds(column.values)
    if column.lengths is not None or not np.isfinite(seconds).all():
        example = column.text(int(np.argmin(np.isfinite(seconds))))
        raise UserError(one_line(f"features.time: in column {column.name}, {example[:60]!r} {times.NO_TIME}."))
    is_counter = bool(np.array_equal(seconds, column.numbers) and seconds.max() < 1e8)
    return Moments(seconds, "numbers that count up with time" if is_counter else "times", is_counter)


def _left_out(roles: list[Role], chosen: list[Role]) -> dict[str, str]:
    """The reason for each column that is neither a feature, nor a list's weights, nor `chosen` for another use."""
    in_use = [*chosen, *(role.weights for role in roles)]
    reasons = {}
    for role in roles:
        if any(role is used for used in in_use):
            continue
        if role.kind == "time":
            reasons[role.column.name] = "a time, which later rows will not repeat"
        elif role.kind == "none":
            reasons[role.column.name] = _reason(role)
    return reasons


def _label_lines(targets: list[Target]) -> list[str]:
    objectives = [target.label.objective for target in targets]
    if len(targets) == 1:
        lines = [setting_line(1, "label", targets[0].name, str(targets[0]))]
    else:
        lines = ["  label:", *(commented(f"    - {as_yaml(target.name)}", str(target)) for target in targets)]
    if "regression" in objectives:
        lines.append(setting_line(1, "objective", objectives if len(set(objectives)) > 1 else "regression"))
    return lines


def _metadata_lines(survey: Survey, used: list[Role], chosen: dict[str, Role]) -> list[str]:
    """The lines of the columns that say something about a row without being features."""
    lines = []
    if (time := chosen.get("time")) and time.moments:
        reason = f"read as {time.moments.reading}; only for the cut of data.valid"
        lines.append(setting_line(1, "time", as_column(time.column.name), reason))
    if weight := chosen.get("weight"):
        lines.append(setting_line(1, "weight", weight.column.name))
    group = chosen.get("group")
    user = next((role for role in used if role.kind == "id" and is_a_user(role.column.name)), None)
    has_auc = any(target.is_binary for target in survey.targets)
    if not group and user and has_auc and survey.extent.rows >= max(1000, 5 * user.column.num_distinct):
        group = user
    if group:
        lines.append(setting_line(1, "group", group.column.name, "gauc is the AUC within each of them"))
    return lines


def _feature_lines(survey: Survey, roles: list[Role]) -> list[str]:
    """The dense columns and the fields, for the `roles` that are features."""
    lines = []
    dense = [role for role in roles if role.kind in _DENSE]
    if dense:
        lines += ["  dense:", setting_line(2, "scale", "log")]
        if any(len(role.column.known_numbers) < survey.extent.rows * role.width for role in dense):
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
    if role.is_summed:
        settings["pooling"] = "sum"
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
