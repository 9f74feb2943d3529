"""Files on a local disk or behind a URI, through pyarrow's file systems."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs as arrow_fs

from rayrec.errors import UserError

_URI = re.compile(r"(?P<root>[a-z][a-z0-9+]*://[^/?]*)(?P<path>.*?)(?P<options>\?\w+=.*)?")
_SECRET = re.compile(
    r"^[\w+]+://[^/?]*:[^?]*@|[?&][^=]*(key|secret|token|sig|password|credential)[^=]*=", re.IGNORECASE
)


def is_uri(location: str) -> bool:
    return _URI.fullmatch(location) is not None


def holds_credentials(uri: str) -> bool:
    return _SECRET.search(uri) is not None


def absolute(location: str) -> str:
    """A name for `location` that means the same in every process and is safe to log."""
    location = location.removeprefix("file://")
    if not is_uri(location):
        return os.path.abspath(os.path.expanduser(location))
    if holds_credentials(location):
        raise UserError(
            "A URI holds credentials, which would end up in run folders and logs. Put them in the environment "
            "(AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY) or in the provider's credentials file."
        )
    return location.rstrip("/")


def absolute_output(location: str) -> str:
    """As `absolute`, but never inside a job's uploaded working directory, which Ray deletes."""
    if not is_uri(location) and "working_dir_files" in Path.cwd().parts:
        return absolute(str(Path.home() / "rayrec" / os.path.expanduser(location)))
    return absolute(location)


@cache
def _file_system(root: str) -> tuple[arrow_fs.FileSystem, str]:
    try:
        return arrow_fs.FileSystem.from_uri(root) if root else (arrow_fs.LocalFileSystem(), "")
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot open {root}: {error}") from None


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder. It holds only text, so it can be sent to other processes without credentials."""

    root: str  # scheme://bucket, or empty for the local disk
    path: str
    options: str = ""

    @classmethod
    def of(cls, location: "str | os.PathLike[str]") -> "Location":
        text = absolute(os.fspath(location))
        uri = _URI.fullmatch(text)
        return cls(uri["root"], uri["path"].rstrip("/"), uri["options"] or "") if uri else cls("", text)

    def __str__(self) -> str:
        return f"{self.root}{self.path}{self.options}"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.root, f"{self.path.rstrip('/')}/{name}", self.options)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.root, self.path.rpartition("/")[0] or ("" if self.root else "/"), self.options)

    @property
    def is_local(self) -> bool:
        return not self.root

    @property
    def _fs(self) -> arrow_fs.FileSystem:
        return _file_system(self.root + self.options)[0]

    @property
    def _fs_path(self) -> str:
        return _file_system(self.root + self.options)[1] + self.path

    def info(self) -> arrow_fs.FileInfo:
        return self._fs.get_file_info(self._fs_path)

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_same_file(self, other: "Location") -> bool:
        return (
            os.path.realpath(self.path) == os.path.realpath(other.path)
            if self.is_local and other.is_local
            else self == other
        )

    def children(self, recursive: bool = False) -> "dict[Location, arrow_fs.FileInfo]":
        """What the folder holds, sorted by path; nothing if there is no such folder."""
        found = self._fs.get_file_info(arrow_fs.FileSelector(self._fs_path, allow_not_found=True, recursive=recursive))
        start = len(self._fs_path.rstrip("/")) + 1
        return {self / info.path[start:]: info for info in sorted(found, key=lambda info: info.path)}

    def open(self) -> pa.NativeFile:
        return self._fs.open_input_file(self._fs_path)

    def create(self) -> pa.NativeFile:
        if self.is_local:
            os.makedirs(self.parent.path, exist_ok=True)
        return self._fs.open_output_stream(self._fs_path, compression=None)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write(self, content: bytes) -> None:
        """Readers see the old content or the new, never a part."""
        draft = self.draft() if self.is_local else self  # an object store shows an upload only when it is whole
        try:
            with draft.create() as file:
                file.write(content)
            if draft != self:
                draft.move(self)
        except OSError as error:
            if draft != self:
                draft.delete()
            raise UserError(f"Cannot write {self}: {os.strerror(error.errno) if error.errno else error}") from None

    def read_json(self) -> Any:
        return json.loads(self.read())

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")

    def draft(self) -> "Location":
        """A hidden sibling to write first and then move here."""
        return self.parent / f".{self.name}.{uuid4().hex[:8]}"

    def move(self, target: "Location") -> None:
        if self.root == target.root:
            return self._fs.move(self._fs_path, target._fs_path)
        with self.open() as source, target.create() as copy:
            copy.upload(source)
        self.delete()

    def copy(self, target: "Location") -> None:
        """Copy a file that is never changed in place; on a local disk the two share their blocks."""
        if self.is_local:
            os.makedirs(target.parent.path, exist_ok=True)
            with suppress(OSError):
                return os.link(self.path, target.path)
        self._fs.copy_file(self._fs_path, target._fs_path)

    def sync(self) -> None:
        """Wait until a local folder and its files would survive a power cut."""
        for each in [*self.children(), self] if self.is_local else ():
            descriptor = os.open(each.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.info().type == arrow_fs.FileType.Directory:
                self._fs.delete_dir(self._fs_path)
            else:
                self._fs.delete_file(self._fs_path)
