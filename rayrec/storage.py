"""Files on a local disk or behind a URI, through pyarrow's file systems.

Every request to an object store is repeated through its passing faults (`retries.py`).
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs as arrow_fs

from rayrec.credentials import holds_credentials
from rayrec.errors import StorageOutage, UserError
from rayrec.remote_files import REQUEST_BYTES, RemoteFile, Spool
from rayrec.retries import is_passing, mark_reached, retrying, without_waiting

T = TypeVar("T")

_URI = re.compile(r"(?P<root>[a-z][a-z0-9+]*://[^/?]*)(?P<path>.*?)(?P<options>\?\w+=.*)?")
_DRAFT = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{8}")


def is_uri(location: str) -> bool:
    return _URI.fullmatch(location) is not None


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
    """The pyarrow file system for a `scheme://bucket`, and the path of the bucket in it."""
    try:
        return arrow_fs.FileSystem.from_uri(root) if root else (arrow_fs.LocalFileSystem(), "")
    except (pa.ArrowException, OSError) as error:
        if is_passing(error, root):  # S3 is asked for the bucket's region
            raise
        raise UserError(f"Cannot open {root}: {error}") from None


class Fence(Protocol):
    """The right to change a folder, which another process can take away."""

    @property
    def folder(self) -> "Location": ...

    @property
    def drafts(self) -> "Location | None":
        """On a disk, the folder through which each change is renamed. It is gone once the right is."""

    @property
    def term(self) -> str:
        """On an object store, a name that is this holder's alone and sorts after every earlier holder's."""

    def check(self) -> None:
        """Raise if the right has been taken away."""


_fences: list[Fence] = []


@contextmanager
def behind(fence: Fence) -> Iterator[None]:
    """Make every write and delete in the fence's folder, by any thread of this process, depend on `fence`."""
    _fences.append(fence)
    mark_reached(fence.folder.store)  # by the process that took the folder
    try:
        yield
    except StorageOutage:
        raise
    except (OSError, UserError):
        with suppress(OSError), without_waiting():
            fence.check()  # a file may have vanished because a successor pruned it, and then that is the news
        raise
    finally:
        _fences.remove(fence)


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder. It holds only text, so it can be sent to other processes without credentials."""

    root: str  # scheme://bucket, or empty for the local disk
    path: str
    options: str = ""  # a URI's query, such as ?region=eu-west-1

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
    def store(self) -> str:
        """The bucket with its options, or nothing for the local disk."""
        return self.root + self.options

    @property
    def _fs(self) -> arrow_fs.FileSystem:
        return _file_system(self.store)[0]

    @property
    def _fs_path(self) -> str:
        return _file_system(self.store)[1] + self.path

    def _request(self, request: Callable[[], T]) -> T:
        return request() if self.is_local else retrying(self.store, request)

    def _change(self, change: Callable[[], object]) -> None:
        """Make a request that changes this location. The fence is checked before every attempt."""

        def attempt() -> None:
            self.check_fence()
            change()

        self._request(attempt)

    @property
    def fence(self) -> Fence | None:
        """The innermost fence that this process has put this location behind, if any."""
        return next((fence for fence in _fences[::-1] if self.is_within(fence.folder)), None)

    def check_fence(self) -> None:
        """Raise if another process has taken over the folder that this location lies in."""
        if fence := self.fence:
            fence.check()

    def is_within(self, folder: "Location") -> bool:
        """Whether this is `folder` or lies below it, going by the names alone."""
        return self.root == folder.root and f"{self.path}/".startswith(f"{folder.path.rstrip('/')}/")

    def info(self) -> arrow_fs.FileInfo:
        return self._request(lambda: self._fs.get_file_info(self._fs_path))

    def exists(self) -> bool:
        return self.info().type != arrow_fs.FileType.NotFound

    def is_same_file(self, other: "Location") -> bool:
        if self.is_local and other.is_local:
            return os.path.realpath(self.path) == os.path.realpath(other.path)
        return self == other

    def children(self, recursive: bool = False) -> "dict[Location, arrow_fs.FileInfo]":
        """What the folder holds, sorted by path; nothing if there is no such folder."""
        selector = partial(arrow_fs.FileSelector, allow_not_found=True, recursive=recursive)
        infos = self._request(lambda: self._fs.get_file_info(selector(self._fs_path)))
        start = len(self._fs_path.rstrip("/")) + 1
        return {self / info.path[start:]: info for info in sorted(infos, key=lambda info: info.path)}

    def open(self) -> pa.NativeFile:
        """Open the file for reading. An object is read ahead, and its stream outlasts passing faults."""
        if self.is_local:
            return self.open_directly()
        versions = set()

        def connect() -> pa.NativeFile:
            file = self.open_directly()
            versions.add((file.size(), file.metadata().get("ETag")))
            if len(versions) > 1:
                raise OSError(f"{self} was replaced while it was being read")
            return file

        return RemoteFile.of(self.store, connect)

    def open_directly(self) -> pa.NativeFile:
        """Arrow's own file, for which each read is one request and none is retried."""
        return self._fs.open_input_file(self._fs_path)

    def create(self) -> pa.NativeFile:
        """Open the file for writing as a stream. Unlike with `write`, a local reader can see a part of it.

        An object is uploaded when the stream is closed.
        """
        if not self.is_local:
            return pa.PythonFile(Spool(self.upload), mode="w")
        self.check_fence()
        os.makedirs(self.parent.path, exist_ok=True)
        return self._fs.open_output_stream(self._fs_path, compression=None)

    def upload(self, source: IO[bytes]) -> None:
        """Make an object of all that a seekable file holds."""

        def fill(stream: pa.NativeFile) -> None:
            source.seek(0)
            shutil.copyfileobj(source, stream, REQUEST_BYTES)

        self.upload_with(fill)

    def upload_with(self, fill: Callable[[pa.NativeFile], object]) -> None:
        """Make an object of what `fill` writes, without keeping a copy. After a passing fault it is called again."""

        def send() -> None:
            with self._fs.open_output_stream(self._fs_path, compression=None) as stream:
                fill(stream)

        self._change(send)

    def read(self) -> bytes:
        def read_if_small() -> bytes | None:
            with self.open_directly() as file:
                return file.read() if self.is_local or file.size() <= REQUEST_BYTES else None

        # A small object is read again from its start, since some are replaced all the time.
        if (content := self._request(read_if_small)) is not None:
            return content
        with self.open() as file:
            return file.read()

    def write(self, content: bytes, private: bool = False) -> None:
        """Replace the file atomically. On a disk, only its owner can read a `private` file."""

        def fill(path: str) -> None:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666), "wb") as file:
                file.write(content)

        try:
            if self.is_local:
                self._replace_with(fill)
            else:  # an object store shows an upload only when it is whole
                self.upload_with(lambda stream: stream.write(content))
        except OSError as error:
            raise UserError(f"Cannot write {self}: {os.strerror(error.errno) if error.errno else error}") from None

    def read_json(self) -> Any:
        return json.loads(self.read())

    def write_json(self, value: Any, private: bool = False) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n", private)

    def draft(self) -> "Location":
        """A hidden sibling to write first and then move here."""
        return self.parent / f".{self.name}.{uuid4().hex[:8]}"

    @property
    def draft_of(self) -> str | None:
        """If this is a draft, the name that it was to get."""
        match = _DRAFT.fullmatch(self.name)
        return match["target"] if match else None

    def move(self, target: "Location") -> None:
        """Rename a file. Between file systems it is copied and then deleted."""
        num_attempts = 0

        def rename() -> None:
            nonlocal num_attempts
            num_attempts += 1
            if num_attempts == 1 or self.exists() or not target.exists():  # or else only the answer was lost
                self._fs.move(self._fs_path, target._fs_path)

        if self.root == target.root:
            return target._change(rename)
        with self.open() as source:
            if target.is_local:
                with target.create() as copy:
                    copy.upload(source)
            else:
                target.upload(source)
        self.delete()

    def copy(self, target: "Location") -> None:
        """Copy a file that is never changed in place; on a local disk the two share their blocks."""

        def fill(path: str) -> None:
            try:
                os.link(self.path, path)
            except OSError:
                shutil.copyfile(self.path, path)

        if self.is_local:
            return target._replace_with(fill)
        target._change(lambda: self._fs.copy_file(self._fs_path, target._fs_path))

    def _replace_with(self, fill: Callable[[str], None]) -> None:
        """Have `fill` make a local draft, and rename that to this name."""
        self.check_fence()
        os.makedirs(self.parent.path, exist_ok=True)
        drafts = self._fenced_drafts()
        draft = (drafts / self.name if drafts else self).draft()
        try:
            fill(draft.path)
            os.replace(draft.path, self.path)
        except OSError:
            self.check_fence()
            raise
        finally:
            with suppress(OSError):
                os.unlink(draft.path)

    def _fenced_drafts(self) -> "Location | None":
        """The fence's folder of drafts, unless a link or a mount puts this file where no rename can reach it."""
        fence = self.fence
        if fence is None or fence.drafts is None:
            return None
        with suppress(OSError):
            if os.stat(self.parent.path).st_dev != os.stat(fence.folder.path).st_dev:
                return None
        return fence.drafts

    def sync(self) -> None:
        """Wait until a local folder and its files would survive a power cut."""
        if not self.is_local:
            return
        for location in [*self.children(), self]:
            descriptor = os.open(location.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self) -> None:
        """Delete a file or folder, if there is one. Behind a fence, nothing that a successor wrote there is deleted."""
        if self.fence and not self.is_local and self.info().type == arrow_fs.FileType.Directory:
            files = [file for file, info in self.children(recursive=True).items() if info.is_file]

            def delete_remaining() -> None:
                while files:
                    with suppress(FileNotFoundError):
                        self._fs.delete_file(files[0]._fs_path)
                    del files[0]

            self._change(delete_remaining)  # its check shows that all that was listed is from before any takeover
        else:
            self.delete_at_once()

    def delete_at_once(self) -> None:
        """As `delete`, with fewer requests, for a name that no successor will ever write to."""
        if drafts := self._fenced_drafts():
            self.check_fence()
            self.discard_through(drafts)
            self.check_fence()
        else:
            self._change(self._remove)

    def discard_through(self, drafts: "Location") -> None:
        """Delete a local file or folder by first renaming it into `drafts`. If that is gone, nothing happens."""
        discarded = drafts / uuid4().hex
        try:
            os.rename(self.path, discarded.path)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            if error.errno != errno.EXDEV:  # as for a folder in a container's lower layer
                raise
            discarded = self
        if os.path.islink(discarded.path):
            os.unlink(discarded.path)
        else:
            discarded._remove()

    def _remove(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            # Not `info`, whose wait would come between the fence's check and the deletion.
            if self._fs.get_file_info(self._fs_path).type == arrow_fs.FileType.Directory:
                self._fs.delete_dir(self._fs_path)
            else:
                self._fs.delete_file(self._fs_path)
