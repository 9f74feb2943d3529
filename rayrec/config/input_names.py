"""Which files the name of an input covers, including files that are yet to be written."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from rayrec.config.keys import names_input
from rayrec.config.loading import flatten
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.storage import Location


def resolved(location: Location) -> Location:
    """`location` with its symbolic links followed, if it is local."""
    return Location("", os.path.realpath(location.path)) if location.is_local else location


def would_read(source: Location, file: Location) -> bool:
    """Whether the file, folder or glob `source` would stand for `file`, if there were one."""
    return source.root == file.root and any(
        _matches(pattern.path.split("/"), path.path.split("/"))
        for pattern, path in ((source, file), (resolved(source), resolved(file)))
    )


def check_run_is_outside_inputs(config: Config, folder: Location) -> None:
    """Refuse a run folder within an input. Its files would be read as rows on a resume, and by every later run."""
    for key, names in flatten(config.data.model_dump(), "data."):
        if not names or not names_input(config, key):
            continue
        for name in names:
            if would_read(Location.of(name), folder / "metrics.jsonl"):
                raise UserError(f"{folder} lies within the input {name}. Choose a run.dir outside it.")


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a pattern covers a path, both split at slashes.

    As when inputs are listed, a folder stands for all below it, and a wildcard passes over hidden names.
    """
    if not pattern:
        return not any(map(_is_hidden, parts))
    if not parts:
        return False
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or (not _is_hidden(parts[0]) and _matches(pattern, parts[1:]))
    is_match = pattern[0] == parts[0] or (not _is_hidden(parts[0]) and fnmatchcase(parts[0], pattern[0]))
    return is_match and _matches(pattern[1:], parts[1:])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))
