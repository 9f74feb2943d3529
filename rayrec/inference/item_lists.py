"""A caller's lists of allowed and excluded items: reading them, and finding their ids in a model."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.data.columns import cells
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import fold
from rayrec.errors import UserError
from rayrec.inference.frames import as_arrow
from rayrec.storage import Location, absolute
from rayrec.tasks.catalogue.offered import ItemSet
from rayrec.tasks.catalogue.recommender import Recommender

Items: TypeAlias = "ItemList | Iterable[Any]"
"""Item ids, as a list, a set, an array or a column of a frame; or what `Model.item_list` made of them."""
_USUAL_NAMES = ("item", "item_id", "itemid")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class ItemList:
    """Item ids that have been looked up in a model, so that any number of its calls can use them."""

    items: ItemSet
    num_unknown: int
    """How many distinct ids the model does not know. They have no effect."""
    first_unknown: Any
    model_key: str

    def __len__(self) -> int:
        return len(self.items)


def looked_up(ids: Any, recommender: Recommender, name: str, model_key: str) -> ItemList:
    """The `ids` of the argument `name`, matched as those of any input are."""
    if isinstance(ids, ItemList):
        if ids.model_key != model_key:
            raise UserError(f"{name} was made by the item_list of another model.")
        return ids
    column = _as_column(ids, name)
    numbers = recommender.item_numbers(column, name) if len(column) else np.zeros(0, np.int64)
    is_known = numbers >= 0
    items = ItemSet(np.unique(numbers[is_known]).astype(np.int64), recommender.num_items)
    if is_known.all():
        return ItemList(items, 0, None, model_key)
    unknown = column.filter(~is_known).unique()
    return ItemList(items, len(unknown), unknown[0].as_py(), model_key)


def _as_column(ids: Any, name: str) -> pa.Array:
    is_table = hasattr(ids, "columns") or getattr(ids, "ndim", 1) != 1
    if is_table or isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise UserError(f"Give {name} as a list of item ids, not as {type(ids).__name__}.")
    if hasattr(ids, "to_arrow"):  # a Polars series
        ids = ids.to_arrow()
    is_array = isinstance(ids, pa.Array | pa.ChunkedArray | np.ndarray) or hasattr(ids, "iloc")
    try:
        column = cells.plain(as_arrow(ids if is_array else list(ids), name))
        is_flat = not pa.types.is_nested(column.type)
    except pa.ArrowException:
        is_flat = False
    if not is_flat:
        raise UserError(f"{name} should hold item ids, and no lists or dicts. It applies to all rows alike.")
    return column


def read_ids(name: str | os.PathLike[str], item_column: str) -> pa.Array:
    """The ids in the files that `name` stands for: a column of Parquet, CSV or TSV, or else one on each line."""
    names = [*dict.fromkeys([item_column, *_USUAL_NAMES])]
    location = Location.of(absolute(os.fspath(name)))
    # `find_files` would take a file of ids that look like paths or URLs for a list of further files.
    files = [InputFile.of(location, info)] if (info := location.info()).is_file else find_files(os.fspath(name))
    columns = [_ids_in(file, names) for file in files]
    if len({column.type for column in columns}) > 1:
        raise UserError(f"The files of {os.fspath(name)} hold ids of different types. Store them alike.")
    return pa.concat_arrays(columns)


def _ids_in(file: InputFile, names: list[str]) -> pa.Array:
    try:
        with file.open() as stream:
            start = stream.read_at(4, 0)
            if start == b"PAR1":
                parquet = pq.ParquetFile(stream)
                present = parquet.schema_arrow.names
                return cells.plain(parquet.read([present[_column_among(present, names, file) or 0]]).column(0))
            codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
            stream.seek(0)
            text = pa.input_stream(stream, codec).read().decode("utf-8-sig")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{file} is neither Parquet nor UTF-8 text with item ids: {error}") from None
    rows = _rows_of(text, file)
    place = _column_among(rows[0], names, file) if rows else None
    if place is not None:
        rows = rows[1:]
    return pa.array([row[place or 0] for row in rows], pa.string())


def _rows_of(text: str, file: InputFile) -> list[list[str]]:
    """The cells of each line that is not blank. Only the name's ending makes a comma or a tab a separator."""
    ending = os.path.splitext(file.location.name.lower().removesuffix(".gz").removesuffix(".zst"))[1]
    if ending not in _SEPARATORS:
        return [[line.rstrip("\n")] for line in io.StringIO(text, newline=None) if line.strip()]
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=_SEPARATORS[ending], strict=True)
    rows: list[list[str]] = []
    try:
        for row in filter(None, reader):
            if rows and len(row) != len(rows[0]):
                raise csv.Error(f"it has {len(row)} columns, and the first line {len(rows[0])}")
            rows.append(row)
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}.") from None
    return rows


def _column_among(present: list[str], names: list[str], file: InputFile) -> int | None:
    """The place of the first of `names` that is `present`. None for a lone column that is called otherwise."""
    folded = [fold(name.strip()) for name in present]
    place = next((folded.index(fold(name)) for name in names if fold(name) in folded), None)
    if place is None and len(present) != 1:
        raise UserError(f"{file} has {len(present)} columns. Give it only that of item ids, or name that {names[0]}.")
    return place
