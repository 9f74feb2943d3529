"""Finding a dotted name in an Arrow type: the steps that lead to it, and the Parquet leaves that hold it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import pyarrow as pa

from rayrec.data.columns import lists
from rayrec.data.formats import vectors
from rayrec.data.formats.base import MAX_DEPTH, fold
from rayrec.errors import UserError


class Step(NamedTuple):
    """One step from a value to a part of it: a struct's member, a map's key, a list's items, or a vector's numbers."""

    kind: Literal["member", "key", "items", "vector"]
    name: str = ""


@dataclass(frozen=True)
class Route:
    """The way from a row to a wanted column."""

    steps: tuple[Step, ...] = ()
    leaves: range = range(0)

    @property
    def enters_map(self) -> bool:
        return any(step.kind == "key" for step in self.steps)

    @property
    def spelling(self) -> str:
        """The column's name in the schema's own letter case."""
        return ".".join(step.name for step in self.steps if step.kind in ("member", "key"))

    def after(self, step: Step, first_leaf: int = 0) -> "Route":
        """This route with one step put before it, into a value whose leaves start at `first_leaf`."""
        return Route((step, *self.steps), range(first_leaf + self.leaves.start, first_leaf + self.leaves.stop))


class Node:
    """One type within a schema. What is found out about it is kept, as thousands of its members may be wanted."""

    def __init__(self, data_type: pa.DataType, depth: int) -> None:
        self._stored = vectors.storage_type(data_type)
        self._type = data_type
        self._depth = depth

    @cached_property
    def _leaves(self) -> range:
        return range(_count_leaves(self._type))

    @cached_property
    def _item(self) -> "Node":
        """The node of a list's items or a map's values."""
        return Node(_children(self._type)[-1], self._depth + 1)

    @cached_property
    def _members(self) -> dict[str, list[tuple[str, "Node", int]]]:
        """A struct's members by their folded names: the name of each, its node and the number of its first leaf."""
        members: dict[str, list[tuple[str, Node, int]]] = {}
        first_leaf = 0
        for field in self._stored:
            node = Node(field.type, self._depth + 1)
            members.setdefault(fold(field.name), []).append((field.name, node, first_leaf))
            first_leaf += len(node._leaves)
        return members

    def routes(self, name: str | None) -> Iterator[Route]:
        """The routes from a value to its member `name`, or to the value itself if that is None."""
        if self._depth > MAX_DEPTH:
            raise UserError(f"is nested more than {MAX_DEPTH} levels deep.")
        if name is None and vectors.is_vector(self._type):
            yield Route((Step("vector"),), self._leaves)
        elif lists.is_list_type(self._stored):
            for route in self._item.routes(name):
                yield route.after(Step("items")) if route.steps else route
        elif name is None:
            yield Route((), self._leaves)
        elif pa.types.is_struct(self._stored):
            for route in self._member_routes(name):
                # Arrow cannot read a part of an extension type.
                yield replace(route, leaves=self._leaves) if isinstance(self._type, pa.BaseExtensionType) else route
        elif pa.types.is_map(self._stored):
            # A key may hold dots, so it is the shortest that leaves the name of a member.
            for key, rest in _cuts(name):
                if within := next(self._item.routes(rest), None):
                    yield replace(within.after(Step("key", key)), leaves=self._leaves)
                    return

    def _member_routes(self, name: str) -> Iterator[Route]:
        for head, rest in _cuts(name):
            for member, node, first_leaf in self._members.get(fold(head), []):
                for route in node.routes(rest):
                    yield route.after(Step("member", member), first_leaf)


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


def _cuts(name: str) -> Iterator[tuple[str, str | None]]:
    """Each way to cut a name in two at a dot, and lastly the whole name."""
    for at, character in enumerate(name):
        if character == ".":
            yield name[:at], name[at + 1 :]
    yield name, None
