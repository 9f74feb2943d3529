"""The manifest of a checkpoint or model: its typed content, and how it is read and written with its checksum."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

import xxhash

from rayrec.checkpoints.stored_format import migrated
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.base import Curves, Metrics

MANIFEST = "manifest.json"
Role = Literal["weights", "state", "profile"]
"""Scoring needs the files of weights. Only further training needs those of state. A model may have a profile."""


class Damaged(UserError):
    """A stored file is missing, or is not what was written."""


class FileEntry(TypedDict):
    """What the manifest says about one file."""

    of: str
    """Whose data it holds: `dense`, `learned` for the fitted state, `profile`, or the name of a table collection."""
    role: Role
    rank: int
    """The rank that wrote it."""
    checksum: str


class StoredState(TypedDict):
    """The keys of a stored RunState that are read without restoring the run.

    A checkpoint has all the fields of RunState. A model has `step` and, if it was validated there, that validation.
    """

    step: int
    evaluated_step: NotRequired[int | None]
    metrics: NotRequired[Metrics]
    curves: NotRequired[Curves]
    position: NotRequired[list[int]]
    best_step: NotRequired[int | None]
    bad_rows: NotRequired[list[list[Any]]]


class Manifest(TypedDict):
    """The content of `manifest.json`, without its own checksum."""

    format: int
    ranks: int
    """How many ranks wrote the files."""
    config: dict[str, Any]
    state: StoredState
    code: NotRequired[dict[str, str]]
    """The digests of the plug-ins' code. Format 1 has none."""
    files: dict[str, FileEntry]


def read_manifest(folder: Location) -> Manifest:
    """The manifest in `folder`, checked and migrated to the current format. Raises Damaged."""
    try:
        content = (folder / MANIFEST).read_json()
        is_intact = content.pop("checksum", None) == _manifest_checksum(content)
        # Also if the checksum differs: a later format may compute it otherwise, and its refusal says to upgrade.
        content = migrated(content, folder)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise Damaged(f"{folder / MANIFEST} is missing or damaged.")
    return cast(Manifest, content)


def write_manifest(folder: Location, manifest: Manifest) -> None:
    """Write the manifest, which makes the files that it lists a checkpoint or a model."""
    quotes_input = bool(manifest["state"].get("bad_rows"))
    (folder / MANIFEST).write_json({**manifest, "checksum": _manifest_checksum(manifest)}, private=quotes_input)


def checksum(content: bytes) -> str:
    hasher = xxhash.xxh3_64()
    hasher.update(content)  # unlike the function that does it all, this lets other threads run
    return hasher.hexdigest()


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return checksum(json.dumps(manifest, sort_keys=True).encode())
