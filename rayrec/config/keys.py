"""What a dotted config key may change, answered from the markers on its field. See `rayrec.key_policy`."""

import re
from collections.abc import Iterable, Iterator
from functools import reduce
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from rayrec.config.schema import Config
from rayrec.key_policy import (
    FREE_ON_RESUME,
    FREE_ON_WARM_START,
    FREE_WHEN_SCORING,
    INPUT_PATH,
    NOT_SEARCHABLE,
    Marker,
    fields_marked,
    marker_of,
)
from rayrec.settings import Settings

_ANY_NAME = "NAME"
"""Stands for a name of the user's choice, as in `data.sources.NAME.ratio`."""


class SchemaField(NamedTuple):
    """A field of the schema, with its place in a config."""

    key: str
    owner: type[Settings]
    """The class of the section that has the field."""
    subsection: type[Settings] | None
    """The class of the field's value or, if that is a mapping, of its entries. None if they are plain values."""
    is_mapping: bool

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def has_keys(self) -> bool:
        """Whether the value is a section or a mapping, so that longer dotted keys lead into it."""
        return self.subsection is not None or self.is_mapping


def may_change_on_resume(config: Config, key: str) -> bool:
    """Whether `key` may differ between `config` and an earlier start of its run."""
    return holds(config, key, FREE_ON_RESUME)


def may_change_on_warm_start(config: Config, key: str) -> bool:
    """Whether `key` may differ between `config` and the run that its `train.init_from` names."""
    return holds(config, key, FREE_ON_WARM_START)


def may_change_when_scoring(config: Config, key: str) -> bool:
    """Whether `key` may be overridden on a model that was trained with `config`.

    A marked section is overridden key by key, not replaced whole.
    """
    field = _find_field(config, key)
    if field and field.has_keys and marker_of(field.owner, field.name, FREE_WHEN_SCORING):
        return False
    return holds(config, key, FREE_WHEN_SCORING)


def joins_to_reread(keys: Iterable[str]) -> set[str]:
    """The side tables that a trained model reads again when these keys are overridden.

    Any key of a join but `key` says so, even with its old value, since the file at the old path may be new.
    """
    return {match[1] for key in keys if (match := re.fullmatch(r"data\.joins\.([\w-]+)(\.(?!key$).+)?", key))}


def may_be_searched(config: Config, key: str) -> bool:
    """Whether a sweep may search `key`. It may search a whole section unless one of the section's fields forbids it."""
    if key.partition(".")[0] == "tune" or holds(config, key, NOT_SEARCHABLE):
        return False
    field = _find_field(config, key)
    if field and field.subsection and not field.is_mapping:
        return not fields_marked(field.subsection, NOT_SEARCHABLE)
    return True


def names_input(config: Config, key: str) -> bool:
    """Whether the value of `key` names files that the run reads."""
    return holds(config, key, INPUT_PATH)


def keys_with(config: Config, policy: Marker) -> list[str]:
    """The keys whose own marker makes `policy` hold in `config`. `data.*` stands for all the keys under `data`."""
    keys = []
    for field in schema_fields(config):
        if marker_of(field.owner, field.name, policy) and holds(config, field.key, policy):
            keys.append(f"{field.key}.*" if field.has_keys else field.key)
    return keys


def marker_for(config: Config, key: str, policy: Marker) -> Marker | None:
    """The innermost marker of `policy` on the field of `key` or on a section around it."""
    markers = [marker_of(field.owner, field.name, policy) for field in _fields_along(config, key)]
    return next(filter(None, reversed(markers)), None)


def schema_fields(config: Config) -> Iterator[SchemaField]:
    """Every field that a config of this task and model can have, each section before its fields."""

    def walk(section: type[Settings], prefix: str, enclosing: set[type[Settings]]) -> Iterator[SchemaField]:
        for name in section.model_fields:
            field = _describe(config, section, prefix + name)
            yield field
            if field.subsection and field.subsection not in enclosing:  # a plug-in's section may hold its own kind
                inner = f"{field.key}.{_ANY_NAME}." if field.is_mapping else f"{field.key}."
                yield from walk(field.subsection, inner, enclosing | {field.subsection})

    return walk(Config, "", {Config})


def holds(config: Config, key: str, policy: Marker) -> bool:
    """Whether `policy` holds for `key` in `config`, with the condition of its marker taken into account."""
    marker = marker_for(config, key, policy)
    if marker is None:
        return False
    if marker.unless_set and reduce(getattr, marker.unless_set.split("."), config):
        return False
    if marker.needs_key and not _find_field(config, marker.needs_key):
        return False
    return marker.holds


def _find_field(config: Config, key: str) -> SchemaField | None:
    return next((field for field in _fields_along(config, key) if field.key == key), None)


def _fields_along(config: Config, key: str) -> Iterator[SchemaField]:
    """The fields that lead to `key`, outermost first, as far as the schema knows them."""
    parts = key.split(".")
    section: type[Settings] | None = Config
    depth = 0
    while section and depth < len(parts) and parts[depth] in section.model_fields:
        field = _describe(config, section, ".".join(parts[: depth + 1]))
        yield field
        section = field.subsection
        depth += 2 if field.is_mapping else 1  # the name of a mapping's entry is no field


def _describe(config: Config, owner: type[Settings], key: str) -> SchemaField:
    name = key.rpartition(".")[2]
    if owner is Config and isinstance(value := getattr(config, name), Settings):
        return SchemaField(key, owner, type(value), False)  # the task decides the class of `features` and `model`
    annotation = _bare_type(owner.model_fields[name].annotation)
    is_mapping = get_origin(annotation) is dict
    content = _bare_type(get_args(annotation)[-1]) if is_mapping else annotation
    is_settings = isinstance(content, type) and issubclass(content, Settings)
    return SchemaField(key, owner, content if is_settings else None, is_mapping)


def _bare_type(annotation: Any) -> Any:
    """X, for `X | None` and for `Annotated[X, ...]`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation
