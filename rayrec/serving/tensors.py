"""Tensors of the Open Inference Protocol, as JSON and in its binary extension."""

import math
import struct
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.serving.requests import RequestError

BYTES = "BYTES"
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    BYTES: np.dtype(object),
}
"""The protocol's data types. Binary tensors are little-endian."""
_LENGTH = struct.Struct("<I")  # before each binary element of BYTES
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, type(None)},
    "O": {str, type(None)},
}


def input_error(name: str, reason: str) -> RequestError:
    return RequestError(f"Input {name}: {reason}.", column=name)


def datatype_of(arrow_type: pa.DataType) -> str:
    """The protocol's name for an Arrow type of single values. What is not a number is sent as text."""
    if pa.types.is_floating(arrow_type):
        return f"FP{arrow_type.bit_width}"
    if pa.types.is_integer(arrow_type):
        return str(arrow_type).upper()
    return "BOOL" if pa.types.is_boolean(arrow_type) else BYTES


def from_json(name: str, data: list[Any], datatype: str, shape: list[int]) -> np.ndarray:
    """The tensor whose values are listed flat, or nested as its shape says."""
    if len(shape) == 2 and len(data) == shape[0] and all(type(row) is list and len(row) == shape[1] for row in data):
        data = [value for row in data for value in row]
    if len(data) != math.prod(shape):
        raise input_error(name, f"its shape {shape} does not fit its {len(data):,} values")
    dtype = DTYPES[datatype]
    allowed = _JSON_TYPES[dtype.kind]
    if not allowed.issuperset(map(type, data)):
        row = next(at for at, value in enumerate(data) if type(value) not in allowed) // math.prod(shape[1:])
        raise RequestError(f"Row {row} (from 0), column {name}: the value is not of the type {datatype}.", row, name)
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise input_error(name, f"a value is outside the range of {datatype}") from None


def from_binary(name: str, data: memoryview, datatype: str, shape: list[int]) -> np.ndarray:
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype == BYTES:
        texts = _split_texts(bytes(data), count)
        if texts is not None:
            return np.array(texts, object).reshape(shape)
    elif len(data) == count * dtype.itemsize:
        values = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype).copy()
        return values.reshape(shape)
    raise input_error(name, f"its {len(data):,} bytes are not a {datatype} tensor of the shape {shape}")


def _split_texts(data: bytes, count: int) -> list[str | bytes] | None:
    """The elements of binary BYTES, as text where they are UTF-8. None unless there are exactly `count`."""
    texts: list[str | bytes] = []
    end = 0
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data):
            return None
        end = start + _LENGTH.unpack_from(data, end)[0]
        try:
            texts.append(data[start:end].decode())
        except UnicodeDecodeError:
            texts.append(data[start:end])
    return texts if end == len(data) else None


def to_binary(tensor: np.ndarray) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    return b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, tensor.flat)])


def padded(lists: list[list[Any]], datatype: str) -> np.ndarray:
    """A matrix as wide as the longest list. Shorter ones end in NaN, empty text, or -1 (0 if that has no sign)."""
    dtype = DTYPES[datatype]
    padding = {"f": math.nan, "O": "", "i": -1}.get(dtype.kind, 0)
    matrix = np.full((len(lists), max(map(len, lists), default=0)), padding, dtype)
    for row, values in zip(matrix, lists, strict=True):
        row[: len(values)] = tensor_of(values, datatype)
    return matrix


def tensor_of(values: np.ndarray | list[Any], datatype: str) -> np.ndarray:
    if datatype == BYTES:
        values = ["" if value is None else str(value) for value in values]
    return np.asarray(values, DTYPES[datatype])
