"""The members of Arrow's structs, maps and lists of structs as columns, named as JSON Lines names them.

`user.id` is the member `id` of the struct or map `user`. A member inside lists is a list of all its values in the row.
A null parent gives a missing value. Tensors and Spark ML vectors become plain lists. A reader uses it like this:

    self.present = column_names(schema)
    nested = NestedColumns(schema, wanted, self.name, config.optional_columns)
    nested.check_map_keys(first_batches)  # an iterator, which is not touched unless a wanted column is in a map
    table = nested.extract(batch)  # where the batch has the columns `nested.top_level`, or just `nested.leaves`
"""

from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.columns.layouts import without_views
from rayrec.data.formats import vectors
from rayrec.data.formats.base import MAX_DEPTH, MAX_KEYS, SEARCHED_BYTES, find_unless_optional, fold
from rayrec.data.formats.nested_routes import Node, Route
from rayrec.data.formats.nested_values import Part, entries_of
from rayrec.errors import UserError

Batch: TypeAlias = pa.Table | pa.RecordBatch


def column_names(schema: pa.Schema, sample: Batch | None = None) -> list[str]:
    """The columns of a schema as users name them.

    A map's keys are not in the schema. With a `sample` of rows, those that it holds are listed. Otherwise the map is
    listed under its own name.
    """
    names: list[str] = []
    for number, field in enumerate(schema):
        values = None
        if sample is not None and field.type.num_fields:
            values = without_views(cells.plain(sample.column(number)))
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
        parts = _top_level_parts(batch, self._routes.values())
        for name, route in self._routes.items():
            if route is None:
                columns[name] = pa.nulls(len(batch))
            elif len(route.steps) == 1:
                columns[name] = without_views(batch[route.steps[0].name])
            else:
                try:
                    columns[name] = parts[route.steps[0].name].after(route.steps[1:], name).column()
                except UserError as error:
                    raise UserError(f"{self._source}: {error}") from None
        return pa.table(columns)

    def check_map_keys(self, first_batches: Iterable[Batch]) -> None:
        """Refuse a wanted key that no map in the first rows has: a misspelt one must not pass for an empty one."""
        optional = set(map(fold, self._optional))
        unseen = {
            name: route
            for name, route in self._routes.items()
            if route and route.enters_map and fold(name) not in optional
        }
        if not unseen:
            return
        present: dict[str, None] = {}
        nbytes = 0
        for batch in first_batches:
            parts = _top_level_parts(batch, unseen.values())
            unseen = {name: route for name, route in unseen.items() if not _has_key(route, parts)}
            if not unseen:
                return
            if len(batch) and len(present) < MAX_KEYS:
                present |= dict.fromkeys(column_names(batch.schema, batch))
            nbytes += batch.nbytes
            if nbytes > SEARCHED_BYTES:
                break
        if present:
            find_unless_optional(list(unseen), list(present), self._source, ())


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
        _, keys, items = entries_of(values)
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
) -> dict[str, Route | None]:
    """The route to each wanted column, or None for an optional one that the schema lacks."""
    row = Node(pa.struct(schema), 0)
    routes: dict[str, Route | None] = {}
    for name in wanted:
        try:
            found = list(row.routes(name))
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


def _top_level_parts(batch: Batch, routes: Iterable[Route | None]) -> dict[str, Part]:
    """A part for each column of a batch that a route leads into."""
    names = {route.steps[0].name for route in routes if route and len(route.steps) > 1}
    return {name: Part(without_views(cells.plain(batch[name]))) for name in names}


def _has_key(route: Route, parts: dict[str, Part]) -> bool:
    """Whether any row has the last map key on a route, even if its value is null."""
    last = max(at for at, step in enumerate(route.steps) if step.kind == "key")
    maps = parts[route.steps[0].name].after(route.steps[1:last], route.spelling)
    return bool(maps.entries_with(route.steps[last].name))
