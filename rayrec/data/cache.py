"""Encoded rows on disk, so that later epochs, runs and trials need not parse and hash again.

An entry holds one split's chunks as they were encoded, before any shuffling, so it changes no batch. Its name is a
hash of the file's identity and of every setting that shapes the rows. The cache is never needed: whatever goes wrong
with it, the file is read instead, and no outage of its store is waited out.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import pyarrow as pa
from pydantic import NonNegativeFloat, field_validator

from rayrec.data.files import InputFile
from rayrec.data.stored_rows import HEADER_BYTES, Encoding, Part, make_private, read_part, write_part
from rayrec.remote_files import Spool
from rayrec.retries import is_passing, without_waiting
from rayrec.settings import Settings
from rayrec.storage import Location, absolute_output

_END = b"end of this entry".ljust(HEADER_BYTES, b".")
_LAST_USE = "last-use"
_INPUT_FOLDER = re.compile(r"[0-9a-f]{32}")
_DRAFT = re.compile(r"\.(\d+\.rows|last-use)\.[0-9a-f]{8}")
_ABANDONED_SECONDS = 86_400  # for a draft in a store that has no locks


class CacheConfig(Settings):
    use: Literal["auto"] | bool = "auto"
    """Whether the cache is used. `auto` always reads it, and writes to it in sweeps and in runs of several epochs."""
    dir: str | None = None
    """The cache's folder. By default it is `~/.cache/rayrec/rows` or, on several nodes, `.rayrec-cache` beside the run
    folder."""
    max_gb: NonNegativeFloat = 20
    """The largest size of the cache, in gigabytes. The files that were used least recently are dropped first, and data
    that would not fit is not cached."""

    @field_validator("dir")
    @classmethod
    def _make_absolute(cls, value: str | None) -> str | None:
        return value and absolute_output(value)


@dataclass(frozen=True)
class CachedInput:
    """The cache's folder for one input, which has an entry for each of its splits."""

    folder: Location
    files: list[InputFile]
    allowance: float
    """How many bytes may be written for a byte of input. With zero, the cache is only read."""

    def entry(self, split: int) -> Location:
        return self.folder / f"{split}.rows"

    def parts(self, split: int, size: int, encode: Callable[[], Iterator[Part]]) -> Iterator[Part]:
        """The parts of a split: from the cache if it is there, and otherwise from `encode` and into the cache."""
        num_read = 0
        try:
            stored = _read(self.entry(split))
            while part := _next_without_waiting(stored):
                yield part
                num_read += 1
            return
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:  # the file gives the remaining parts
            if not is_passing(error, self.folder.store):
                with suppress(OSError), without_waiting():
                    self.entry(split).delete()
        if num_read or not self.allowance:
            yield from islice(encode(), num_read, None)
            return
        with closing(_EntryWriter(self.entry(split), max_bytes=self.allowance * size + 4096)) as writer:
            for part in encode():
                yield writer.recording(part)
            writer.publish(self.files)


class _EntryWriter:
    """Writes a split's parts to a draft as they are encoded. The draft becomes the entry only if it has them all.

    For an object store the draft is a spool on this machine, since an upload appears only when it is whole.
    """

    def __init__(self, entry: Location, max_bytes: float) -> None:
        self._entry = entry
        self._max_bytes = max_bytes
        self._draft = entry.draft()
        self._file: pa.NativeFile | None = None
        self._cleanup = ExitStack()
        self._num_offered = 0
        self._num_written = 0

    def recording(self, part: Part) -> Part:
        """The same part, which is also written if its rows are asked for."""
        nbytes, encode = part
        self._num_offered += 1
        return nbytes, partial(self._encode_and_write, nbytes, encode)

    def publish(self, files: list[InputFile]) -> None:
        """Make the draft the entry, unless a part is missing or one of the input's `files` has changed meanwhile."""
        with suppress(OSError), without_waiting():
            if self._num_written == self._num_offered and all(file.is_unchanged() for file in files):
                draft = self._open_draft()
                draft.write(_END)
                draft.close()
                if self._entry.is_local:
                    self._draft.move(self._entry)

    def close(self) -> None:
        if self._entry.is_local:
            if self._file is not None:
                with suppress(OSError):
                    self._file.close()
            with suppress(OSError):
                self._draft.delete()
        self._cleanup.close()

    def _encode_and_write(self, nbytes: int, encode: Callable[[], Encoding]) -> Encoding:
        encoding = encode()
        if self._num_written == self._num_offered - 1:  # no earlier part was skipped, or failed to fit
            with suppress(OSError):
                draft = self._open_draft()
                write_part(draft, nbytes, *encoding)
                if draft.tell() <= self._max_bytes:
                    self._num_written += 1
        return encoding

    def _open_draft(self) -> pa.NativeFile:
        if self._file is not None:
            return self._file
        if self._entry.is_local:
            self._file = self._draft.create()
            with suppress(OSError):  # the lock ends with the process, which tells `tidy` a live draft from a dead one
                self._cleanup.enter_context(_locked(self._draft))
        else:
            spool = Spool(self._entry.upload)
            self._cleanup.callback(spool.discard)
            self._file = pa.PythonFile(spool, mode="w")
        return self._file


def make_room(root: Location, wanted: Mapping[Location, float], max_bytes: float) -> None:
    """Drop the inputs used least recently until the rest, with the expected bytes of the `wanted`, fit."""
    sizes: dict[Location, float] = {}
    last_use: dict[Location, int] = {}
    for file, info in root.children(recursive=True).items():
        if info.is_file and file.parent.parent == root and _INPUT_FOLDER.fullmatch(file.parent.name):
            sizes[file.parent] = sizes.get(file.parent, 0) + info.size
            if file.name == _LAST_USE:  # also the proof that the folder is the cache's
                last_use[file.parent] = info.mtime_ns
    total = sum(max(sizes.get(folder, 0), wanted.get(folder, 0)) for folder in last_use.keys() | wanted.keys())
    for folder in sorted(last_use.keys() - wanted.keys(), key=last_use.__getitem__):
        if total > max_bytes:
            folder.delete()
            total -= sizes[folder]


def tidy(root: Location) -> None:
    """Delete the drafts that killed processes left, and close the cache's own folders to other users.

    The root keeps its mode, since it may be a folder that holds other things too.
    """
    for folder in root.children():
        with suppress(OSError):  # on a shared disk, some folders are other users'
            if not _INPUT_FOLDER.fullmatch(folder.name) or not (folder / _LAST_USE).exists():
                continue
            make_private(folder)
            names = os.listdir(folder.path) if folder.is_local else [file.name for file in folder.children()]
            for name in filter(_DRAFT.fullmatch, names):
                if _is_abandoned(folder / name):
                    (folder / name).delete()


@contextmanager
def _locked(draft: Location) -> Iterator[None]:
    """Hold the lock of a local draft. Raises OSError if another process holds it."""
    with open(draft.path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _is_abandoned(draft: Location) -> bool:
    """Whether no process is writing the draft any more."""
    if draft.is_local:
        with suppress(OSError), _locked(draft):
            return True
    return time.time() - (draft.info().mtime_ns or 0) / 1e9 > _ABANDONED_SECONDS


def mark_used(folder: Location) -> None:
    """Create an input's folder if need be, and note that it was used just now."""
    make_private(folder)
    (folder / _LAST_USE).write(b"")


def _next_without_waiting(parts: Iterator[Part]) -> Part | None:
    with without_waiting():
        return next(parts, None)


def _read(entry: Location) -> Iterator[Part]:
    """The parts of an entry. Raises ValueError on reaching a damaged one."""
    with entry.open() as file:
        size = file.size()
        while (header := file.read(HEADER_BYTES)) != _END:
            yield read_part(header, file, size)
