"""Encoded rows in files, as the cache and a shuffled copy keep them: one checksummed record for each part."""

import json
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from rayrec.data.formats.base import Chunk, Reader
from rayrec.data.rows import BadRow, Rows, as_plain_arrays, from_plain_arrays
from rayrec.errors import UserError
from rayrec.storage import Location

_HEADER = struct.Struct("<4Q")  # bytes of input, bytes of description, bytes of arrays, checksum
HEADER_BYTES = _HEADER.size
_ALIGNMENT = 8

Encoding = tuple[Rows, list[BadRow]]
"""The good rows of a chunk, encoded, and its bad rows."""
Part = tuple[int, Callable[[], Encoding]]
"""A chunk's bytes of input, and a call that gives its rows. A part that is skipped is not encoded."""


def make_private(folder: Location) -> None:
    """Create a local folder, or change it, so that only its owner can enter: rows are as private as their files."""
    if folder.is_local:
        os.makedirs(folder.path, mode=0o700, exist_ok=True)
        status = os.stat(folder.path)
        if status.st_mode & 0o077 and status.st_uid == os.geteuid():
            os.chmod(folder.path, 0o700)


def write_part(file: pa.NativeFile, nbytes: int, rows: Rows, bad_rows: list[BadRow]) -> None:
    """Append a record for `nbytes` of input: a header, a description in JSON, and the arrays, each padded to align."""
    arrays = as_plain_arrays(rows)
    shapes = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    description = json.dumps([shapes, list(map(astuple, bad_rows))]).encode()
    sections: list[Any] = []
    for content in (description, *(array.reshape(-1).view(np.uint8).data for array in arrays.values())):
        sections += [content, bytes(-len(content) % _ALIGNMENT)]
    body = b"".join(sections)
    file.write(_HEADER.pack(nbytes, len(description), len(body), xxhash.xxh3_64_intdigest(body, nbytes)))
    file.write(body)


def read_part(header: bytes, file: pa.NativeFile, file_size: int) -> Part:
    """The record whose `header` was just read from `file`. Raises ValueError if it is damaged."""
    if len(header) != HEADER_BYTES:
        raise ValueError("it is cut short")
    nbytes, description_bytes, body_bytes, checksum = _HEADER.unpack(header)
    body = file.read_buffer(min(body_bytes, file_size))
    if xxhash.xxh3_64_intdigest(body, nbytes) != checksum:
        raise ValueError("a checksum does not match")
    return nbytes, partial(_decode, body, description_bytes)


def _decode(body: pa.Buffer, description_bytes: int) -> Encoding:
    shapes, bad_rows = json.loads(body[:description_bytes].to_pybytes())
    arrays = {}
    offset = description_bytes
    for name, (dtype, shape) in shapes.items():
        offset += -offset % _ALIGNMENT
        arrays[name] = np.ndarray(shape, dtype, body, offset)
        offset += arrays[name].nbytes
    return from_plain_arrays(arrays), [BadRow(*fields) for fields in bad_rows]


class Extent(NamedTuple):
    """Where one record lies among the files of a folder."""

    file: str
    offset: int
    nbytes: int  # of its arrays


def read_extent(folder: Location, extent: Extent) -> Rows:
    """The rows of one record of a shuffled copy."""
    try:
        with (folder / extent.file).open() as file:
            file.seek(extent.offset)
            _, decode = read_part(file.read(HEADER_BYTES), file, file.size())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder / extent.file} cannot be read: {error}. Delete {folder} and repeat the command, which "
            "makes it again."
        ) from None
    return decode()[0]


class StoredReader(Reader):
    """A reader whose only split is one record of encoded rows. It also reports the `bad_rows` that it is given."""

    def __init__(self, folder: Location, extent: Extent, bad_rows: Sequence[BadRow] = ()) -> None:
        self.folder = folder
        self.extent = extent
        self.bad_rows = list(bad_rows)
        self.name = str(folder)

    def split_sizes(self) -> list[int]:
        return [self.extent.nbytes]

    def chunks(self, split: int) -> Iterator[Chunk]:
        raise TypeError("Encoded rows have no table to give. Read their `parts`.")

    def parts(self, split: int) -> Iterator[Part]:
        if self.folder.is_local:
            yield self.extent.nbytes, lambda: (read_extent(self.folder, self.extent), self.bad_rows)
        else:  # fetched now, which is when a group's splits are fetched side by side
            rows = read_extent(self.folder, self.extent)
            yield self.extent.nbytes, lambda: (rows, self.bad_rows)
