"""Reading a config from YAML and overrides, with messages that name the key."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rayrec import plugins
from rayrec.config.limits import MAX_CONFIG_BYTES, MAX_DEPTH, check_size, parse_yaml
from rayrec.errors import UserError, did_you_mean
from rayrec.settings import Settings, as_list

if TYPE_CHECKING:  # the schema imports torch, which reading a file does not need
    from rayrec.config.schema import Config

# Looking for a similar key is slow, and a config may have thousands of keys.
_MAX_COMPLAINTS = 20
_MAX_HINT_CANDIDATES = 1000

_PACKAGE = Path(__file__).parents[1]
SHIPPED = next(folder for folder in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if folder.is_dir())

S = TypeVar("S", bound=Settings)
ConfigSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Config"
Overrides = Sequence[str] | Mapping[str, Any]


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """`source` is a YAML file, a shipped config's name or a mapping; overrides are `KEY=VALUE` or a mapping."""
    return validate(read_settings(source, overrides))


def read_settings(source: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Everything that the user set, merged but not yet checked."""
    if isinstance(source, Settings):
        settings = source.as_dict()
    elif isinstance(source, Mapping):
        check_size(source, "The config")
        settings = _resolved(source, Path.cwd(), ())
    else:
        settings = _read_file(find_config(source), ())
    changes = list(overrides.items() if isinstance(overrides, Mapping) else map(_split_override, overrides))
    check_size([{key: value} for key, value in changes], "The list of overrides")
    for key, value in changes:
        _merge_into(settings, _with_absolute_code({key: value}, Path.cwd()))
    if not isinstance(source, Settings):  # which may be a stored model's
        check_size(settings, "The config")
        plugins.load(settings.get("code"))
    return settings


def validate(settings: Mapping[str, Any]) -> Config:
    """A `tune` section is left to sweeps."""
    from rayrec.config.schema import Config

    own = {key: value for key, value in settings.items() if key != "tune"}
    return check_section(Config, own, lambda: _known_keys(settings))


def check_section(schema: type[S], settings: Mapping[str, Any], known_keys: Callable[[], list[str]]) -> S:
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        # A value that fits no member of a union gets one complaint, not one for each member.
        by_key = {_key(details): details for details in reversed(error.errors())}
        keys, known_keys = list(reversed(by_key)), cache(known_keys)
        complaints = [_explain(key, by_key[key], known_keys) for key in keys[:_MAX_COMPLAINTS]]
        if len(keys) > _MAX_COMPLAINTS:
            complaints.append(f"There are mistakes in {len(keys) - _MAX_COMPLAINTS:,} more keys.")
        raise UserError("\n".join(complaints)) from None


def find_config(name: str | os.PathLike[str], beside: Path = Path()) -> Path:
    for path in (beside / os.path.expanduser(name), SHIPPED / f"{name}.yaml"):
        if os.path.isfile(path):  # which, unlike Path.is_file, takes a name that is too long for no file
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    hint = did_you_mean(str(name), shipped)
    raise UserError(f"{name!s:.1000} is neither a file nor a shipped config ({', '.join(shipped)}).{hint}")


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge and other values are replaced. Keys may be dotted."""
    merged = _copy_sections(base)
    _merge_into(merged, changes)
    return merged


def _copy_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _copy_sections(value) if isinstance(value, dict) else value for key, value in settings.items()}


def _merge_into(settings: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """In place, since a copy of a section for each of its dotted keys would take quadratic time."""
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        value = {rest: value} if rest else value
        if not isinstance(value, Mapping):
            settings[key] = value
            continue
        old = settings.get(key)
        section = old if isinstance(old, dict) else {}
        if key == "model" and "name" in section and value.get("name") not in (None, section["name"]):
            section = {}
        if key == "space":  # its keys stay dotted, and each is replaced whole
            section.update(_copy_sections(value))
        else:
            _merge_into(section, value)
        settings[key] = section


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, width=116, allow_unicode=True)


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extended_by:
        raise UserError(f"Configs extend one another in a loop, which leads back to {path}.")
    if len(extended_by) > MAX_DEPTH:
        raise UserError(f"Configs extend one another more than {MAX_DEPTH} deep, down to {path}.")
    with path.open("rb") as file:
        settings = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold keys and values, such as `seed: 0`.")
    check_size(settings, str(path))
    return _resolved(settings, path.parent, (*extended_by, path.resolve()))


def _resolved(settings: Mapping[str, Any], folder: Path, files: tuple[Path, ...]) -> dict[str, Any]:
    """The settings over those that they extend. `files` are the ones that have been read on the way here."""
    own = _with_absolute_code({key: value for key, value in settings.items() if key != "extends"}, folder)
    base = settings.get("extends")
    if base is None:
        return merge({}, own)
    if isinstance(base, list | tuple | Mapping):
        raise UserError("extends: expected the name of one config. That config may extend another.")
    return merge(_read_file(find_config(str(base), folder), files), own)


def _with_absolute_code(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file of code is found beside the config that names it."""
    if "code" not in settings:
        return settings
    names = [str(name) for name in as_list(settings["code"] or [])]
    if any("\0" in name for name in names):
        raise UserError("code: the name of a file or module cannot hold a zero byte.")
    return settings | {"code": [str((folder / name).resolve()) if plugins.is_file(name) else name for name in names]}


def _split_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise UserError(f"An override should read KEY=VALUE, but one is just {key!r}.")
    if text.startswith(("[", "{", '"', "'")):
        return key, parse_yaml(text, f"The value of {key}")
    # Other values stay text for the schema to convert: YAML would read `run.dir=010` as 8, and `*.tsv` not at all.
    return key, None if text in ("null", "None", "~", "") else text


def _key(details: ErrorDetails) -> str:
    if details["type"] == "extra_forbidden":
        return ".".join(map(str, details["loc"]))
    return ".".join(part for part in details["loc"] if isinstance(part, str) and part.replace(".", "_").isidentifier())


def _explain(key: str, details: ErrorDetails, known_keys: Callable[[], list[str]]) -> str:
    if details["type"] == "extra_forbidden":
        key = next(flatten({key: details["input"]}))[0]
        known = known_keys()
        if len(known) > _MAX_HINT_CANDIDATES:
            known = [name for name in known if name.startswith(key.rpartition(".")[0])][:_MAX_HINT_CANDIDATES]
        same_leaf = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
        hint = did_you_mean(key, known) if "." in key or not same_leaf else ""
        return f"Unknown key {key:.200}.{hint or (f' Did you mean {same_leaf[0]}?' if same_leaf else '')}"
    if details["type"] == "value_error":
        reason = str(details.get("ctx", {}).get("error"))
    elif details["type"] == "missing":
        reason = "it is not set"
    elif details["type"] == "model_type":
        reason = "expected a section of keys and values"
    else:
        reason = f"{details['msg']}, not {details['input']!r:.80}"
    return f"{key}: {reason}" if key else reason


def _known_keys(settings: Mapping[str, Any]) -> list[str]:
    """The keys that a misspelt one may have meant, given the task, the model and the names in `settings`."""
    from rayrec.config.keys import schema_fields
    from rayrec.config.schema import Config
    from rayrec.tasks.registry import TASKS

    task = str(settings.get("task")) if str(settings.get("task")) in TASKS else "click"
    model = settings.get("model")
    name = str(model.get("name")) if isinstance(model, dict) else ""
    defaults = Config.model_validate({"task": task, "model": {"name": name} if name in TASKS[task].model_types else {}})
    keys = [key for key, _ in flatten(defaults.as_dict())]
    given = [key for key, _ in flatten(settings)]
    for field in schema_fields(defaults):
        if field.is_mapping and field.subsection:
            prefix = f"{field.key}."
            entries = {key.removeprefix(prefix).partition(".")[0] for key in given if key.startswith(prefix)}
            keys += [f"{prefix}{entry}.{key}" for entry in entries for key in field.subsection.model_fields]
    return [*keys, "tune.trials", "tune.space"]
