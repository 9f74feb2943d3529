"""The members of Arrow's structs, maps and lists of structs as columns, named as JSON Lines names them.

`user.id` is the member `id` of the struct or map `user`. A member inside lists is a list of all its values in the row.
A null parent gives a missing value. Tensors and Spark ML vectors become plain lists. A reader uses it like this:

    self.present = column_names(schema)
    nested = NestedColumns(schema, wanted, self.name, config.optional_columns)
    nested.check_map_keys(first_batches)  # an iterator, which is not touched unless a wanted column is in a map
    table = nested.extract(batch)  # where the batch has the columns `nested.top_level`, or just `nested.leaves`
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.formats import vectors
from rayrec.data.formats.base import MAX_DEPTH, MAX_KEYS, SEARCHED_BYTES, find_unless_optional, fold
from rayrec.errors import UserError

Batch = pa.Table | pa.RecordBatch


def column_names(schema: pa.Schema, sample: Batch | None = None) -> list[str]:
    """The columns of a schema as users name them.

    A map's keys are not in the schema. With a `sample` of rows, those that it holds are listed. Otherwise the map is
    listed under its own name.
    """
    names: list[str] = []
    for number, field in enumerate(schema):
        values = None
        if sample is not None and field.type.num_fields:
            values = lists.without_views(cells.plain(sample.column(number)))
        names += _member_names(field.name, field.type, values, 1)
    return names


class NestedColumns:
    """Finds the wanted columns in a schema, says what must be read for them, and extracts them from what was read.

    A column that the schema lacks is refused, unless it is `optional`: then all its values are missing. `source` names
    the input in messages. It can be pickled.
    """

    top_level: list[str]
    """The schema's own columns that hold the wanted ones."""
    leaves: list[int]
    """The columns of a Parquet file with this schema that hold them, numbered as `ParquetFile.schema.column` does."""

    def __init__(self, schema: pa.Schema, wanted: Iterable[str], source: str, optional: Collection[str] = ()) -> None:
        self._source = source
        self._optional = optional
        self._routes = _find_routes(schema, wanted, source, optional)
        found = [route for route in self._routes.values() if route]
        self.top_level = list(dict.fromkeys(route.steps[0].name for route in found))
        self.leaves = sorted({leaf for route in found for leaf in route.leaves})

    def extract(self, batch: Batch) -> pa.Table:
        """The wanted columns under their wanted names. The batch may lack members that are not wanted."""
        columns = {}
        for name, route in self._routes.items():
            if route is None:
                columns[name] = pa.nulls(len(batch))
            elif len(route.steps) == 1:
                columns[name] = batch[route.steps[0].name]
            else:
                try:
                    columns[name] = _follow(route, cells.plain(batch[route.steps[0].name]), name)
                except UserError as error:
                    raise UserError(f"{self._source}: {error}") from None
        return pa.table(columns)

    def check_map_keys(self, first_batches: Iterable[Batch]) -> None:
        """Refuse a wanted key that no map in the first rows has: a misspelt one must not pass for an empty one."""
        unseen = [name for name, route in self._routes.items() if route and route.enters_map]
        unseen = [name for name in unseen if fold(name) not in map(fold, self._optional)]
        if not unseen:
            return
        present: dict[str, None] = {}
        nbytes = 0
        for batch in first_batches:
            unseen = [name for name in unseen if not _has_key(self._routes[name], batch)]
            if not unseen:
                return
            if len(batch) and len(present) < MAX_KEYS:
                present |= dict.fromkeys(column_names(batch.schema, batch))
            nbytes += batch.nbytes
            if nbytes > SEARCHED_BYTES:
                break
        if present:
            find_unless_optional(unseen, list(present), self._source, ())


class _Step(NamedTuple):
    """One step from a value to a part of it: a struct's member, a map's key, a list's items, or a vector's numbers."""

    kind: Literal["member", "key", "items", "vector"]
    name: str = ""


@dataclass(frozen=True)
class _Route:
    """The way from a row to a wanted column."""

    steps: tuple[_Step, ...] = ()
    leaves: range = range(0)

    @property
    def enters_map(self) -> bool:
        return any(step.kind == "key" for step in self.steps)

    @property
    def spelling(self) -> str:
        """The column's name in the schema's own letter case."""
        return ".".join(step.name for step in self.steps if step.kind in ("member", "key"))

    def after(self, step: _Step, first_leaf: int = 0) -> "_Route":
        """This route with one step put before it, into a value whose leaves start at `first_leaf`."""
        return _Route((step, *self.steps), range(first_leaf + self.leaves.start, first_leaf + self.leaves.stop))


def _children(data_type: pa.DataType) -> list[pa.DataType]:
    """The types that a nested type is made of, in the order in which Parquet stores them."""
    stored = vectors.storage_type(data_type)
    if pa.types.is_map(stored):
        return [stored.key_type, stored.item_type]
    return [stored.field(number).type for number in range(stored.num_fields)]


def _levels(data_type: pa.DataType) -> Iterator[list[pa.DataType]]:
    """A type, then its children, then theirs. There is no recursion, as a type may be of any depth."""
    level = [data_type]
    while level:
        yield level
        level = [child for parent in level for child in _children(parent)]


def _count_leaves(data_type: pa.DataType) -> int:
    return sum(not _children(part) for level in _levels(data_type) for part in level)


def _member_names(name: str, data_type: pa.DataType, values: pa.Array | None, depth: int) -> Iterator[str]:
    """The names of the columns within one value, given some `values` of it if there are any."""
    stored = vectors.storage_type(data_type)
    values = None if values is None else vectors.storage(values)
    if not stored.num_fields or depth > MAX_DEPTH or vectors.is_vector(data_type):
        yield name
    elif pa.types.is_struct(stored):
        for number, field in enumerate(stored):
            member = None if values is None else pc.struct_field(values, [number])
            yield from _member_names(f"{name}.{field.name}", field.type, member, depth + 1)
    elif lists.is_list_type(stored):
        yield from _member_names(name, stored.value_type, None if values is None else values.flatten(), depth + 1)
    elif pa.types.is_map(stored) and values is not None:
        _, keys, items = _entries(values)
        distinct = keys.unique()
        if not 0 < len(distinct) <= MAX_KEYS:  # so many keys are ids, not names
            yield name
            return
        for key in distinct:
            of_key = items.filter(pc.equal(keys, key)) if stored.item_type.num_fields else None
            key_name = key.as_py().decode(errors="replace")
            yield from _member_names(f"{name}.{key_name}", stored.item_type, of_key, depth + 1)
    else:
        yield name


def _find_routes(
    schema: pa.Schema, wanted: Iterable[str], source: str, optional: Collection[str]
) -> dict[str, _Route | None]:
    """The route to each wanted column, or None for an optional one that the schema lacks."""
    members = _Members(schema)
    routes: dict[str, _Route | None] = {}
    for name in wanted:
        try:
            found = list(members.routes(name, 1))
        except UserError as error:
            raise UserError(f"{source}: column {name} {error}") from None
        found = [route for route in found if route.spelling == name] or found
        # A column with a dot in its own name takes precedence over a member.
        found = [route for route in found if fold(route.steps[0].name) == fold(name)] or found
        if len(found) > 1:
            raise UserError(f"{source} has {len(found)} columns named {name}.")
        routes[name] = found[0] if found else None
    if absent := [name for name, route in routes.items() if route is None]:
        find_unless_optional(absent, column_names(schema), source, optional)
    return routes


class _Members:
    """The fields of a schema or a struct by their folded names, each with the number of its first leaf."""

    def __init__(self, fields: Iterable[pa.Field]) -> None:
        self._by_name: dict[str, list[tuple[pa.Field, int]]] = {}
        first_leaf = 0
        for field in fields:
            self._by_name.setdefault(fold(field.name), []).append((field, first_leaf))
            first_leaf += _count_leaves(field.type)

    def routes(self, name: str, depth: int) -> Iterator[_Route]:
        for head, rest in _cuts(name):
            for field, first_leaf in self._by_name.get(fold(head), []):
                for route in _routes_within(field.type, rest, depth):
                    yield route.after(_Step("member", field.name), first_leaf)


def _cuts(name: str) -> Iterator[tuple[str, str | None]]:
    """Each way to cut a name in two at a dot, and lastly the whole name."""
    for at, character in enumerate(name):
        if character == ".":
            yield name[:at], name[at + 1 :]
    yield name, None


def _routes_within(data_type: pa.DataType, name: str | None, depth: int) -> Iterator[_Route]:
    """The routes from a value to its member `name`, or to the value itself if that is None."""
    if depth > MAX_DEPTH:
        raise UserError(f"is nested more than {MAX_DEPTH} levels deep.")
    stored = vectors.storage_type(data_type)
    whole = range(_count_leaves(data_type))
    if name is None and vectors.is_vector(data_type):
        yield _Route((_Step("vector"),), whole)
    elif lists.is_list_type(stored):
        for route in _routes_within(stored.value_type, name, depth + 1):
            yield route.after(_Step("items")) if route.steps else route
    elif name is None:
        yield _Route((), whole)
    elif pa.types.is_struct(stored):
        for route in _Members(stored).routes(name, depth + 1):
            # Arrow cannot read a part of an extension type.
            yield replace(route, leaves=whole) if isinstance(data_type, pa.BaseExtensionType) else route
    elif pa.types.is_map(stored):
        # A key may hold dots, so it is the shortest that leaves the name of a member.
        for key, rest in _cuts(name):
            if route := next(_routes_within(stored.item_type, rest, depth + 1), None):
                yield replace(route.after(_Step("key", key)), leaves=whole)
                return


def _follow(route: _Route, values: pa.Array, name: str) -> pa.Array:
    """Take the steps of a route, after the first, from the `values` of a top-level column."""
    values = lists.without_views(values)
    num_rows = len(values)
    rows = None  # once a list has been entered, the row of each value
    no_list = None
    steps = list(route.steps[1:])
    while steps or (rows is not None and lists.is_list(values)):  # lists within lists are joined
        step = steps.pop(0) if steps else _Step("items")
        if step.kind == "vector":
            values = vectors.as_lists(values, name)
            continue
        values = vectors.storage(values)
        if step.kind == "items":
            if rows is None:
                rows = np.arange(num_rows)
                no_list = values.is_null()
            rows = np.repeat(rows, lists.lengths_of(values))
            values = values.flatten()
            continue
        if step.kind == "member":
            values, has_member = pc.struct_field(values, [step.name]), values.is_valid()
        else:
            values, has_member = _look_up(values, step.name)
        if rows is not None:  # as in JSON, an item without the member adds nothing to the list
            rows = rows[has_member.to_numpy(zero_copy_only=False)]
            values = values.filter(has_member)
    if rows is None:
        return values
    return pa.LargeListArray.from_arrays(lists.offsets_of(np.bincount(rows, minlength=num_rows)), values, mask=no_list)


def _has_key(route: _Route | None, batch: Batch) -> bool:
    """Whether any row of a batch has the last map key on a route, even if its value is null."""
    assert route is not None
    last = max(at for at, step in enumerate(route.steps) if step.kind == "key")
    maps = _follow(_Route(route.steps[:last]), cells.plain(batch[route.steps[0].name]), route.spelling)
    if lists.is_list(maps):
        maps = maps.flatten()
    return _look_up(vectors.storage(maps), route.steps[last].name)[1].true_count > 0


def _entries(maps: pa.MapArray) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """For each entry of some maps: the number of its map, its key as bytes, and its value."""
    as_lists = maps.view(pa.list_(maps.type.field(0)))
    keys, items = as_lists.flatten().flatten()
    return np.repeat(np.arange(len(maps)), lists.lengths_of(as_lists)), cells.id_text(keys, "of a map's keys"), items


def _look_up(maps: pa.MapArray, key: str) -> tuple[pa.Array, pa.Array]:
    """Each map's value for a key, and whether it has the key. Letter case and surrounding spaces only break a tie."""
    owners, keys, items = _entries(maps)
    coded = keys.dictionary_encode()
    codes = coded.indices.to_numpy()
    names = [name.decode(errors="replace") for name in coded.dictionary.to_pylist()]
    alike = [code for code, name in enumerate(names) if fold(name) == fold(key)]
    chosen = np.full(len(maps), -1)
    for code in sorted(alike, key=lambda code: (names[code] == key, names[code])):
        entries = np.flatnonzero(codes == code)
        chosen[owners[entries]] = entries
    return items.take(pa.array(chosen, mask=chosen < 0)), pa.array(chosen >= 0)
