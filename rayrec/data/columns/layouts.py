"""Arrow's views and dictionaries as plain arrays of the same values.

Polars stores texts as views, from which Arrow can neither `take` nor `filter`. A view or a dictionary also shares its
buffers with every slice of it, so that they would be written whole with each.
"""

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

Values = TypeVar("Values", pa.Array, pa.ChunkedArray)
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def without_views(values: Values) -> Values:
    """The values with plain texts in place of views of them, at any depth."""
    if "_view" not in str(values.type):
        return values
    return values.cast(_rebuilt(values.type, _without_view))


def without_dictionaries(values: Values) -> Values:
    """The values without views and dictionaries, at any depth."""
    values = without_views(values)  # first, as decoding is a `take`
    if isinstance(values, pa.ChunkedArray) and pa.types.is_dictionary(values.type) and values.num_chunks:
        return pa.chunked_array(map(without_dictionaries, values.chunks))
    if isinstance(values, pa.DictionaryArray):  # a cast cannot decode nested values, such as pandas' intervals
        values = values.dictionary_decode()
    plain_type = _rebuilt(values.type, _without_dictionary)
    return values if plain_type == values.type else values.cast(plain_type)


def _without_view(leaf: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(leaf):
        return pa.dictionary(leaf.index_type, _rebuilt(leaf.value_type, _without_view), leaf.ordered)
    return _WITHOUT_VIEWS[leaf] if pa.types.is_string_view(leaf) or pa.types.is_binary_view(leaf) else leaf


def _without_dictionary(leaf: pa.DataType) -> pa.DataType:
    return leaf.value_type if pa.types.is_dictionary(leaf) else leaf


def _rebuilt(data_type: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """A type with `change` applied to all that its structs, maps and lists hold. Arrow can cast to the result."""

    def rebuilt(field: pa.Field) -> pa.Field:
        return field.with_type(_rebuilt(field.type, change))

    if pa.types.is_struct(data_type):
        return pa.struct(map(rebuilt, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(rebuilt(data_type.key_field), rebuilt(data_type.item_field), data_type.keys_sorted)
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        items = rebuilt(data_type.value_field)
        return data_type if items == data_type.value_field else pa.large_list(items)
    return change(data_type)
