"""Recognising the folders of table formats, in which a log, and not the listing, says which files hold the rows."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache

from rayrec.errors import UserError
from rayrec.storage import Location

# By the name of an entry in the table's folder: what the table is, and a file that a common name must hold.
_MARKERS = {
    "_delta_log": ("a Delta Lake table", None),
    ".hoodie": ("a Hudi table", None),
    "_spark_metadata": ("the output of a Spark stream", None),
    "metadata": ("an Iceberg table", r".*\.metadata\.json(\.gz)?|version-hint\.text"),
    "snapshot": ("a Paimon table", r"snapshot-\d+"),
    "_versions": ("a Lance table", r".*\.manifest"),
}
_READABLE = ("_delta_log", "metadata")  # see tables/
# Hive pads its write ids to seven digits, so a folder such as delta_20240301_20240302 is not taken for one.
_HIVE_ACID_FOLDER = re.compile(r"((delete_)?delta_\d{7}_\d{7}(_\d{4})?|base_\d{7})(_v\d+)?")
_DUCKLAKE_FILE = re.compile(r"ducklake-[\da-f-]{36}(-delete)?\.parquet")
_WRITTEN_BY_AN_ENGINE = re.compile(r".*\.(parquet|orc|avro|lance)|part-.*|(bucket_)?\d+(_\d+)?(\.\w+)?")


def is_table(folder: Location, marker: str) -> bool:
    """Whether `folder` is that of a table of the format that has the entry `marker`."""
    try:
        return (folder / marker).exists() and _kind_of_table(folder, marker) is not None
    except OSError:  # whoever lists the folder next says why
        return False


def refuse_table(folder: Location, names: Collection[str]) -> None:
    """Raise UserError if `folder`, whose entries have the given names, is that of a table."""
    for name in names:
        kind = _kind_of_table(folder, name)
        if kind and name in _READABLE:
            raise UserError(
                f"{folder} is {kind}, as its {name} shows, so its log says which files hold its rows. Name that "
                "folder itself as the input, and choose partitions or rows with data.where."
            )
        if kind:
            raise UserError(
                f"{folder} is {kind}, as its {name} shows, and rayrec cannot read those: the folder also holds files "
                "that were deleted, replaced or never committed. Export the table as plain Parquet, or give a text "
                "file that lists its current data files, one path a line."
            )


def refuse_enclosing_table(start: Location, files: Iterable[Location]) -> None:
    """Raise UserError if `files`, which were found at `start`, belong to a table whose folder lies above it."""
    if not any(_WRITTEN_BY_AN_ENGINE.fullmatch(file.name) for file in files):
        return
    paths = [start, Location.of(os.path.realpath(start.path))] if start.is_local else [start]
    for inner in dict.fromkeys(paths):
        while (folder := inner.parent) != inner:
            refuse_table(folder, [inner.name])
            if "=" not in folder.name:  # a partition is no table, and there may be thousands to ask about
                refuse_table(folder, _markers_in(folder) if folder.is_local else _remote_markers_in(folder))
            inner = folder


def _kind_of_table(folder: Location, name: str) -> str | None:
    """What kind of table the entry `name` shows `folder` to be, in words, or None."""
    if _HIVE_ACID_FOLDER.fullmatch(name):
        return "a Hive ACID table"
    if _DUCKLAKE_FILE.fullmatch(name):
        return "a DuckLake table"
    if name not in _MARKERS:
        return None
    kind, proof = _MARKERS[name]
    if proof is None:
        return kind
    with suppress(OSError):  # it is a file, or not ours to list
        if any(re.fullmatch(proof, child.name) for child in (folder / name).children()):
            return kind
    return None


def _markers_in(folder: Location) -> list[str]:
    """The names of _MARKERS that `folder` has.

    Each is asked for by name, since a folder above the input may be huge, or closed to this user.
    """
    markers = []
    with suppress(OSError):
        for name in _MARKERS:
            if (folder / name).exists():
                markers.append(name)
    return markers


_remote_markers_in = lru_cache(1024)(_markers_in)
