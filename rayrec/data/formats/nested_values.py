"""Taking the steps of a route through the values of a batch."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.formats import vectors
from rayrec.data.formats.base import fold
from rayrec.data.formats.nested_routes import Step


class Part:
    """The values that some steps lead to from the rows of a batch.

    Each further step is taken once, however many wanted columns lie beyond it.
    """

    def __init__(self, values: pa.Array, rows: np.ndarray | None = None, no_list: pa.Array | None = None) -> None:
        self._values = values
        # Once a list has been entered: the row of each value, and for each row whether its list is null.
        self._rows = rows
        self._no_list = no_list
        self._beyond: dict[Step, Part] = {}

    def after(self, steps: Iterable[Step], name: str) -> "Part":
        """The part that `steps` lead to. `name` is the wanted column, for messages."""
        part = self
        for step in steps:
            if step not in part._beyond:
                part._beyond[step] = part._take(step, name)
            part = part._beyond[step]
        return part

    def column(self) -> pa.Array:
        """The values, with one cell for each row. Lists within lists are joined."""
        if self._rows is None or self._no_list is None:
            return self._values
        if lists.is_list(self._values):
            return self._items().column()
        lengths = np.bincount(self._rows, minlength=len(self._no_list))
        return pa.LargeListArray.from_arrays(lists.offsets_of(lengths), self._values, mask=self._no_list)

    def entries_with(self, key: str) -> list[np.ndarray]:
        """The entries of these maps with each spelling of a key. The exact spelling comes last."""
        spellings = self._entries_by_key.get(fold(key), {})
        return [spellings[name] for name in sorted(spellings, key=lambda name: (name == key, name))]

    def _take(self, step: Step, name: str) -> "Part":
        if step.kind == "vector":
            return Part(vectors.as_lists(self._values, name), self._rows, self._no_list)
        if step.kind == "items":
            return self._items()
        if step.kind == "member":
            structs = vectors.storage(self._values)
            values, has_member = pc.struct_field(structs, [step.name]), structs.is_valid()
        else:
            values, has_member = self._look_up(step.name)
        if self._rows is None:
            return Part(values)
        # As in JSON, an item without the member adds nothing to the list.
        return Part(values.filter(has_member), self._rows[has_member.to_numpy(zero_copy_only=False)], self._no_list)

    def _items(self) -> "Part":
        values = vectors.storage(self._values)
        rows, no_list = (
            (np.arange(len(values)), values.is_null()) if self._rows is None else (self._rows, self._no_list)
        )
        return Part(values.flatten(), np.repeat(rows, lists.lengths_of(values)), no_list)

    def _look_up(self, key: str) -> tuple[pa.Array, pa.Array]:
        """Each map's value for a key, and whether it has the key. Letter case and spaces only break a tie."""
        owners, _, items = self._entries
        chosen = np.full(len(self._values), -1)
        for entries in self.entries_with(key):
            chosen[owners[entries]] = entries
        return items.take(pa.array(chosen, mask=chosen < 0)), pa.array(chosen >= 0)

    @cached_property
    def _entries(self) -> tuple[np.ndarray, pa.Array, pa.Array]:
        return entries_of(vectors.storage(self._values))

    @cached_property
    def _entries_by_key(self) -> dict[str, dict[str, np.ndarray]]:
        """The numbers of the maps' entries, by their folded key and then by its spelling."""
        coded = self._entries[1].dictionary_encode()
        codes = coded.indices.to_numpy()
        order = np.argsort(codes.astype(np.min_scalar_type(len(coded.dictionary))), kind="stable")
        offsets = lists.offsets_of(np.bincount(codes))
        by_key: dict[str, dict[str, np.ndarray]] = {}
        for code, key in enumerate(coded.dictionary.to_pylist()):
            name = key.decode(errors="replace")
            by_key.setdefault(fold(name), {})[name] = order[offsets[code] : offsets[code + 1]]
        return by_key


def entries_of(maps: pa.MapArray) -> tuple[np.ndarray, pa.Array, pa.Array]:
    """For each entry of some maps: the number of its map, its key as bytes, and its value."""
    as_lists = maps.view(pa.list_(maps.type.field(0)))
    keys, items = as_lists.flatten().flatten()
    return np.repeat(np.arange(len(maps)), lists.lengths_of(as_lists)), cells.id_text(keys, "of a map's keys"), items
