"""A hash of a stored frame's values, by which a resumed run knows whether it was given the same rows again.

The files' bytes would not do: Arrow leaves undefined what lies under a null, and a query's rows may come in any order.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from rayrec.data.columns import cells, lists
from rayrec.data.formats.vectors import storage
from rayrec.data.frames.layout import RowRange
from rayrec.data.ids.hashing import key_cells
from rayrec.storage import Location

_NULL = np.uint64(0x9E3779B97F4A7C15)
_MODULUS = 2**64


class Signature(NamedTuple):
    """Sums over the hashes of rows, so that the signatures of parts add up to that of their frame."""

    in_order: int
    in_any_order: int

    @classmethod
    def sum(cls, signatures: Iterable["Signature"]) -> "Signature":
        return cls(*(sum(hashes) % _MODULUS for hashes in zip(cls(0, 0), *signatures, strict=True)))


def signature_of(part: Location) -> Signature:
    """The signature of one file of a stored frame."""
    signatures = []
    with part.open() as file:
        reader = pa.ipc.open_file(file)
        first_row = RowRange.of(reader.schema).first_row
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            hashes = _hashes(batch.to_struct_array())
            places = np.arange(first_row, first_row + len(batch), dtype=np.uint64)
            signatures.append(Signature(int(_mixed(hashes + places).sum()), int(hashes.sum())))
            first_row += len(batch)
    return Signature.sum(signatures)


def _hashes(values: pa.Array) -> np.ndarray:
    """A 64-bit hash of each value, of any type."""
    values = cells.plain(storage(values))
    if pa.types.is_map(values.type):
        values = values.view(pa.list_(values.type.field(0)))
    if pa.types.is_struct(values.type):
        hashes = np.zeros(len(values), np.uint64)
        for field, member in zip(values.type, values.flatten(), strict=True):
            hashes += _mixed(_hashes(member) + np.uint64(xxhash.xxh64_intdigest(field.name.encode())))
    elif lists.is_list(values):
        hashes = _list_hashes(values)
    elif pa.types.is_floating(values.type):
        hashes = values.cast(pa.float64()).to_numpy(zero_copy_only=False).view(np.uint64)
    else:
        if not cells.is_text(values):
            values = values.cast(pa.string())
        keys = np.empty(len(values), np.int64)
        key_cells(values.cast(pa.binary()).fill_null(b""), 0, keys)
        hashes = keys.view(np.uint64)
    return _mixed(np.where(values.is_null().to_numpy(zero_copy_only=False), _NULL, hashes))


def _list_hashes(values: pa.Array) -> np.ndarray:
    lengths = lists.lengths_of(values)
    offsets = lists.offsets_of(lengths)
    places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    sums = np.zeros(offsets[-1] + 1, np.uint64)
    np.cumsum(_mixed(_hashes(values.flatten()) + places.astype(np.uint64)), out=sums[1:])
    return np.diff(sums[offsets])


def _mixed(words: np.ndarray) -> np.ndarray:
    """Each word hashed with MurmurHash3's finaliser, after an offset that keeps zero from staying zero."""
    words = words + np.uint64(1)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words = (words ^ (words >> np.uint64(33))) * np.uint64(factor)
    return words ^ (words >> np.uint64(33))
