"""A side table in memory, and the form in which it is stored with a model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from rayrec.data.columns import cells
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.spelling import Column, id_text
from rayrec.data.joins.index import UNMATCHED, JoinIndex, Keys
from rayrec.data.joins.reading import INDEX_BYTES_PER_ROW, SideFiles
from rayrec.data.rows import Columns, Problem
from rayrec.errors import UserError


class Description(BaseModel):
    """What is known of a side table without its rows."""

    key: str
    """The column of the rows that it is joined by."""
    side_key: str
    columns: Columns
    """The columns that features use. The table has these, and `side_key`."""

    @property
    def columns_with_key(self) -> Columns:
        return self.columns | {self.side_key: "id"}


class Version(BaseModel):
    """Which rows a side table was read with."""

    fingerprints: dict[str, str]
    """Those of its files, which a resumed run must find unchanged."""
    cache_key: str
    """A hash of its files and of the settings that they were read by."""


@dataclass(frozen=True, eq=False)
class SideTable:
    """The used columns of a side table, with an index of its keys.

    It is made of Arrow and NumPy buffers, which the processes of a node share when it is in Ray's object store.
    """

    name: str
    description: Description
    version: Version
    rows: pa.Table
    spelling: Spelling
    files: SideFiles | None = None
    """Where it was read from. None for the copy in a model."""

    @classmethod
    def read(cls, files: SideFiles, description: Description, spelling: Spelling) -> "SideTable":
        """Read a table from its files. Bad rows and repeated keys are refused."""
        source = files.open(description.columns_with_key)
        settings = files.config.model_dump(exclude={"path"}) | {"used": description.columns}
        version = Version(fingerprints=source.fingerprints, cache_key="".join(source.cache_keys(settings)))
        table = cls(files.name, description, version, files.read(source), spelling, files)
        if repeated := table.index.repeated:
            first, second = table._places(list(repeated))
            key = id_text(table.rows[description.side_key].take([repeated[0]]), "", spelling)[0].as_py()
            raise UserError(
                f"data.joins.{files.name}: {first} and {second} have the same {description.side_key}, "
                f"{key.decode(errors='replace')[:60]!r}. A side table needs one row for each key: remove the others, "
                f"or choose one with data.joins.{files.name}.where."
            )
        return table

    @classmethod
    def unpacked(
        cls, name: str, description: Description, version: Version, content: np.ndarray, spelling: Spelling
    ) -> "SideTable":
        """The table whose rows `packed` gave as `content`."""
        rows = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
        rows.validate(full=True)  # kernels read its buffers without checking bounds
        return cls(name, description, version, rows, spelling)

    def packed(self) -> np.ndarray:
        """The rows as the bytes of a compressed Arrow stream."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.rows.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(self.rows)
        return np.frombuffer(sink.getvalue(), np.uint8)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        """Its size as the limit counts it."""
        return self.rows.nbytes + INDEX_BYTES_PER_ROW * len(self)

    @cached_property
    def index(self) -> JoinIndex:
        name = self.description.side_key
        problems: list[Problem] = []
        keys = Keys.of(self.rows[name], name, self.spelling, problems)
        self.refuse(problems)
        return JoinIndex(keys)

    def match(self, keys: Column, name: str, problems: list[Problem]) -> np.ndarray:
        """For each cell of the rows' column `name`, the row of this table that it names, from 1, or UNMATCHED."""
        return self.index.find(Keys.of(keys, name, self.spelling, problems))

    def take(self, column: str, matches: np.ndarray) -> pa.Array:
        """The cell of `column` for each match. That of an unmatched row is missing."""
        return cells.plain(self.rows[column]).take(pa.array(matches - 1, mask=matches == UNMATCHED))

    def refuse(self, problems: list[Problem]) -> None:
        """Raise UserError for the first of some bad cells of this table, if there are any."""
        if problems:
            row, column, reason = min(problems)
            raise UserError(f"{self._places([row])[0]}, column {column}: {reason}.")

    def _places(self, rows: list[int]) -> list[str]:
        if self.files is None:
            return [f"The model's side table {self.name}, row {row + 1}" for row in rows]
        return self.files.places(self.description.columns_with_key, rows)
