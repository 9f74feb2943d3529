"""The data that a Python call is given, as names that the rest of rayrec can open."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.config.loading import ConfigSource, Overrides
    from rayrec.storage import Location

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]
Data: TypeAlias = Any
"""A file, folder, glob or URI, a pandas or Polars frame, an Arrow table or a Ray Dataset; or a list of them."""


@contextmanager
def as_inputs(data: Data, name: str = "data") -> Iterator[list[str]]:
    """The names of the inputs that `data` stands for. They can be read until the block ends.

    Frames are stored in a temporary folder on this machine, and messages call them `name`.
    """
    from rayrec.api.frames import is_frame
    from rayrec.settings import as_list

    if not (given := as_list(data)) or not all(isinstance(one, str | os.PathLike) or is_frame(one) for one in given):
        raise UserError(
            "Give the data as a file, folder, glob or URI, a pandas or Polars frame, an Arrow table or a Ray Dataset, "
            "or as a list of them."
        )
    with with_frames_stored({name: data}) as stored:
        yield list(map(os.fspath, as_list(stored[name])))


@contextmanager
def as_config(config: ConfigSource, overrides: Overrides = ()) -> Iterator[dict[str, Any]]:
    """The settings of a config, with names in place of its frames. They can be read until the block ends."""
    from rayrec.config.loading import read_settings

    with with_frames_stored(read_settings(config, overrides)) as settings:
        yield settings


@contextmanager
def with_frames_stored(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Settings or overrides, with each frame replaced by the name of a temporary copy that lasts for the block."""
    from rayrec.api.frames import store
    from rayrec.storage import Location

    with tempfile.TemporaryDirectory(prefix="rayrec-") as scratch:
        named, frames = name_frames(settings, Location.of(scratch))
        for folder, frame in frames.items():
            store(frame, folder)
        yield named


def name_frames(settings: Mapping[str, Any], parent: Location) -> tuple[dict[str, Any], dict[Location, Any]]:
    """The settings with a folder in `parent` in place of each frame, and the frames by folder. Nothing is written.

    A frame is named after its key. One that is given twice is one input, as a file would be.
    """
    from rayrec.api.frames import is_frame
    from rayrec.data.frames.layout import frame_folder

    frames = {}
    folders = {}  # by the id of a frame

    def named(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: named(member, f"{key}.{name}") for name, member in value.items()}
        if isinstance(value, list | tuple) and not all(isinstance(item, str | int | float) for item in value):
            return [named(item, f"{key}({number})") for number, item in enumerate(value)]
        if not is_frame(value):
            return value
        if id(value) not in folders:
            folders[id(value)] = frame_folder(parent, key.replace("/", "_"))
            frames[folders[id(value)]] = value
        return str(folders[id(value)])

    return {key: named(value, key) for key, value in settings.items()}, frames
