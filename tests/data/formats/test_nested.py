"""Members of Arrow's nested types as columns, against plain Python on the same rows."""

import io
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.data.formats.nested import NestedColumns, column_names
from rayrec.data.formats.vectors import MAX_SPARSE_SIZE
from rayrec.errors import UserError

ITEM = pa.struct({"sku": pa.int64(), "tags": pa.list_(pa.string()), "more": pa.map_(pa.string(), pa.int64())})
SCHEMA = pa.schema(
    {
        "click": pa.int64(),
        "user": pa.struct({"age": pa.float64(), "id": pa.int64(), "seen": pa.list_(pa.int64())}),
        "ad": pa.struct({"of": pa.struct({"shop": pa.string(), "item": pa.string()})}),
        "cart": pa.list_(ITEM),
        "context": pa.map_(pa.string(), pa.struct({"value": pa.int64()})),
        "page.url": pa.string(),
    }
)
SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def random_value(data_type, rng):
    if rng.random() < 0.15:
        return None
    if pa.types.is_struct(data_type):
        return {field.name: random_value(field.type, rng) for field in data_type}
    if pa.types.is_map(data_type):
        return {key: random_value(data_type.item_type, rng) for key in ("a", "b.c") if rng.random() < 0.7}
    if pa.types.is_list(data_type):
        return [random_value(data_type.value_type, rng) for _ in range(rng.randrange(4))]
    return rng.choice("xyz") if data_type == pa.string() else rng.randrange(9)


def random_rows(count):
    rng = random.Random(0)
    return [{field.name: random_value(field.type, rng) for field in SCHEMA} for _ in range(count)]


def read(table, names, **options):
    """The columns from Parquet, of which only the leaves are read, as lists."""
    pq.write_table(table, stored := io.BytesIO())
    parquet = pq.ParquetFile(stored)
    nested = pickle.loads(pickle.dumps(NestedColumns(parquet.schema_arrow, names, "a.parquet", **options)))
    leaves = parquet.reader.read_all(column_indices=nested.leaves)
    nested.check_map_keys([leaves])
    return nested.extract(leaves).to_pydict()


def member(value, *path):
    for name in path:
        value = None if value is None else value.get(name)
    return value


def over_cart(values_of):
    return lambda row: row["cart"] and [value for item in row["cart"] if item for value in values_of(item)]


EXPECTED = {
    "user.id": lambda row: member(row, "user", "id"),
    "USER.Seen": lambda row: member(row, "user", "seen"),
    "ad.of.item": lambda row: member(row, "ad", "of", "item"),
    "page.url": lambda row: row["page.url"],
    "context.A.value": lambda row: member(row, "context", "a", "value"),
    "context.b.c.value": lambda row: member(row, "context", "b.c", "value"),
    "cart.sku": over_cart(lambda item: [item["sku"]]),
    "cart.tags": over_cart(lambda item: item["tags"] or []),
    "cart.more.a": over_cart(lambda item: [item["more"]["a"]] if "a" in (item["more"] or {}) else []),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_member_has_the_values_that_python_finds(name):
    rows = random_rows(200)
    table = pa.Table.from_pylist(rows, SCHEMA)
    expected = list(map(EXPECTED[name], rows))
    assert read(table, [name]) == {name: expected}
    nested = NestedColumns(SCHEMA, [name], "rows")
    assert nested.extract(table.slice(7, 90))[name].to_pylist() == expected[7:97]
    assert nested.extract(SCHEMA.empty_table())[name].to_pylist() == []


def test_columns_are_listed_with_the_keys_of_a_sample():
    names = ["click", "user.age", "user.id", "user.seen", "ad.of.shop", "ad.of.item", "cart.sku", "cart.tags"]
    assert column_names(SCHEMA) == [*names, "cart.more", "context", "page.url"]
    keys = ["cart.more.a", "cart.more.b.c", "context.a.value", "context.b.c.value", "page.url"]
    assert set(column_names(SCHEMA, pa.Table.from_pylist(random_rows(50), SCHEMA))) == {*names, *keys}


def test_only_the_leaves_of_wanted_members_are_read():
    nested = NestedColumns(SCHEMA, ["ad.of.item", "user.id"], "rows")
    assert (nested.top_level, nested.leaves) == (["ad", "user"], [2, 5])


def test_a_column_with_a_dot_in_its_name_comes_before_a_member():
    assert read(pa.table({"user": [{"id": 1}], "user.id": [2]}), ["user.id"]) == {"user.id": [2]}


@pytest.mark.parametrize("name", ["user.idd", "context.colour.value"])
def test_a_member_that_is_nowhere_is_refused_unless_optional(name):
    table = pa.Table.from_pylist(random_rows(20), SCHEMA)
    with pytest.raises(UserError, match=rf"(?s)a.parquet has no column {name}.*data.optional_columns"):
        read(table, ["click", name])
    assert read(table, ["click", name], optional=[name])[name] == [None] * 20


def test_too_deep_a_column_is_refused_only_if_it_is_wanted():
    deep = pa.int64()
    for _ in range(2000):
        deep = pa.struct({"a": deep})
    schema = pa.schema({"a": deep, "click": pa.int64()})
    assert NestedColumns(schema, ["click"], "rows").leaves == [1]
    with pytest.raises(UserError, match="more than 32 levels deep"):
        NestedColumns(schema, column_names(schema), "rows")


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
def test_arrow_tensors_are_vectors(permutation):
    tensors = np.arange(72.0).reshape(3, 2, 3, 4)
    data_type = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    column = pa.ExtensionArray.from_storage(
        data_type, pa.array(tensors.reshape(3, -1).tolist(), data_type.storage_type)
    )
    expected = [tensor.transpose(permutation or [0, 1, 2]).ravel().tolist() for tensor in tensors]
    table = pa.table({"v": column, "user": pa.StructArray.from_arrays([column], ["v"])})
    assert read(table, ["v", "user.v"]) == {"v": expected, "user.v": expected}
    assert NestedColumns(table.schema, ["v"], "rows").extract(table.slice(1))["v"].to_pylist() == expected[1:]


@pytest.mark.parametrize("registered", [True, False])
def test_ray_tensors_are_vectors(registered):
    from ray.data.extensions import ArrowTensorArray, ArrowTensorType

    cells = list(np.arange(12.0).reshape(2, 2, 3))
    ragged = [np.ones((1, 2)), np.zeros((3, 1))]
    first_version = pa.ExtensionArray.from_storage(ArrowTensorType((1,), pa.int64()), pa.array([[1], [2]]))
    columns = {"a": ArrowTensorArray.from_numpy(cells), "b": ArrowTensorArray.from_numpy(ragged), "c": first_version}
    table = pa.table({name: column if registered else column.storage for name, column in columns.items()})
    assert column_names(table.schema) == ["a", "b", "c"]
    assert read(table, "abc") == {
        "a": [cell.ravel().tolist() for cell in cells],
        "b": [[1, 1], [0] * 3],
        "c": [[1], [2]],
    }


def test_spark_vectors_are_vectors():
    cells = [(1, None, None, [1, 2, 3]), None, (0, 3, [2, 0], [5, 7]), (0, 3, [], [])]
    table = pa.table({"v": pa.array(cells, SPARK)})
    assert column_names(table.schema) == ["v"]
    assert read(table, ["v"]) == {"v": [[1, 2, 3], None, [7, 0, 5], [0, 0, 0]]}
    assert read(table, ["v.indices"]) == {"v.indices": [None, None, [2, 0], []]}


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ((0, MAX_SPARSE_SIZE + 1, [1], [1]), "at most 4,096 .* v.indices"),
        ((0, 3, [3], [1]), "do not fit"),
        ((0, 3, [-1], [1]), "do not fit"),
        ((0, 3, [1], [1, 2]), "do not fit"),
        ((0, None, [1], [1]), "do not fit"),
    ],
)
def test_a_sparse_vector_that_is_too_large_or_damaged_is_refused(cell, message):
    with pytest.raises(UserError, match=f"a.parquet: Column v .*{message}"):
        read(pa.table({"v": pa.array([cell], SPARK)}), ["v"])
