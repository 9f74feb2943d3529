"""The lines with which a run introduces itself: which inputs were found, and what was set."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rayrec.config.schema import Config
from rayrec.data.config import Holdout
from rayrec.data.source import Source
from rayrec.inspection.wording import as_yaml, counted, listed
from rayrec.settings import Settings
from rayrec.training import status
from rayrec.training.plan import Plan
from rayrec.training.status import titled

_LONGEST_VALUE = 60
_MOST_SETTINGS = 40
_SHOWN_APART = ("task", "model.name", "run.dir", "data.train", "data.valid", "data.test")


def introduce(plan: Plan, more: Mapping[str, Iterable[str]] = {}) -> None:
    """Tell the user what is about to run. `more` has further lists of entries by their titles."""
    config = plan.config
    status.say(titled("task", f"{config.task}, with the model {config.as_dict()['model'].get('name')}"))
    for source in plan.inputs.values():
        status.say(titled(source.key, _describe_input(source)))
    if not plan.source_keys("valid") and config.data.holdout:  # it is split off when the data is prepared
        status.say(titled("valid", _describe_holdout(config.data.holdout)))
    for title, entries in {"settings": [*changed_settings(config), "(the rest is in config.yaml)"], **more}.items():
        status.say_folded(titled(title, "  ".join(entries)))
    status.begin_lines()


def assignment(key: str, value: Any) -> str:
    """A setting as `KEY=VALUE`. A long value is cut short."""
    text = value if isinstance(value, str) else as_yaml(value)
    return f"{key}={text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + '...'}"


def changed_settings(config: Config) -> list[str]:
    """The settings that the user gave and that differ from their defaults."""
    changed = [
        assignment(key, value) for key, value in _changes(config, config.as_dict(), None) if key not in _SHOWN_APART
    ]
    if len(changed) > _MOST_SETTINGS:
        return [*changed[:_MOST_SETTINGS], f"and {len(changed) - _MOST_SETTINGS:,} more"]
    return changed


def _changes(section: Settings, dumped: Mapping[str, Any], default: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The keys of a section that were changed, each with its value in `dumped`.

    `default` is what the section's parent would have held. It can differ from the defaults of the section's class.
    """
    for name, field in type(section).model_fields.items():
        if name not in section.model_fields_set or name not in dumped:
            continue
        value = getattr(section, name)
        usual = getattr(default, name) if type(default) is type(section) else field.default
        if isinstance(value, Settings) and isinstance(dumped[name], dict):
            yield from _changes(value, dumped[name], usual, f"{prefix}{name}.")
        elif isinstance(value, dict) and value and all(isinstance(entry, Settings) for entry in value.values()):
            # Such as the fields, whose own settings would fill the screen.
            yield f"{prefix}{name}", f"[{listed(value, most=3)}]"
        elif usual not in (value, dumped[name]):
            yield f"{prefix}{name}", dumped[name]


def _describe_input(source: Source) -> str:
    if source.selection.holdout and source.selection.held_out:
        return _describe_holdout(source.selection.holdout)
    name = source.name if len(source.name) <= 200 else f"{source.name[:200]}..."
    if not source.files:
        return name
    return f"{name} ({counted(len(source.files), 'file')}, {_size_text(sum(file.size for file in source.files))})"


def _describe_holdout(holdout: Holdout) -> str:
    return f"{holdout.text}, held out of the training input"


def _size_text(nbytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return counted(nbytes, "byte")
