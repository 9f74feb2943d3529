"""Finding input files, and telling whether one has changed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pyarrow as pa
import xxhash
from pyarrow.fs import FileInfo

from rayrec.errors import UserError, did_you_mean
from rayrec.storage import Location

_WILDCARD = re.compile(r"[*?\[]")
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY": "bz2"}


@dataclass(frozen=True)
class InputFile:
    location: Location
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no program can set it back

    def __str__(self) -> str:
        return str(self.location)

    @classmethod
    def of(cls, location: Location, info: FileInfo) -> "InputFile":
        return cls(
            location, info.size, info.mtime_ns or 0, os.stat(location.path).st_ctime_ns if location.is_local else 0
        )

    def is_unchanged(self) -> bool:
        return InputFile.of(self.location, self.location.info()) == self

    def first_bytes(self, count: int) -> bytes:
        with self.location.open() as file:
            return file.read(count)

    def codec(self) -> str | None:
        start = re.sub(rb"^BZh\d", b"BZh9", self.first_bytes(8))
        return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)

    def stream(self, codec: str | None) -> pa.NativeFile:
        return pa.input_stream(self.location.open(), compression=codec)

    def content_hash(self) -> str:
        digest = xxhash.xxh3_128()
        with self.location.open() as file:
            while piece := file.read(2**22):
                digest.update(piece)
        return digest.hexdigest()


def find_files(name: str) -> list[InputFile]:
    """The files that a path, folder, glob or URI stands for, sorted by path."""
    location = Location.of(name)
    info = location.info()
    if info.is_file:
        found = {location: info}
    elif location.exists():
        found = _visible_files(location, ["**"])
    elif wildcard := _WILDCARD.search(location.path):
        folder = Location(location.root, location.path[: wildcard.start()], location.options).parent
        found = _visible_files(folder, location.path[len(folder.path) :].strip("/").split("/"))
    else:
        siblings = [] if location.parent.info().is_file else [child.name for child in location.parent.children()]
        raise UserError(f"{name} does not exist.{did_you_mean(location.name, siblings)}")
    if not found:
        raise UserError(f"{name} holds no data files.")
    return [InputFile.of(path, info) for path, info in found.items()]


def _visible_files(folder: Location, pattern: Sequence[str]) -> dict[Location, FileInfo]:
    """Files that match `pattern`, or lie in a folder that does. Markers such as _SUCCESS and .crc are no data."""
    head, rest = pattern[0], pattern[1:]
    found = _visible_files(folder, rest) if head == "**" and rest else {}
    for child, info in folder.children().items():
        if child.name.startswith((".", "_")) or not fnmatchcase(child.name, head):
            continue
        if not info.is_file:
            found |= _visible_files(child, pattern if head == "**" else rest or ["**"])
        elif not rest:
            found[child] = info
    return dict(sorted(found.items()))
