"""One Arrow column as numbers, labels or the text of ids, whatever type the file stored it in."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from rayrec.data.columns.layouts import without_views
from rayrec.data.rows import Problem
from rayrec.errors import UserError

_LARGEST = float(np.finfo(np.float32).max)
MISSING = frozenset([*arrow_csv.ConvertOptions().null_values, r"\N"])  # the last is Hive's
_WORDS = {"false": 0.0, "true": 1.0}
LABEL_WORDS = _WORDS | {"f": 0.0, "t": 1.0, "no": 0.0, "yes": 1.0, "n": 0.0, "y": 1.0}


def text_buffers(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and bytes of a binary array, uncopied."""
    _, offset_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1, cells.offset * 4)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False  # one compiled version serves every source
    return offsets, data


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as one array, without dictionary encoding."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else without_views(column).combine_chunks()
    return without_views(column).dictionary_decode() if pa.types.is_dictionary(column.type) else column


def is_text(column: pa.Array) -> bool:
    """Whether an array holds strings or bytes, of any of Arrow's layouts."""
    name = str(column.type).partition("<")[0]
    return "string" in name or "binary" in name


def _cast(column: pa.Array, target: pa.DataType, name: str) -> pa.Array:
    try:
        return column if column.type == target else column.cast(target, safe=False)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise UserError(f"Column {name} holds {column.type}, which cannot be used as this kind of feature.") from None


def _parse_number(cell: bytes | None, words: Mapping[str, float] = _WORDS) -> float:
    """A cell as a float: NaN for a missing value, and infinity for one that is no number."""
    text = (cell or b"").decode(errors="replace").strip()
    try:
        return np.nan if text in MISSING else float(words.get(text.lower(), text.replace("_", "?")))
    except ValueError:
        return np.inf


def _single_digits(column: pa.Array) -> np.ndarray | None:
    """The values, if every cell is one digit, as labels nearly always are."""
    if column.type != pa.binary() or column.null_count or not len(column):
        return None
    offsets, data = text_buffers(column)
    digits = data[offsets[0] : offsets[-1]] - np.uint8(ord("0"))
    return digits.astype(np.float64) if (np.diff(offsets) == 1).all() and digits.max() <= 9 else None


def _as_floats(column: pa.Array, name: str, words: Mapping[str, float] = _WORDS) -> np.ndarray:
    """Any column as float64. Text is parsed once for each distinct cell, and may be one of the `words`."""
    if not is_text(column):
        return _cast(column, pa.float64(), name).to_numpy(zero_copy_only=False)
    if (digits := _single_digits(column)) is not None:
        return digits
    coded = column.cast(pa.large_binary()).dictionary_encode(null_encoding="encode")
    values = np.array([_parse_number(cell, words) for cell in coded.dictionary.to_pylist()])
    return values.take(coded.indices.to_numpy())


def distinct_texts(column: pa.Array | pa.ChunkedArray, name: str) -> tuple[list[str], np.ndarray]:
    """The text of each distinct cell, without the white space around it, and for each row its place among these."""
    coded = id_text(column, name).dictionary_encode()
    return [cell.decode(errors="replace").strip() for cell in coded.dictionary.to_pylist()], coded.indices.to_numpy()


def problems(column: pa.Array, wrong: np.ndarray, name: str, complaint: str) -> list[Problem]:
    """A `Problem` for each cell that the mask `wrong` marks: the cell, followed by the `complaint`."""
    if not wrong.any():
        return []
    rows = np.flatnonzero(wrong).tolist()
    cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in column.take(rows).tolist()]
    shown = ["an empty cell" if cell in (None, "") else repr(cell)[:60] for cell in cells]
    return [Problem(row, name, f"{cell} {complaint}") for row, cell in zip(rows, shown, strict=True)]


def numbers(
    column: pa.ChunkedArray, name: str, words: Mapping[str, float] = _WORDS
) -> tuple[np.ndarray, list[Problem]]:
    """A column as float64, with NaN where the value is missing, and the cells that are no finite float32."""
    cells = plain(column)
    values = _as_floats(cells, name, words)
    return values, problems(cells, np.abs(values) > _LARGEST, name, "is not a finite number such as 1234.5")


def labels(column: pa.ChunkedArray, name: str) -> tuple[np.ndarray, list[Problem]]:
    """A column of binary labels as float32 zeros and ones, and the cells that are no such label."""
    cells = plain(column)
    values = _as_floats(cells, name, LABEL_WORDS)
    # Where both 0 and -1 occur, the rarer is more likely to mean "unknown" than "no click".
    negative = -1 if (values == -1).sum() > (values == 0).sum() else 0
    wrong = (values != negative) & (values != 1)
    complaint = "is not a binary label (0 or 1, -1 or 1, false or true, no or yes)"
    if wrong.any() and (np.isfinite(values) & ~np.isin(values, (-1, 0, 1))).mean() > 0.5:
        complaint += "; to predict numbers, set features.objective=regression"
    return (values == 1).astype(np.float32), problems(cells, wrong, name, complaint)


def id_text(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Ids as a binary array without nulls. A number becomes its digits, so an id is the same however it is stored."""
    cells = plain(column)
    if pa.types.is_floating(cells.type):
        values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if (np.abs(values) > 2 ** (np.finfo(cells.type.to_pandas_dtype()).nmant + 1)).any():
            raise UserError(
                f"Column {name} holds ids as {cells.type}, which has rounded the large ones. Store them as text or "
                "as integers (in pandas, the nullable Int64)."
            )
        whole = values == np.floor(values)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        cells = pc.if_else(np.isnan(values), "", pc.if_else(whole, digits, cells.cast(pa.string())))
    elif not is_text(cells):
        cells = _cast(cells, pa.string(), name)
    if cells.type != pa.binary():
        cells = cells.cast(pa.binary())
    return cells.fill_null(b"") if cells.null_count else cells
