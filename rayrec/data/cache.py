"""Encoded rows on disk, so that later epochs, runs and trials need not parse and hash again.

An entry holds one split's chunks as they were encoded, before any shuffling, so it changes no batch. Its name is a
hash of the file's identity and of every setting that shapes the rows. The cache is never needed: whatever goes wrong
with it, the file is read instead.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import pyarrow as pa
from pydantic import NonNegativeFloat, field_validator

from rayrec.data.files import InputFile
from rayrec.data.stored_rows import HEADER_BYTES, Encoding, Part, make_private, read_part, write_part
from rayrec.settings import Settings
from rayrec.storage import Location, absolute_output

_END = b"end of this entry".ljust(HEADER_BYTES, b".")
_LAST_USE = "last-use"
_INPUT_FOLDER = re.compile(r"[0-9a-f]{32}")
_DRAFT = re.compile(r"\.(\d+\.rows|last-use)\.[0-9a-f]{8}")
_ABANDONED_SECONDS = 86_400  # for a draft in a store that has no locks


class CacheConfig(Settings):
    use: Literal["auto"] | bool = "auto"
    """`auto` always reads the cache, and fills it in sweeps and in runs of several epochs."""
    dir: str | None = None
    """By default `~/.cache/rayrec/rows`; on several nodes, `.rayrec-cache` beside the run folder."""
    max_gb: NonNegativeFloat = 20
    """The files used least recently make room. Data that would not fit is not cached."""

    @field_validator("dir")
    @classmethod
    def _make_absolute(cls, value: str | None) -> str | None:
        return value and absolute_output(value)


@dataclass(frozen=True)
class CachedInput:
    """The entries of one input."""

    folder: Location
    files: list[InputFile]
    allowance: float  # bytes that may be written for a byte of input; zero only reads

    def entry(self, split: int) -> Location:
        return self.folder / f"{split}.rows"

    def parts(self, split: int, size: int, encode: Callable[[], Iterator[Part]]) -> Iterator[Part]:
        """From the cache if the split is there; otherwise from `encode`, and into the cache."""
        done = 0
        try:
            for part in _read(self.entry(split)):
                yield part
                done += 1
            return
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            with suppress(OSError):
                self.entry(split).delete()
        if done or not self.allowance:
            yield from islice(encode(), done, None)
        else:
            yield from self._writing(self.entry(split), encode(), self.allowance * size + 4096)

    def _writing(self, entry: Location, parts: Iterator[Part], room: float) -> Generator[Part, None, None]:
        draft, file = entry.draft(), None
        offered = written = 0
        held = ExitStack()

        def create() -> pa.NativeFile:
            created = draft.create()
            if draft.is_local:  # the lock ends with the process, which tells `tidy` a live draft from a dead one
                with suppress(OSError):
                    held.enter_context(_locked(draft))
            return created

        def encode_and_write(nbytes: int, encode: Callable[[], Encoding]) -> Encoding:
            nonlocal file, written
            encoding = encode()
            with suppress(OSError):
                if written == offered - 1:  # no part before this one was skipped, or failed to fit
                    file = file or create()
                    write_part(file, nbytes, *encoding)
                    written += file.tell() <= room
            return encoding

        try:
            for nbytes, encode in parts:
                offered += 1
                yield nbytes, partial(encode_and_write, nbytes, encode)
            with suppress(OSError):
                if written == offered and all(each.is_unchanged() for each in self.files):
                    file = file or create()
                    file.write(_END)
                    file.close()
                    draft.move(entry)
        finally:
            with suppress(OSError):
                if file:
                    file.close()
            with suppress(OSError):
                draft.delete()
            held.close()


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
    """Raises OSError if someone else holds the lock."""
    with open(draft.path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _is_abandoned(draft: Location) -> bool:
    if draft.is_local:
        with suppress(OSError), _locked(draft):
            return True
    return time.time() - (draft.info().mtime_ns or 0) / 1e9 > _ABANDONED_SECONDS


def mark_used(folder: Location) -> None:
    make_private(folder)
    (folder / _LAST_USE).write(b"")


def _read(entry: Location) -> Iterator[Part]:
    with entry.open() as file:
        size = file.size()
        while (header := file.read(HEADER_BYTES)) != _END:
            yield read_part(header, file, size)
