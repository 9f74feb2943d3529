"""Pinning a run's Delta and Iceberg tables to a version, so that all its trials and resumes read the same rows."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from rayrec.checkpoints.run_folder import RunFolder
from rayrec.config.keys import names_input
from rayrec.config.loading import flatten, merge
from rayrec.config.schema import Config
from rayrec.data.config import SYNTHETIC, Holdout
from rayrec.data.tables.names import Table, without_version
from rayrec.storage import Location
from rayrec.sweeps.folder import SweepFolder, holds_work
from rayrec.training.monitor import say


def with_pinned_tables(settings: Mapping[str, Any], config: Config, is_sweep: bool) -> dict[str, Any]:
    """The settings of `config`, with a version for each table: the one that the run began with, or else the latest."""
    recorded = _identity(RunFolder.of(config).root, is_sweep)
    before = dict(flatten(recorded.get("config", {})))
    pins = _Pins()
    changes: dict[str, Any] = {}
    for key, value in flatten(config.data.model_dump(mode="json"), "data."):
        if value and names_input(config, key) and (pinned := pins.apply(value, before.get(key))) != value:
            changes[key] = pinned
    if is_sweep:
        searched_before = recorded.get("tune", {}).get("space", {})
        for key, dimension in settings["tune"].get("space", {}).items():
            if names_input(config, key):
                changes.setdefault("tune.space", {})[key] = pins.apply(dimension, searched_before.get(key))
    return merge(settings, changes)


def _identity(root: Location, is_sweep: bool) -> dict[str, Any]:
    """What the folder has recorded of the work that is resumed. If that is damaged, claiming the folder says so."""
    if holds_work(root):
        with suppress(FileNotFoundError, ValueError):
            identity = (SweepFolder(root) if is_sweep else RunFolder(root)).identity.read_json()
            if isinstance(identity, dict) and isinstance(identity.get("config"), dict):
                return identity
    return {}


class _Pins:
    """Pins names. A table that is named several times gets one version, even if it changes meanwhile."""

    def __init__(self) -> None:
        self._latest: dict[str, str] = {}

    def apply(self, value: Any, recorded: Any) -> Any:
        """A setting with its tables pinned. `recorded` is what the run's folder has for the same key."""
        earlier = {without_version(name): name for name in _names_in(recorded) if _is_path(name)}

        def pinned(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: pinned(member) for key, member in item.items()}
            if isinstance(item, list | tuple):
                return list(map(pinned, item))
            return self._pinned(item, earlier) if isinstance(item, str) and _is_path(item) else item

        return pinned(value)

    def _pinned(self, name: str, earlier: Mapping[str, str]) -> str:
        location = Location.of(name)
        if (recorded := earlier.get(str(location))) is not None:
            if recorded == str(location):
                return name
            say(f"Reading {recorded}, the version that the run began with.")
            return recorded
        if name not in self._latest:
            table = None
            with suppress(OSError):  # opening the input says what is wrong with it
                table = Table.named(location)
            self._latest[name] = table.pinned() if table else name
        return self._latest[name]


def _is_path(name: str) -> bool:
    try:
        return not name.startswith(SYNTHETIC) and Holdout.of([name]) is None
    except ValueError:
        return False


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names_in(item)
