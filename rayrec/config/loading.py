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
    """Read and check a config.

    `source` is a YAML file, a shipped config's name or a mapping. Overrides are `KEY=VALUE` texts or a mapping.
    """
    return validate(read_settings(source, overrides))


def read_settings(source: ConfigSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Everything that the user set, merged but not yet checked. This also runs the plug-in code that it names."""
    if isinstance(source, Settings):
        settings = source.as_dict()
    elif isinstance(source, Mapping):
        check_size(source, "The config")
        settings = _with_extended(source, Path.cwd(), ())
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
    """Check settings and make a Config of them. A `tune` section is left for sweeps to check."""
    from rayrec.config.schema import Config

    run_settings = {key: value for key, value in settings.items() if key != "tune"}
    return check_section(Config, run_settings, lambda: _known_keys(settings))


def check_section(schema: type[S], settings: Mapping[str, Any], known_keys: Callable[[], list[str]]) -> S:
    """Check settings against `schema`, and raise a UserError with a line for each wrong key.

    `known_keys` is called only to suggest a key in place of an unknown one.
    """
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        # A value that fits no member of a union gets one complaint, not one for each member.
        by_key = {_dotted_key(details): details for details in reversed(error.errors())}
        keys = list(reversed(by_key))
        known_keys = cache(known_keys)
        complaints = [_explain(key, by_key[key], known_keys) for key in keys[:_MAX_COMPLAINTS]]
        if len(keys) > _MAX_COMPLAINTS:
            complaints.append(f"There are mistakes in {len(keys) - _MAX_COMPLAINTS:,} more keys.")
        raise UserError("\n".join(complaints)) from None


def find_config(name: str | os.PathLike[str], beside: Path = Path()) -> Path:
    """The file that `name` stands for: a path that counts from `beside`, or else a shipped config."""
    for path in (beside / os.path.expanduser(name), SHIPPED / f"{name}.yaml"):
        if os.path.isfile(path):  # which, unlike Path.is_file, takes a name that is too long for no file
            return path
    shipped = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
    hint = did_you_mean(str(name), shipped)
    raise UserError(f"{name!s:.1000} is neither a file nor a shipped config ({', '.join(shipped)}).{hint}")


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes` applied. Sections merge, other values are replaced, and keys may be dotted."""
    merged = _copy_sections(base)
    _merge_into(merged, changes)
    return merged


def _copy_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _copy_sections(value) if isinstance(value, dict) else value for key, value in settings.items()}


def _merge_into(settings: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """As `merge`, but in place, since a copy of a section for each of its dotted keys would take quadratic time."""
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        value = {rest: value} if rest else value
        if not isinstance(value, Mapping):
            settings[key] = value
            continue
        old = settings.get(key)
        section = old if isinstance(old, dict) else {}
        if key == "model" and "name" in section and value.get("name") not in (None, section["name"]):
            section = {}  # another model does not have the keys of the one before
        if key == "space":  # its keys stay dotted, and each is replaced whole
            section.update(_copy_sections(value))
        else:
            _merge_into(section, value)
        settings[key] = section


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested settings with its dotted key. An empty section counts as a value."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def to_yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=None, width=116, allow_unicode=True)


def _read_file(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """The settings of a YAML file, over those that it extends. `extended_by` are the files that led here."""
    if path.resolve() in extended_by:
        raise UserError(f"Configs extend one another in a loop, which leads back to {path}.")
    if len(extended_by) > MAX_DEPTH:
        raise UserError(f"Configs extend one another more than {MAX_DEPTH} deep, down to {path}.")
    with path.open("rb") as file:
        settings = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} should hold keys and values, such as `seed: 0`.")
    check_size(settings, str(path))
    return _with_extended(settings, path.parent, (*extended_by, path.resolve()))


def _with_extended(settings: Mapping[str, Any], folder: Path, files: tuple[Path, ...]) -> dict[str, Any]:
    """The settings over those that they extend. `files` are the ones that have been read on the way here."""
    changes = _with_absolute_code({key: value for key, value in settings.items() if key != "extends"}, folder)
    base = settings.get("extends")
    if base is None:
        return merge({}, changes)
    if isinstance(base, list | tuple | Mapping):
        raise UserError("extends: expected the name of one config. That config may extend another.")
    return merge(_read_file(find_config(str(base), folder), files), changes)


def _with_absolute_code(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`settings` with the files in `code` made absolute. They count from the `folder` of the config that names them."""
    if "code" not in settings:
        return settings
    names = [str(name) for name in as_list(settings["code"] or [])]
    if any("\0" in name for name in names):
        raise UserError("code: the name of a file or module cannot hold a zero byte.")
    return settings | {"code": [str((folder / name).resolve()) if plugins.is_file(name) else name for name in names]}


def _split_override(override: str) -> tuple[str, Any]:
    """The key and the value of `KEY=VALUE`."""
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise UserError(f"An override should read KEY=VALUE, but one is just {key!r}.")
    if text.startswith(("[", "{", '"', "'")):
        return key, parse_yaml(text, f"The value of {key}")
    # Other values stay text for the schema to convert: YAML would read `run.dir=010` as 8, and `*.tsv` not at all.
    return key, None if text in ("null", "None", "~", "") else text


def _dotted_key(details: ErrorDetails) -> str:
    """The config key of a pydantic error, without the list indices and union members that pydantic adds."""
    if details["type"] == "extra_forbidden":
        return ".".join(map(str, details["loc"]))
    return ".".join(part for part in details["loc"] if isinstance(part, str) and part.replace(".", "_").isidentifier())


def _explain(key: str, details: ErrorDetails, known_keys: Callable[[], list[str]]) -> str:
    """One line for the user about a pydantic error."""
    if details["type"] == "extra_forbidden":
        key, _ = next(flatten({key: details["input"]}))
        return f"Unknown key {key:.200}.{_hint_for(key, known_keys())}"
    if details["type"] == "value_error":
        reason = str(details.get("ctx", {}).get("error"))
    elif details["type"] == "missing":
        reason = "it is not set"
    elif details["type"] == "model_type":
        reason = "expected a section of keys and values"
    else:
        reason = f"{details['msg']}, not {details['input']!r:.80}"
    return f"{key}: {reason}" if key else reason


def _hint_for(key: str, known: list[str]) -> str:
    """A sentence that suggests a known key in place of an unknown one, or nothing."""
    section, _, leaf = key.rpartition(".")
    if len(known) > _MAX_HINT_CANDIDATES:
        known = [name for name in known if name.startswith(section)][:_MAX_HINT_CANDIDATES]
    same_leaf = next((name for name in known if name.endswith(f".{leaf}")), None)
    if same_leaf is None:
        return did_you_mean(key, known)
    # A bare name such as `lr` lacks its section, and is no misspelling.
    similar = did_you_mean(key, known) if "." in key else ""
    return similar or f" Did you mean {same_leaf}?"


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
