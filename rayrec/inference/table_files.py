"""The files of a stored model's tables, held in memory or mapped, and how each kind travels in a pickle."""

import ctypes
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from mmap import MADV_RANDOM
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.embeddings.shards import KEYS
from rayrec.embeddings.stored import StoredPart
from rayrec.optim.row_store import WEIGHTS

_pickle_whole = ContextVar("pickle_whole", default=False)


@contextmanager
def pickling_mapped_tables_whole() -> Iterator[None]:
    """Make the pickles of this block carry the rows of mapped tables, for a reader that cannot see their files."""
    token = _pickle_whole.set(True)
    try:
        yield
    finally:
        _pickle_whole.reset(token)


def open_part(snapshot: Snapshot, name: str, mmap: bool, dim: int) -> StoredPart:
    """Open the file `name` of a model's tables, whose rows have `dim` values: mapped, or read into memory."""
    entry = snapshot.manifest["files"][name]
    location = snapshot.folder / name
    if mmap:
        return _MappedPart.open(_TableFile(os.path.abspath(location.path), entry["checksum"], entry["rank"], dim))
    return StoredPart(entry["rank"], *_arrays_in(snapshot.read_file(name), dim, str(location)))


class _TableFile(NamedTuple):
    """What another process needs to map the same file."""

    path: str
    checksum: str
    rank: int
    dim: int


class _Version(NamedTuple):
    """What the file system says of a file. Writing, replacing or moving it changes this."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, path: str) -> "_Version | None":
        try:
            status = os.stat(path)
        except OSError:
            return None
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


class _MappedPart(StoredPart):
    """A part that stays in its file. It is pickled as the file's name, for as long as the file is still there."""

    file: _TableFile
    version: _Version | None

    @classmethod
    def open(cls, file: _TableFile, checked: _Version | None = None) -> "_MappedPart":
        """Map a file. Its checksum is verified, unless it is still the version that was `checked` before."""
        try:
            before = _Version.of(file.path)
            with pa.memory_map(file.path) as mapping:  # the buffer holds no file open, and there may be thousands
                content = mapping.read_buffer()
            intact = (checked is not None and before == checked) or _checksum(file.path) == file.checksum
        except FileNotFoundError:
            raise Damaged(f"{file.path} is missing.") from None
        if not intact or _Version.of(file.path) != before:
            raise Damaged(f"{file.path} is damaged.")
        # A row that is not in the cache should cost one page of reading, not a run of them.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(content.address), ctypes.c_size_t(content.size), MADV_RANDOM)
        part = cls(file.rank, *_arrays_in(content, file.dim, file.path))
        part.file = file
        part.version = before
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        if not _pickle_whole.get() and _Version.of(self.file.path) == self.version:
            return _reopen, (self.file, self.version)
        return StoredPart, (self.rank, self.keys, self.weights)  # a mapping outlives its file


def _reopen(file: _TableFile, checked: _Version | None) -> StoredPart:
    """Map the file of a part that is being unpickled."""
    try:
        return _MappedPart.open(file, checked)
    except Damaged:
        raise Damaged(
            f"This pickled model keeps its tables in {file.path}, which is missing here or has changed. "
            "Load the model with mmap=False to make its pickles carry the tables."
        ) from None


def _checksum(path: str) -> str:
    """The checksum of a file. The file is streamed, which leaves the pages of a mapping of it untouched."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _arrays_in(content: bytes | pa.Buffer, dim: int, where: str) -> tuple[np.ndarray, np.ndarray]:
    """Keys and weights as views of a safetensors file, which the library itself would copy."""
    try:
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(bytes(content[8:start]))
        (count,) = header[KEYS]["shape"]
        keys = np.frombuffer(content, np.int64, count, start + header[KEYS]["data_offsets"][0])
        weights = np.frombuffer(content, np.float32, count * dim, start + header[WEIGHTS]["data_offsets"][0])
        fits = count > 0 and header[WEIGHTS]["shape"] == [count, dim]
    except (ValueError, KeyError, TypeError):
        fits = False
    if not fits:
        raise Damaged(f"{where} does not hold rows of this model's tables.")
    return keys, weights
