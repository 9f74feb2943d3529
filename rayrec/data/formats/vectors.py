"""Tensors as Ray Data and Arrow store them, and Spark ML vectors, as plain lists of numbers.

They are recognised by how they are stored, so it does not matter whether the process has registered Ray's extension
types, or whether a library on the way has dropped the metadata.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import lists
from rayrec.errors import UserError

MAX_SPARSE_SIZE = 4096
"""The most places that a sparse vector may have, since each of them takes memory once its zeros are filled in."""

_TENSOR_FIELDS = ["data", "shape"]
_SPARK_FIELDS = ["indices", "size", "type", "values"]
_SPARK_SPARSE = 0


def storage_type(data_type: pa.DataType) -> pa.DataType:
    """The type that an extension type is stored as. Any other type is returned as it is."""
    return data_type.storage_type if isinstance(data_type, pa.BaseExtensionType) else data_type


def storage(values: pa.Array) -> pa.Array:
    """The array that an extension array is stored as. Any other array is returned as it is."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def is_vector(data_type: pa.DataType) -> bool:
    """Whether a type is a tensor or a Spark ML vector, which `as_lists` turns into a plain list."""
    stored = storage_type(data_type)
    if not pa.types.is_struct(stored):
        return isinstance(data_type, pa.BaseExtensionType) and lists.is_list_type(stored)
    names = sorted(stored.names)
    if names == _SPARK_FIELDS:
        return pa.types.is_integer(stored.field("type").type) and lists.is_list_type(stored.field("values").type)
    return names == _TENSOR_FIELDS and all(lists.is_list_type(field.type) for field in stored)


def as_lists(vectors: pa.Array, name: str) -> pa.Array:
    """A column of vectors as lists. A tensor of several dimensions is flattened in row-major order."""
    if isinstance(vectors.type, pa.FixedShapeTensorType) and vectors.type.permutation:
        return _in_logical_order(vectors)
    stored = storage(vectors)
    if not pa.types.is_struct(stored.type):
        return stored
    if sorted(stored.type.names) == _TENSOR_FIELDS:
        return pc.struct_field(stored, "data")
    return _spark_lists(stored, name)


def _in_logical_order(tensors: pa.FixedShapeTensorArray) -> pa.Array:
    """Arrow's tensors whose dimensions are stored in another order than the one in which they are indexed."""
    size = tensors.storage.type.list_size
    order = np.arange(size).reshape(tensors.type.shape).transpose(tensors.type.permutation).ravel()
    starts = (tensors.offset + np.arange(len(tensors))) * size
    values = tensors.storage.values.take((starts[:, None] + order).ravel())
    return pa.FixedSizeListArray.from_arrays(values, size, mask=tensors.is_null())


def _spark_lists(vectors: pa.StructArray, name: str) -> pa.Array:
    """Spark ML vectors as lists, with the zeros of the sparse ones filled in."""
    indices, sizes, layouts, values = (pc.struct_field(vectors, field) for field in _SPARK_FIELDS)
    is_sparse = pc.equal(layouts, _SPARK_SPARSE).fill_null(False).to_numpy(zero_copy_only=False)
    if not is_sparse.any():
        return values
    num_stored = lists.lengths_of(values)
    lengths = np.where(is_sparse, sizes.cast(pa.int64()).fill_null(-1).to_numpy(), num_stored)
    if lengths.max() > MAX_SPARSE_SIZE and (largest := lengths[is_sparse].max()) > MAX_SPARSE_SIZE:
        raise UserError(
            f"Column {name} holds sparse vectors of {largest:,} places, and at most {MAX_SPARSE_SIZE:,} can be read as "
            f"numbers. Use {name}.indices as a list of ids instead, whose weights are {name}.values."
        )
    damaged = UserError(f"Column {name} holds a sparse vector whose indices do not fit its size or its values.")
    indices = indices.filter(is_sparse).cast(pa.large_list(pa.int64()))
    if lengths.min() < 0 or (lists.lengths_of(indices) != num_stored[is_sparse]).any():
        raise damaged
    rows = np.repeat(np.arange(len(vectors)), num_stored)
    places = np.arange(len(rows)) - lists.offsets_of(num_stored)[rows]
    places[is_sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
    if ((places < 0) | (places >= lengths[rows])).any():
        raise damaged
    offsets = lists.offsets_of(lengths)
    filled = np.zeros(offsets[-1])
    filled[offsets[rows] + places] = values.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, pa.array(filled), mask=layouts.is_null())
