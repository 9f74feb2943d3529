"""Finding input files, and telling whether one has changed."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from glob import glob

import pyarrow as pa
import xxhash
from pyarrow.fs import FileInfo

from rayrec.data.frames.layout import frame_name
from rayrec.data.table_folders import refuse_enclosing_table, refuse_table
from rayrec.data.tables.names import Table
from rayrec.data.tables.part import TableFile, TablePart
from rayrec.errors import StorageOutage, UserError, did_you_mean
from rayrec.remote_files import RemoteFile
from rayrec.retries import mark_reached, retrying
from rayrec.storage import Location, is_uri

_WILDCARD = re.compile(r"[*?\[]")
# The length of a file's first record can look like zlib's two bytes, but zeros follow it. Arrow's gzip reads zlib too.
_CODECS = {
    "gzip": rb"\x1f\x8b\x08|x[\x01\x9c\xda](?!..\0{4})",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "bz2": rb"BZh\d(1AY|\x17rE)",
}
_NO_DATA = (".crc", ".db", "_$folder$")
_STORES = ("s3://", "gs://", "gcs://", "hdfs://", "abfs://", "abfss://", "file://")
# Trials of a sweep may prepare the same data at once, and so write the same bytes again under a reader.
_PREPARED = re.compile(r"/prepared/[\da-f]{32}/")
_MAX_LIST_BYTES = 2**26
TYPICAL_COMPRESSION = 4
"""The ratio by which the size of a compressed file is guessed before it is read."""


@dataclass
class _Seen:
    """What reading has shown of a file. It travels with the file to the processes that read it later."""

    host: str = field(default_factory=socket.gethostname)
    listed_ns: int = field(default_factory=time.time_ns)
    version: str | None = None
    content_hash: str | None = None
    magic: bytes | None = None


_checks_under_way: "dict[int, Future[pa.NativeFile]]" = {}  # by the id of an InputFile


@dataclass(frozen=True)
class InputFile:
    """A file as it was when it was listed. Opening it fails once it has other content."""

    location: Location
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no program can set it back
    table: TablePart | None = field(default=None, compare=False, repr=False)
    """If it was listed as a file of a Delta or Iceberg table, what that table says about it."""
    _seen: _Seen = field(default_factory=_Seen, init=False, compare=False, repr=False)

    def __str__(self) -> str:
        """Its name in messages, which for a part of a stored frame is the frame's."""
        return frame_name(self.location) or str(self.location)

    @classmethod
    def of(cls, location: Location, info: FileInfo) -> "InputFile":
        changed_ns = os.stat(location.path).st_ctime_ns if location.is_local else 0
        return cls(location, info.size, info.mtime_ns or 0, changed_ns)

    def is_unchanged(self) -> bool:
        """Whether not even its metadata has changed."""
        if self.location.is_local:
            return InputFile.of(self.location, self.location.info()) == self
        # Times are never compared with the listing's: MinIO lists milliseconds, and gives a single object seconds.
        with retrying(self.location.store, self.location.open_directly) as file:
            return file.size() == self.size and self._seen.version in (None, self._remote_version(file))

    def open(self) -> pa.NativeFile:
        """Open the file's raw bytes, after checking that it is still the file that was listed."""
        if self.location.is_local:
            return self._open_checked()
        mark_reached(self.location.store)  # by the process that listed the file
        return RemoteFile.of(self.location.store, self._open_shared)

    def _open_shared(self) -> pa.NativeFile:
        """As `_open_checked`, but threads that open an object at the same time share one request."""
        own: Future[pa.NativeFile] = Future()
        check = _checks_under_way.setdefault(id(self), own)
        if check is own:
            try:
                own.set_result(self._open_checked())
            except BaseException as error:
                own.set_exception(error)
            finally:
                del _checks_under_way[id(self)]
        return check.result()

    def _open_checked(self) -> pa.NativeFile:
        try:
            file = self.location.open_directly()
        except FileNotFoundError:
            if self.table:
                raise _gone_from_table(self.location) from None
            raise
        try:
            self._check_content(file)
        except BaseException:
            file.close()
            raise
        return file

    def first_bytes(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(count)

    def codec(self) -> str | None:
        """The name of its compression, judged by its first bytes, or None."""
        if self._seen.magic is None:
            self._seen.magic = self.first_bytes(8)
        return codec_of(self._seen.magic)

    def stream(self, codec: str | None) -> pa.NativeFile:
        """Open the file's content, decompressed with `codec`."""
        return pa.input_stream(self.open(), compression=codec)

    @contextmanager
    def reading(self, codec: str | None, position: Callable[[], int] | None = None) -> Iterator[pa.NativeFile]:
        """As `stream`, but errors become UserErrors, and the file is checked for changes again at the end."""
        with self.explaining(position), self.stream(codec) as stream:
            try:
                yield stream
            except OSError:
                self.open().close()  # a file that was overwritten only seems to be damaged
                raise
            if codec or self.location.is_local:  # a short read is not worth a second request to an object store
                self.open().close()

    @contextmanager
    def explaining(self, position: Callable[[], int] | None = None) -> Iterator[None]:
        """Turn an OSError into a UserError that names this file, and the byte that `position` gives."""
        try:
            yield
        except OSError as error:
            where = f" past byte {position()}" if position else ""
            raise UserError(f"{self} cannot be read{where}: {error}") from None

    def content_hash(self) -> str:
        """A hash of the whole file. From now on, a change of its times alone does not count as a change."""
        with self.open() as file:
            self._seen.content_hash = _hash_of(file)
        return self._seen.content_hash

    def _check_content(self, file: pa.NativeFile) -> None:
        """Raise UserError if the file has changed since it was listed.

        It judges as a resumed run does: by the content if that was hashed, and otherwise by size and time.
        """
        if self.location.is_local:
            status = os.stat(self.location.path)
            version = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
            known = self._seen.version or f"{self.modified_ns}:{self.changed_ns}"
            is_same = status.st_mtime_ns == self.modified_ns  # a chmod or a new link alters only the other time
            if socket.gethostname() != self._seen.host and status.st_ctime_ns < self._seen.listed_ns:
                is_same = True  # each node may have a copy of its own, with its own times
        else:
            version = self._remote_version(file)
            known = self._seen.version or version
            is_same = version == known
        if file.size() != self.size:
            is_same = False
        elif _PREPARED.search(self.location.path):
            is_same = True
        elif self._seen.content_hash:
            is_same = version == known or _hash_of(file) == self._seen.content_hash
        if not is_same:
            raise UserError(
                f"{self} changed while it was being read. Put the earlier file back, or start again on the new one."
            )
        self._seen.version = version

    def _remote_version(self, file: pa.NativeFile) -> str:
        """The ETag of an object, or else its time of modification.

        That is never compared with the listing's time, which some stores round differently.
        """
        tag = file.metadata().get("ETag")
        return tag.decode() if tag else str(self.location.info().mtime_ns)


def _hash_of(file: pa.NativeFile) -> str:
    digest = xxhash.xxh3_128()
    while data := file.read(2**22):
        digest.update(data)
    file.seek(0)
    return digest.hexdigest()


def codec_of(start: bytes) -> str | None:
    """The compression of a file that begins with `start`, or None."""
    return next((codec for codec, magic in _CODECS.items() if re.match(magic, start, re.DOTALL)), None)


def find_files(name: str) -> list[InputFile]:
    """The files that a path, folder, glob or URI stands for, sorted by path; or those that a text file lists.

    A Delta or Iceberg table stands for the files that its log names.
    """
    files = _matching_files(name)
    is_one_file = files[0].location == Location.of(name)
    if not is_one_file:
        return files
    if not (listed := _listed_inputs(files[0])):
        # A shell turns a glob into single files. Only a list is taken to name a table's current ones.
        refuse_enclosing_table(files[0].location, [files[0].location])
        return files
    matches = []
    for line, entry in listed.items():
        try:
            matches += _matching_files(entry)
        except UserError as error:
            raise UserError(f"{name}, line {line}: {error}") from None
    return matches


def _listed_inputs(file: InputFile) -> dict[int, str]:
    """The inputs that a list of files names, by line number. Empty if `file` is no such list.

    A file is a list if one of its first lines is the path of a file, or if its name ends in .list.
    """

    def entries(text: bytes) -> dict[int, str]:
        lines = enumerate(map(str.strip, text.decode("utf-8-sig", "replace").splitlines()), 1)
        return {number: line for number, line in lines if line and not line.startswith("#")}

    def resolved(entry: str) -> str:
        """The full name of an entry. Paths start at the list's folder or, as in Paddle, at the working folder."""
        if is_uri(entry) or entry.startswith(("/", "~")):
            return entry
        beside = str(file.location.parent / entry)
        return entry if file.location.is_local and not glob(beside) and glob(entry) else beside

    def is_input(entry: str) -> bool:
        if is_uri(entry):
            return entry.startswith(_STORES)
        if not re.search("[a-zA-Z]", entry) or re.search(r"[\t,;|]", entry):
            return False
        try:
            path = resolved(entry)
            return Location.of(path).exists() or bool(_WILDCARD.search(entry) and _matching_files(path))
        except StorageOutage:
            raise
        except (OSError, UserError, ValueError):
            return False

    head = file.first_bytes(2**12)
    if b"\0" in head or file.size > _MAX_LIST_BYTES:
        return {}
    if not file.location.name.endswith(".list") and not any(map(is_input, list(entries(head).values())[:3])):
        return {}
    return {number: resolved(entry) for number, entry in entries(file.location.read()).items()}


def _matching_files(name: str) -> list[InputFile]:
    """The files that a path, folder, glob or URI stands for. Raises UserError if there are none."""
    location = Location.of(name)
    info = location.info()
    if (not info.is_file or ".metadata.json" in location.name) and (table := Table.named(location)):
        if not (files := table.files()):
            raise UserError(f"{name} holds no rows.")
        return list(map(_file_of_table, files))
    if info.is_file:
        matches = {location: info}
    elif location.exists():
        matches = _visible_files(location, ["**"])
        refuse_enclosing_table(location, matches)
    elif wildcard := _WILDCARD.search(location.path):
        folder = Location(location.root, location.path[: wildcard.start()], location.options).parent
        matches = _visible_files(folder, location.path[len(folder.path) :].strip("/").split("/"))
        refuse_enclosing_table(folder, matches)
    else:
        siblings = [] if location.parent.info().is_file else [child.name for child in location.parent.children()]
        raise UserError(f"{name} does not exist.{did_you_mean(location.name, siblings)}")
    if not matches:
        raise UserError(f"{name} holds no data files.")
    return [InputFile.of(path, info) for path, info in matches.items()]


def _file_of_table(file: TableFile) -> InputFile:
    """An object is not asked for: the log gives its size, and a table never changes one."""
    if not file.location.is_local:
        return InputFile(file.location, file.size, 0, 0, file.part)
    if not (info := file.location.info()).is_file:
        raise _gone_from_table(file.location)
    return replace(InputFile.of(file.location, info), table=file.part)


def _gone_from_table(file: Location) -> UserError:
    return UserError(f"{file} is gone, though this version of its table needs it. The table may have been vacuumed.")


def _visible_files(folder: Location, pattern: Sequence[str]) -> dict[Location, FileInfo]:
    """Files that match `pattern`, or lie in a folder that does. Markers such as _SUCCESS and .crc are no data."""
    head, *rest = pattern
    matches = _visible_files(folder, rest) if head == "**" and rest else {}
    children = folder.children()
    if folder.is_local and os.path.isdir(folder.path):
        for name in os.listdir(folder.path):  # Arrow's listing leaves out broken links
            if folder / name not in children and _is_wanted(name, head) and os.path.islink((folder / name).path):
                raise UserError(f"{folder / name} is a link to nothing.")
    for child, info in children.items():
        if not _is_wanted(child.name, head):
            continue
        if not info.is_file:
            matches |= _visible_files(child, pattern if head == "**" else rest or ["**"])
        elif not rest and not child.name.endswith(_NO_DATA):
            matches[child] = info
    if matches:
        refuse_table(folder, [child.name for child in children])
    return dict(sorted(matches.items()))


def _is_wanted(name: str, pattern: str) -> bool:
    return not name.startswith((".", "_")) and fnmatchcase(name, pattern)
