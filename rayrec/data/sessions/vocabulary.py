"""The items that a model knows, in the user's own ids."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rayrec.data.features import cells
from rayrec.errors import UserError


def item_text(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Ids as strings that are equal however they were stored: 12, "12", " 12" and "12.0" are one."""
    try:
        text = pc.ascii_trim_whitespace(cells.id_text(column, name).cast(pa.string()))
    except pa.ArrowInvalid:
        raise UserError(f"Column {name} holds ids that are not UTF-8 text.") from None
    if pc.any(pc.ends_with(text, ".0")).as_py():
        return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


def session_items(column: pa.ChunkedArray, name: str) -> tuple[np.ndarray, pa.Array]:
    """A list column as the row of each item, and the items. Empty and null items are left out."""
    lists = column.combine_chunks()
    if pa.types.is_null(lists.type):
        lists = lists.cast(pa.list_(pa.string()))
    if "list" not in str(lists.type).partition("<")[0]:
        raise UserError(f"Column {name} should hold lists of items, not {lists.type}.")
    items, lengths = item_text(lists.flatten(), name), pc.list_value_length(lists).fill_null(0).to_numpy()
    real = pc.not_equal(items, "")
    return np.repeat(np.arange(len(lists)), lengths)[real.to_numpy(zero_copy_only=False)], items.filter(real)


@dataclass(frozen=True)
class Vocabulary:
    items: pa.Array = field(repr=False)  # strings; an item's number is its place
    clicks: np.ndarray = field(repr=False)
    as_integers: bool  # whether the user's ids are
    digest: str = field(init=False)  # stands for the items in a repr, and so in the cache's keys

    def __post_init__(self) -> None:
        arrays = self.to_arrays()
        object.__setattr__(
            self, "digest", xxhash.xxh3_128_hexdigest(arrays["offsets"].tobytes() + arrays["text"].tobytes())
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Vocabulary":
        buffers = [None, pa.py_buffer(arrays["offsets"]), pa.py_buffer(arrays["text"])]
        items = pa.Array.from_buffers(pa.string(), len(arrays["clicks"]), buffers)
        return cls(items, arrays["clicks"], bool(arrays["as_integers"][0]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        offsets, text = cells.text_buffers(self.items)
        arrays = {"offsets": offsets - offsets[0], "text": text[offsets[0] : offsets[-1]]}
        return arrays | {"clicks": self.clicks, "as_integers": np.array([self.as_integers])}

    def __len__(self) -> int:
        return len(self.items)

    def numbers(self, items: pa.Array) -> np.ndarray:
        """-1 for an unknown item."""
        return pc.index_in(items, self.items).fill_null(-1).to_numpy()

    def own_ids(self, numbers: np.ndarray) -> pa.Array:
        items = self.items.take(numbers)
        return items.cast(pa.int64()) if self.as_integers else items

    @cached_property
    def popularity_ranks(self) -> np.ndarray:
        """From 1, with ties counted against each item."""
        return (len(self) - np.searchsorted(np.sort(self.clicks), self.clicks)).astype(np.int32)
