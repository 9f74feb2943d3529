"""Turning arrays into the bytes of a safetensors file, in a thread that runs beside training.

The safetensors library copies the arrays twice and holds Python's global lock meanwhile, which would stall the step for
longer than taking the checkpoint did. This gives the same bytes with one copy, during which NumPy frees the lock.
"""

import json

import numpy as np

from rayrec.embeddings.shards import Arrays

# In the order in which the library stores them: the widest first, so that every array is aligned.
_DTYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def to_safetensors(arrays: Arrays) -> np.ndarray:
    """The content of a safetensors file, as uint8: the length of a JSON header, the header, and the arrays' bytes."""
    dtype_order = list(_DTYPES)
    entries = {}
    contents = []
    end = 0
    for name in sorted(arrays, key=lambda name: (dtype_order.index(arrays[name].dtype.name), name)):
        array = arrays[name]
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": _DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": (start, end)}
        contents.append(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8))
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    return np.concatenate([np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8), *contents])
