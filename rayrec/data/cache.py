"""Encoded rows on disk, so that later epochs, runs and trials need not parse and hash again.

An entry holds one split's chunks as they were encoded, before any shuffling, so it changes no batch. Its name is a
hash of the file's identity and of every setting that shapes the rows. The cache is never needed: whatever goes wrong
with it, the file is read instead.
"""

import json
import re
import struct
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import NonNegativeFloat, field_validator

from rayrec.data.files import InputFile
from rayrec.data.rows import BadRow, Rows, as_plain_arrays, from_plain_arrays
from rayrec.settings import Settings
from rayrec.storage import Location, absolute_output

ENCODING_VERSION = 1  # part of every key: raise it when the same file and settings would encode differently
_RECORD = struct.Struct("<4Q")  # bytes of input, bytes of description, bytes of arrays, checksum
_END = b"end of this entry".ljust(_RECORD.size, b".")
_ALIGNMENT = 8
_LAST_USE = "last-use"

Encoding = tuple[Rows, list[BadRow]]
Part = tuple[int, Callable[[], Encoding]]
"""A chunk's bytes of input, and a call that gives its rows. A part that is skipped is not encoded."""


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
        except (OSError, ValueError, struct.error):
            with suppress(OSError):
                self.entry(split).delete()
        if done or not self.allowance:
            yield from islice(encode(), done, None)
        else:
            yield from self._writing(self.entry(split), encode(), self.allowance * size + 4096)

    def _writing(self, entry: Location, parts: Iterator[Part], room: float) -> Generator[Part, None, None]:
        draft, file = entry.draft(), None
        offered = written = 0

        def encode_and_write(nbytes: int, encode: Callable[[], Encoding]) -> Encoding:
            nonlocal file, written
            encoding = encode()
            with suppress(OSError):
                if written == offered - 1:  # no part before this one was skipped, or failed to fit
                    file = file or draft.create()
                    _write(file, nbytes, *encoding)
                    written += file.tell() <= room
            return encoding

        try:
            for nbytes, encode in parts:
                offered += 1
                yield nbytes, partial(encode_and_write, nbytes, encode)
            with suppress(OSError):
                if written == offered and all(each.is_unchanged() for each in self.files):
                    file = file or draft.create()
                    file.write(_END)
                    file.close()
                    draft.move(entry)
        finally:
            with suppress(OSError):
                if file:
                    file.close()
            with suppress(OSError):
                draft.delete()


def entry_key(*identity: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr((ENCODING_VERSION, *identity)).encode())


def make_room(root: Location, wanted: Mapping[Location, float], max_bytes: float) -> None:
    """Drop the inputs used least recently until the rest, with the expected bytes of the `wanted`, fit."""
    sizes: dict[Location, float] = {}
    last_use: dict[Location, int] = {}
    for file, info in root.children(recursive=True).items():
        if info.is_file and file.parent.parent == root and re.fullmatch(r"[0-9a-f]{32}", file.parent.name):
            sizes[file.parent] = sizes.get(file.parent, 0) + info.size
            if file.name == _LAST_USE:  # also the proof that the folder is the cache's
                last_use[file.parent] = info.mtime_ns
    total = sum(max(sizes.get(folder, 0), wanted.get(folder, 0)) for folder in last_use.keys() | wanted.keys())
    for folder in sorted(last_use.keys() - wanted.keys(), key=last_use.__getitem__):
        if total > max_bytes:
            folder.delete()
            total -= sizes[folder]


def mark_used(folder: Location) -> None:
    (folder / _LAST_USE).write(b"")


def _write(file: pa.NativeFile, nbytes: int, rows: Rows, bad_rows: list[BadRow]) -> None:
    rows = as_plain_arrays(rows)
    shapes = {name: [array.dtype.str, array.shape] for name, array in rows.items()}
    description = json.dumps([shapes, list(map(astuple, bad_rows))]).encode()
    pieces: list[Any] = [description, *(array.reshape(-1).view(np.uint8).data for array in rows.values())]
    body = b"".join(part for piece in pieces for part in (piece, bytes(-len(piece) % _ALIGNMENT)))
    file.write(_RECORD.pack(nbytes, len(description), len(body), xxhash.xxh3_64_intdigest(body, nbytes)))
    file.write(body)


def _read(entry: Location) -> Iterator[Part]:
    with entry.open() as file:
        size = file.size()
        while (header := file.read(_RECORD.size)) != _END:
            nbytes, description_bytes, body_bytes, checksum = _RECORD.unpack(header)
            body = file.read_buffer(min(body_bytes, size))
            if xxhash.xxh3_64_intdigest(body, nbytes) != checksum:
                raise ValueError("damaged")
            yield nbytes, partial(_decode, body, description_bytes)


def _decode(body: pa.Buffer, description_bytes: int) -> Encoding:
    shapes, bad_rows = json.loads(body[:description_bytes].to_pybytes())
    rows, at = {}, description_bytes
    for name, (dtype, shape) in shapes.items():
        at += -at % _ALIGNMENT
        rows[name] = np.ndarray(shape, dtype, body, at)
        at += rows[name].nbytes
    return from_plain_arrays(rows), [BadRow(*fields) for fields in bad_rows]
