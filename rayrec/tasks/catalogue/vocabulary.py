"""The items that a model knows, in the user's own ids."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.ids.config import IdSettings, Spelling
from rayrec.data.ids.id_lists import read_id_lists
from rayrec.data.ids.spelling import Column, id_text
from rayrec.data.ids.vocabulary import IdVocabulary
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem
from rayrec.errors import UserError

_DEFAULTS = IdSettings()


def item_text(
    column: Column, name: str, spelling: Spelling = "canonical", problems: list[Problem] | None = None
) -> pa.Array:
    """The ids of items or sessions as strings, which are equal however a value was stored. A missing id is empty."""
    return _as_strings(id_text(column, name, spelling, problems), name, spelling)


def _as_strings(text: pa.Array, name: str, spelling: Spelling) -> pa.Array:
    """The binary result of `id_text` as strings."""
    try:
        text = text.cast(pa.string())
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} holds ids that are not UTF-8 text.") from None
    if spelling == "canonical":
        return text
    text = pc.ascii_trim_whitespace(text)  # even verbatim, 12, " 12" and "12.0" are one id
    if pc.any(pc.ends_with(text, ".0")).as_py():
        return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


class SessionItems(NamedTuple):
    """The items of some sessions, one after another, without missing ones and padding."""

    rows: np.ndarray
    """For each item, the number of its session."""
    items: pa.Array
    """As `item_text` gives them."""
    stored: pa.Array
    """In the type and spelling that the file has."""
    is_real: Ragged
    """For each value of each cell, whether it is among these items."""


def session_items(
    column: Column, name: str, features: IdSettings = _DEFAULTS, problems: list[Problem] | None = None
) -> SessionItems:
    """The items of a column of lists, or of lists that were stored as text."""
    column = cells.plain(column)
    if pa.types.is_floating(column.type) and pc.all(column.is_null(nan_is_null=True)).as_py():
        column = pa.nulls(len(column))  # pandas reads a column of empty cells as numbers
    if not (lists.is_list(column) or cells.is_text(column) or pa.types.is_null(column.type)):
        raise UserError(f"Column {name} should hold lists of items, not {column.type}.")
    id_lists = read_id_lists(column, name, None, features.spelling, features.padding, problems)
    items = _as_strings(id_lists.text, name, features.spelling)
    is_real = id_lists.is_real & (pc.binary_length(items).to_numpy() > 0)
    rows, stored = id_lists.row_numbers()[is_real], id_lists.stored.filter(is_real)
    return SessionItems(rows, items.filter(is_real), stored, Ragged.of_lengths(id_lists.lengths, is_real))


def own_spellings(stored: Column, items: pa.Array) -> dict[str, str]:
    """The user's spelling of each of the `items` that is not written canonically, so that predictions can use it."""
    if not cells.is_text(stored := cells.plain(stored)):
        return {}
    as_written = item_text(stored, "", "verbatim")
    pairs = pa.table({"item": items, "own": as_written}).filter(pc.not_equal(items, as_written))
    first = pairs.group_by("item", use_threads=False).aggregate([("own", "min")])
    return {
        item: spelling
        for item, spelling in zip(first["item"].to_pylist(), first["own_min"].to_pylist(), strict=True)
        if item and not item.removeprefix("-").isdigit()  # a whole number is better given back as one
    }


@dataclass(frozen=True)
class Vocabulary:
    """The items that a session model can rank. An item's number is its place among them, from 0."""

    items: pa.Array
    """Their ids as strings, as `item_text` gives them."""
    clicks: np.ndarray
    """How often each was clicked in training."""
    as_integers: bool
    """Whether the user's ids are integers, and are to be given back as such."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """See `own_spellings`."""

    @classmethod
    def empty(cls) -> "Vocabulary":
        return cls(pa.array([], pa.string()), np.zeros(0, np.int64), as_integers=False)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Vocabulary":
        """The inverse of `to_arrays`."""
        buffers = [None, pa.py_buffer(arrays["offsets"]), pa.py_buffer(arrays["text"])]
        items = pa.Array.from_buffers(pa.string(), len(arrays["clicks"]), buffers)
        spellings = json.loads(arrays["spellings"].tobytes()) if "spellings" in arrays else {}
        return cls(items, arrays["clicks"], bool(arrays["as_integers"][0]), spellings)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The vocabulary as fitted state, which is stored with the weights."""
        offsets, text = cells.text_buffers(self.items)
        arrays = {"offsets": offsets - offsets[0], "text": text[offsets[0] : offsets[-1]]}
        if self.spellings:
            arrays["spellings"] = np.frombuffer(json.dumps(self.spellings, sort_keys=True).encode(), np.uint8)
        return arrays | {"clicks": self.clicks, "as_integers": np.array([self.as_integers])}

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def index(self) -> IdVocabulary:
        return IdVocabulary(self.items)

    def numbers(self, items: pa.Array) -> np.ndarray:
        """The number of each item, or -1 for an unknown one."""
        return self.index.find(items) - 1

    def original_ids(self, numbers: np.ndarray) -> pa.Array:
        """The items with these numbers, as the training data spelt them."""
        items = self._items_as_written.take(numbers)
        return items.cast(pa.int64()) if self.as_integers else items

    @cached_property
    def _items_as_written(self) -> pa.Array:
        if not self.spellings:
            return self.items
        return pa.array([self.spellings.get(item, item) for item in self.items.to_pylist()], pa.string())
