"""Data that lives in Python: pandas and Polars frames, Arrow tables and Ray Datasets. All are called frames here."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rayrec.data.frames.layout import PART_ROWS, parts_in, regrouped, shown_name, write_part
from rayrec.data.frames.signature import Signature, signature_of
from rayrec.errors import UserError
from rayrec.inference.frames import as_stored
from rayrec.storage import Location


def is_frame(value: object) -> bool:
    """Whether `value` holds rows, or a query that gives them."""
    if _is_instance(value, "pandas", "Series") or _is_instance(value, "polars", "Series"):
        return False
    if is_dataset(value) or _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "polars", "LazyFrame"):
        return True
    return hasattr(type(value), "__arrow_c_stream__") and not isinstance(value, pa.ChunkedArray)


def is_dataset(value: object) -> bool:
    return _is_instance(value, "ray.data", "Dataset")


def is_query(frame: object) -> bool:
    """Whether a frame's rows are computed when they are asked for, and so may differ from one time to the next."""
    is_in_memory = _is_instance(frame, "pandas", "DataFrame") or _is_instance(frame, "polars", "DataFrame")
    return not is_in_memory and not isinstance(frame, pa.Table | pa.RecordBatch)


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` without an import: nobody holds a frame of a library that has not been imported."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))


def store(frame: Any, folder: Location, address: str | None = None) -> None:
    """Write the rows of a frame into a new, private `folder`. A Dataset runs on the user's Ray, or at `address`."""
    if folder.is_local:
        os.makedirs(folder.parent.path, exist_ok=True)
        os.mkdir(folder.path, 0o700)
    if is_dataset(frame):
        with _ray_tasks(folder, address) as tasks:
            tasks.store(frame, folder)
    else:
        for number, tables in enumerate(regrouped(_tables(frame, shown_name(folder.path)), PART_ROWS)):
            write_part(folder, number, tables)
    if not parts_in(folder):
        raise UserError(f"{shown_name(folder.path)} holds no rows.")


def have_same_rows(frame: Any, first: Location, second: Location, address: str | None = None) -> bool:
    """Whether two stored copies hold the same rows. If `frame`, which one is from, is a query, any order will do."""
    if is_dataset(frame):
        with _ray_tasks(first, address) as tasks:
            ours, theirs = (tasks.signature(parts_in(folder), shown_name(folder.path)) for folder in (first, second))
    else:
        ours, theirs = (Signature.sum(map(signature_of, parts_in(folder))) for folder in (first, second))
    return ours.in_any_order == theirs.in_any_order if is_query(frame) else ours == theirs


@contextmanager
def _ray_tasks(folder: Location, address: str | None) -> Iterator[Any]:
    from rayrec.cluster.connection import connected
    from rayrec.cluster.datasets import FolderTasks

    with connected(address):
        yield FolderTasks(folder)


def _tables(frame: Any, name: str) -> Iterator[pa.Table]:
    """The rows of a frame as Arrow tables. What has to be converted or computed comes a piece at a time."""
    if isinstance(frame, pa.Table):
        yield frame
    elif _is_instance(frame, "pandas", "DataFrame"):
        for start in range(0, len(frame), PART_ROWS):
            yield _from_pandas(frame.iloc[start : start + PART_ROWS])
    elif _is_instance(frame, "polars", "LazyFrame"):
        for piece in frame.collect_batches(chunk_size=PART_ROWS, maintain_order=True):
            yield _from_polars(piece)
    elif _is_instance(frame, "polars", "DataFrame"):
        yield from map(_from_polars, frame.iter_slices(PART_ROWS))
    else:
        try:
            for batch in pa.RecordBatchReader.from_stream(frame):
                yield pa.Table.from_batches([batch])
        except pa.ArrowException as error:
            raise UserError(f"{name} cannot be read as Arrow: {error}") from None


def _from_pandas(frame: Any) -> pa.Table:
    """The columns of a frame, and the named levels of its index, where a side table often has its key."""
    columns = [(str(name), values) for name, values in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            columns.append((str(name), frame.index.get_level_values(level)))
    return pa.Table.from_arrays([as_stored(values) for _, values in columns], [name for name, _ in columns])


def _from_polars(frame: Any) -> pa.Table:
    """A frame in Arrow's types. Python objects and 128-bit integers, which Arrow lacks, become text."""
    import polars

    for name, data_type in frame.schema.items():
        if data_type == polars.Object:
            texts = [None if value is None else str(value) for value in frame[name]]
            frame = frame.with_columns(polars.Series(name, texts, polars.String))
        elif str(data_type) in ("Int128", "UInt128"):
            frame = frame.with_columns(frame[name].cast(polars.String))
    return frame.to_arrow()
