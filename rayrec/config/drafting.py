"""Drafting a config from a sample of the data, for the command `rayrec init` and for its Python call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import create_model

from rayrec.config.loading import Overrides, check_section, read_settings
from rayrec.data.config import DataConfig
from rayrec.errors import UserError, did_you_mean
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.settings import Settings, as_list
from rayrec.storage import Location, is_uri
from rayrec.tasks.registry import DEFAULT_TASK, TASKS

_DATA_KEYS = [key for key in DataConfig.model_fields if key not in ("train", "sources", "main")]


def draft_config(
    data: Sequence[str],
    label: str | Sequence[str] | None = None,
    task: str = DEFAULT_TASK,
    overrides: Overrides = (),
    out: str | None = None,
    force: bool = False,
) -> Draft:
    """Draft a config for the inputs `data`, and write it to the file `out` if one is named.

    `label` is what a click model predicts. `overrides` may set keys of `data`, and those of `features` that the task
    lets a user settle. An existing `out` is replaced only with `force`.
    """
    if task not in TASKS:
        raise UserError(f"There is no task {task!r}. The tasks are {', '.join(TASKS)}.{did_you_mean(task, TASKS)}")
    settings = read_settings({}, overrides)
    for section, keys in settings.items():
        if section not in ("data", "features") or not isinstance(keys, dict):
            raise UserError(f"init takes keys of data and of features, as in data.separator=';', and not {section}.")
    given = settings.get("data", {})
    if refused := [key for key in given if key not in _DATA_KEYS]:
        raise UserError(f"Of data, init takes {', '.join(_DATA_KEYS)}; not data.{refused[0]}.")
    reading = check_section(DataConfig, given | {"train": list(data)}, lambda: _DATA_KEYS)
    if out is not None:
        _check_output(out, reading.train or [], force)
    labels = [] if label is None else [str(name) for name in as_list(label)]
    features = settings.get("features", {})
    _check_features(TASKS[task].features_type, features, labels)
    drafted = TASKS[task].draft_config(reading, DraftOptions(labels, features))
    if out is not None:
        Location.of(out).write(drafted.text.encode())
    return Draft(drafted.text, drafted.summary, drafted.warnings)


def _check_features(features_type: type[Settings], features: dict[str, Any], labels: list[str]) -> None:
    """Refuse the keys of `features` that a config could not have, as loading the draft would."""
    if not features:
        return
    if labels and "label" in features_type.model_fields:
        features = features | {"label": labels}
    section = create_model("Section", __base__=Settings, features=(features_type, ...))
    check_section(section, {"features": features}, lambda: [f"features.{key}" for key in features_type.model_fields])


def _check_output(out: str, inputs: list[str], force: bool) -> None:
    """Refuse a path for the config that would replace a file, or that would later be read as data."""
    if is_uri(out):
        raise UserError("A config is read from a local file, so -o takes no URI.")
    path = Path(out).expanduser().resolve()
    for name in inputs:
        source = Path(name).resolve()
        if path == source:
            raise UserError(f"{out} is the data itself. Name another file.")
        inside = path.is_relative_to(source) and not any(part[0] in "._" for part in path.relative_to(source).parts)
        if inside or path.match(str(source)):
            raise UserError(f"{out} would lie in {name} and be read as data. Put it elsewhere.")
    if path.is_dir():
        raise UserError(f"{out} is a folder. Name a file, such as {Path(out) / 'config.yaml'}.")
    if path.exists() and not force:
        raise UserError(f"{out} exists already. Name another file, or replace it with --force.")
