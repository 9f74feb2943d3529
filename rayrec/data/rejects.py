"""Counting bad rows against the run's limit, and telling the user where they are."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from rayrec.data.blocks import chunk_size, encode_chunk
from rayrec.data.rows import BadRow, count_rows, rows_bytes
from rayrec.data.source import Source
from rayrec.errors import UserError


class Rejects:
    """The bad rows that a run has met, which stop it once they pass its limit.

    Every rank sees every bad row, so all stop at the same step. A row counts once, however many epochs meet it.
    """

    def __init__(self, sources: Iterable[Source], limit: int | None) -> None:
        """A `limit` of None allows no bad row and suggests no setting, for commands that must keep every row."""
        self._readers = {reader.name: reader for source in sources for reader in source.readers}
        self.limit = limit
        self.rows: set[BadRow] = set()

    def add(self, bad_rows: Iterable[BadRow]) -> None:
        """Count `bad_rows`, and raise UserError at the first one beyond the limit."""
        for row in bad_rows:
            self.rows.add(row)
            if len(self.rows) > (self.limit or 0):
                raise UserError(self._message(row))

    def restore(self, bad_rows: Iterable[BadRow]) -> None:
        """Take back the rows that were counted before a resume, of those files that are still inputs."""
        self.rows.update(row for row in bad_rows if row.file in self._readers)

    def places(self) -> frozenset[tuple[str, int]]:
        """The file and the place of each bad row."""
        return frozenset((row.file, row.place) for row in self.rows)

    def records(self) -> list[dict[str, Any]]:
        """The lines of `rejected.jsonl`, by file and place."""
        records = []
        for file, group in groupby(sorted(self.rows), key=lambda row: row.file):
            rows = list(group)
            lines = self._readers[file].line_numbers([row.place for row in rows])
            records += [
                {"file": file, "line": line, "column": row.column, "reason": row.reason, "text": row.text}
                for row, line in zip(rows, lines, strict=True)
            ]
        return records

    def _message(self, row: BadRow) -> str:
        reader = self._readers[row.file]
        (line,) = reader.line_numbers([row.place])
        column = f", column {row.column}" if row.column else ""
        message = f"{row.file}, {reader.unit} {line}{column}: {row.reason}."
        if self.limit is None:
            return message
        if self.limit:
            return f"{message} That is more bad rows than data.max_bad_rows={self.limit} allows."
        return f"{message} To skip up to N bad rows, set data.max_bad_rows=N."


def check_first_rows(source: Source) -> float:
    """Refuse input that is wrong from the start, before a cluster is started for it.

    Returns about how many bytes of encoded rows a byte of the input makes.
    """
    rejects = Rejects([source], source.config.max_bad_rows)
    for reader in source.readers:
        for split in range(len(reader.split_sizes())):
            for chunk in reader.chunks(split):
                encoded = encode_chunk(chunk, reader.name, source.encoder)
                rejects.add(encoded.bad_rows)
                if count_rows(encoded.rows):
                    return (8 * len(encoded.table) + rows_bytes(encoded.rows)) / chunk_size(chunk, source.config)
    raise UserError(f"{source.name} holds no usable rows.")
