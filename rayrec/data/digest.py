"""Hashes of values by their content, for naming cache entries and prepared folders."""

import dataclasses
import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import BaseModel

from rayrec.data.columns.cells import text_buffers

ENCODING_VERSION = 3
"""Part of every digest. Raise it when the same file and settings would give other encoded rows."""


def digest(*values: object) -> str:
    """A hash of `values` as 32 hexadecimal digits, the same in every process.

    A dataclass counts with all its fields, so one that is added later cannot be forgotten. A value of any type that
    is not listed in `_content` raises TypeError, rather than be judged by something that may omit a part of it.
    """
    state = xxhash.xxh3_128(seed=ENCODING_VERSION)
    for data in _content(values):
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def _content(value: object) -> Iterator[bytes]:
    """The name of the value's type, and then everything that it holds."""
    yield type(value).__qualname__.encode()
    if value is None or isinstance(value, str | int | float):
        yield json.dumps(value).encode()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from _content((value.dtype.str, value.shape, value.tobytes()))
    elif isinstance(value, pa.StringArray) and not value.null_count:
        offsets, text = text_buffers(value)
        yield from _content((np.diff(offsets), text[offsets[0] : offsets[-1]]))
    elif isinstance(value, BaseModel):
        yield value.model_dump_json().encode()  # keeps the order of a config's mappings, which can matter
    elif dataclasses.is_dataclass(value):
        yield from _content({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    elif isinstance(value, Mapping):
        yield from _content([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _content(item)
    else:
        raise TypeError(f"A {type(value).__name__} cannot be a part of a digest.")
