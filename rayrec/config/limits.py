"""Limits on the size of settings, so that a few bytes cannot stand for more than memory holds.

A YAML alias, a shared Python object and a range of columns each count as all that they stand for, every time they
are used. A part of a dotted key counts as a level.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from rayrec.errors import UserError
from rayrec.settings import ColumnRange

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 16
_MAX_NUMBER_LENGTH = 100  # converting between digits and an integer takes quadratic time
_YAML_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


@dataclass
class _Budget:
    """Counts the values and the text of one set of settings, and refuses them once they pass a limit."""

    name: str
    max_values: int
    max_text_mb: int
    counting: str
    """What makes the settings larger than they look, for the message."""
    values: int = 0
    characters: int = 0

    def spend(self, depth: int, values: int = 1, characters: int = 0) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise UserError(f"{self.name} nests deeper than {MAX_DEPTH} levels, or holds a value that contains itself.")
        if self.values > self.max_values:
            raise UserError(f"{self.name} holds more than {self.max_values:,} values, {self.counting}.")
        if self.characters > self.max_text_mb * 2**20:
            raise UserError(f"{self.name} holds more than {self.max_text_mb} MiB of text, {self.counting}.")


def check_size(settings: Any, name: str) -> None:
    """Refuse Python data that is too large. It may be larger than YAML, since programs list their input files."""
    _spend_on_value(settings, 0, _Budget(name, 1_000_000, 64, "with every range and repeated part written out"))


def _spend_on_value(value: Any, depth: int, budget: _Budget) -> None:
    """Count a Python value and all that is nested in it against `budget`."""
    budget.spend(depth)
    if isinstance(value, str):
        columns = ColumnRange.parse(value)
        copies = columns.size if columns and columns.is_allowed else 1
        budget.spend(depth, copies - 1, copies * len(value))
    elif isinstance(value, bytes):
        budget.spend(depth, 0, len(value))
    elif isinstance(value, int) and abs(value) >= 10**_MAX_NUMBER_LENGTH:
        raise UserError(f"{budget.name} holds a number of more than {_MAX_NUMBER_LENGTH} digits.")
    elif isinstance(value, Mapping):
        for key, member in value.items():
            _spend_on_value(key, depth + 1, budget)
            _spend_on_value(member, depth + 1 + str(key).count("."), budget)
    elif isinstance(value, list | tuple | set | frozenset | range):
        for item in value:
            _spend_on_value(item, depth + 1, budget)


def parse_yaml(text: bytes | str, name: str) -> Any:
    """Parse one YAML document, and refuse it if it passes a limit. Messages call it `name`."""
    if len(text) > MAX_CONFIG_BYTES:
        raise UserError(f"{name} is larger than a config may be ({MAX_CONFIG_BYTES // 2**20} MiB).")
    try:
        return _LimitedLoader(text, name).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UserError(f"{name}{place}: {error.problem:.200}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{name} is not valid UTF-8 YAML: {str(error).splitlines()[0]}") from None


class _LimitedLoader(yaml.SafeLoader):
    """A YAML loader that counts nodes while it parses, so that it stops before any alias or merge key is resolved."""

    def __init__(self, text: bytes | str, name: str) -> None:
        super().__init__(text)
        self._budget = _Budget(name, 100_000, 4, "with every alias written out")
        self._depth = -1

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_alias = self.check_event(yaml.AliasEvent)
        start = self.peek_event().start_mark
        self._depth += 1
        self._budget.spend(self._depth, values=0)
        node: Any = super().compose_node(parent, index)
        if is_key and not isinstance(node, yaml.ScalarNode):
            raise _mistake("a key should be a name, not a list or a section", start)
        if is_alias and node.end_mark is None:
            raise _mistake("this alias stands for a value that contains it", start)
        # The members of an ordinary node were counted as they were parsed. An alias repeats them all.
        counted = _expanded(node, self._depth) if is_alias else [(node, self._depth)]
        for member, depth in counted:
            characters = len(member.value) if isinstance(member, yaml.ScalarNode) else 0
            self._budget.spend(depth, 0 if is_key else 1, characters)
        if node.tag in _YAML_NUMBERS and len(node.value) > _MAX_NUMBER_LENGTH:
            raise _mistake(f"a number may have at most {_MAX_NUMBER_LENGTH} digits; put text in quotes", start)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            self._check_keys_differ(node)
        self._depth -= 1
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # as PyYAML fails on `!!bool x` or 2026-13-01
            kind = node.tag.rpartition(":")[2]
            raise _mistake(f"this is no valid {kind}; put text in quotes", node.start_mark) from None

    def _check_keys_differ(self, mapping: yaml.MappingNode) -> None:
        """Refuse equal keys, also in two spellings such as `8` and `010`. YAML would keep one of them in silence."""
        seen: set[Any] = set()
        for key, _ in mapping.value:
            meanings = {key.value}
            if key.tag in (*_YAML_NUMBERS, "tag:yaml.org,2002:bool", "tag:yaml.org,2002:null"):
                meanings.add(self.construct_object(key))
            if meanings & seen:
                raise _mistake(f"{key.value:.100} is set twice", key.start_mark)
            seen |= meanings


def _expanded(node: yaml.Node, depth: int) -> Iterator[tuple[yaml.Node, int]]:
    """The node and all the nodes in it, each with its depth and as often as it is used."""
    yield node, depth
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _expanded(item, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        for key, member in node.value:
            yield key, depth + 1
            yield from _expanded(member, depth + 1)


def _mistake(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place)
