"""Writing a stream of tables to one Parquet, CSV or text file, which appears only when it is whole."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv as arrow_csv

from rayrec.data.files import InputFile
from rayrec.errors import UserError
from rayrec.inference.protected import check_is_no_input, check_is_no_stored_work
from rayrec.storage import Location, absolute_output

PARQUET = (".parquet",)
TABLES = (*PARQUET, ".csv")
TEXT_OR_TABLES = (*TABLES, ".txt")
_FORMULA = r"^[=@+\-\t\r]"
_NUMBER = r"^[+-]?\d*\.?\d+([eE][+-]?\d+)?$"
_ROW_GROUP_ROWS = 2**17


class Output:
    """A file that a command is about to write, checked so that writing it destroys no input and no stored work."""

    def __init__(
        self, name: str, inputs: Sequence[InputFile], endings: Sequence[str] = TABLES, protected: Iterable[str] = ()
    ) -> None:
        """`protected` names further files, folders and globs that must neither lose nor gain a file."""
        self.location = Location.of(absolute_output(name))
        if not self.location.name.lower().endswith(tuple(endings)):
            for_parts = ", or in / for a folder of parts" if endings in (TEXT_OR_TABLES, PARQUET) else ""
            raise UserError(f"The output's name should end in {' or '.join(endings)}{for_parts}: {name}")
        if any(self.location.is_same_file(file.location) for file in inputs):
            raise UserError(f"{self.location} is one of the inputs. Write somewhere else.")
        if self.location.exists() and not self.location.info().is_file:
            raise UserError(f"{self.location} is a folder. Name a file.")
        check_is_no_input(self.location, protected)
        is_a_sweeps_own_table = self.location.name == "trials.csv" and not inputs
        if not is_a_sweeps_own_table:
            check_is_no_stored_work(self.location)

    def write(self, tables: Iterable[pa.Table]) -> int:
        """Write the tables in the format that the name's ending gives, and return the number of rows."""
        with self.creating() as file:
            num_rows = write_tables(file, tables, self.location.name.lower().rpartition(".")[2])
            if num_rows is None:
                raise UserError("The input holds no rows.")
        return num_rows

    @contextmanager
    def creating(self) -> Iterator[pa.NativeFile]:
        """The file to write to. It takes the output's name if the block ends without an error."""
        with _draft_for(self._local_stand_in, private=not self.location.is_local) as draft:
            with draft.create() as file:
                yield file
            draft.move(self.location)

    @contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """A private, temporary folder for an output of several files."""
        with _draft_for(self._local_stand_in, private=True) as draft:
            os.mkdir(folder := _scratch_of(draft).path, 0o700)
            try:
                yield folder
            finally:
                _scratch_of(draft).delete()

    @property
    def _local_stand_in(self) -> Location:
        """The local path beside which drafts are made. An object store cannot rename a large file."""
        return self.location if self.location.is_local else Location.of(tempfile.gettempdir()) / "rayrec"


def write_tables(file: pa.NativeFile, tables: Iterable[pa.Table], ending: str) -> int | None:
    """Write tables as `parquet`, `csv` or `txt`. Returns the number of rows, or None if there was no table."""
    if ending == "csv":
        tables = map(_as_spreadsheet_text, tables)
    writer = None
    num_rows = 0
    try:
        for table in _gathered(tables):
            writer = writer or _WRITERS[ending](file, table.schema)
            writer.write_table(table)
            num_rows += len(table)
        if writer is None:
            return None
        writer.close()
    finally:
        if isinstance(writer, pq.ParquetWriter):
            writer.is_open = False  # after an error, it must not try to finish the file when it is collected
    return num_rows


def _scratch_of(draft: Location) -> Location:
    return draft.parent / f"{draft.name}.scratch"


@contextmanager
def _draft_for(target: Location, private: bool) -> Iterator[Location]:
    """An empty draft. It is locked while in use, which tells it from those that killed processes left."""
    os.makedirs(target.parent.path, exist_ok=True)
    _delete_stale_drafts(target)
    draft = target.draft()
    try:
        with open(os.open(draft.path, os.O_WRONLY | os.O_CREAT, 0o600 if private else 0o666), "wb") as file:
            with suppress(OSError):  # where there are no locks, no draft is ever taken for stale
                fcntl.flock(file, fcntl.LOCK_EX)
            yield draft
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft.path)


def _delete_stale_drafts(target: Location) -> None:
    """Delete the drafts of `target` that no process has locked."""
    with suppress(PermissionError):
        for draft in (target.parent / name for name in os.listdir(target.parent.path)):
            if draft.draft_of == target.name:
                with suppress(OSError), open(draft.path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _scratch_of(draft).delete()
                    os.unlink(draft.path)


class _LineWriter:
    """Writes a column of text as lines, with the methods of Arrow's writers."""

    def __init__(self, file: pa.NativeFile, schema: pa.Schema) -> None:
        if schema.names != ["text"]:
            raise UserError(
                f"A .txt file holds one column of text. For {', '.join(schema.names)}, use .parquet or .csv."
            )
        self._file = file

    def write_table(self, table: pa.Table) -> None:
        # A line break inside a cell would shift every later row.
        lines = (" ".join((text or "").splitlines()) for text in table["text"].to_pylist())
        self._file.write("".join(f"{line}\n" for line in lines).encode())

    def close(self) -> None:
        self._file.flush()


def _parquet_writer(file: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    # Scores hardly repeat, so a dictionary of them is wasted work.
    return pq.ParquetWriter(file, schema, use_dictionary=[field.name for field in schema if field.type != pa.float32()])


_WRITERS = {"parquet": _parquet_writer, "csv": arrow_csv.CSVWriter, "txt": _LineWriter}


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Fewer and larger tables, all with the first one's column types."""
    pending: list[pa.Table] = []
    schema = None
    for table in tables:
        schema = schema or table.schema
        try:
            pending.append(table.cast(schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"A kept column has different types in different files: {error}") from None
        if sum(map(len, pending)) >= _ROW_GROUP_ROWS:
            yield pa.concat_tables(pending)
            pending = []
    if pending:
        yield pa.concat_tables(pending)


def _as_spreadsheet_text(table: pa.Table) -> pa.Table:
    """The table with an apostrophe before each cell, such as =1+1, that a spreadsheet would run as a formula."""
    columns = [_escape_formulas(column) for column in table.columns]
    return pa.table(columns, _escape_formulas(pa.chunked_array([table.column_names])).to_pylist())


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_nested(column.type):
        return pa.chunked_array(
            [[json.dumps(cell, ensure_ascii=False, default=str) for cell in column.to_pylist()]], pa.string()
        )
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        raise UserError(
            f"A CSV file cannot hold a kept column of {column.type} that is no text. Use .parquet."
        ) from None
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
