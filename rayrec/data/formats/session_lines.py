"""One session a line, or PaddleRec's examples: `1,2,3<TAB>4`."""

import codecs
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.formats.base import Chunk, Inspection
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import Layout, check_is_text
from rayrec.data.rows import BadRow
from rayrec.errors import UserError

LAST_ONLY = "last_only"
"""A column that marks a row as one example, whose target is its last item."""
_AS_SPACES = bytes.maketrans(b",;|\t", b"    ")


class SessionLinesReader(TextReader):
    def _find_layout(self, head: bytes) -> Layout | None:
        check_is_text(head, self.name)
        if len(self.columns) > 1:
            raise UserError(f"{self.name} holds one session a line, and has no other columns.")
        lines = [line for line in head.splitlines() if line.strip()]
        self.holds_examples = all(line.count(b"\t") == 1 for line in lines) and any(b"," in line for line in lines)
        has_more = self.holds_examples and any(b"," in line.partition(b"\t")[2] for line in lines)
        if has_more or any(re.search(rb'\[|"', line) for line in lines):
            raise UserError(
                f"{self.name} should hold nothing but items, one session a line: no ids, brackets or quotes."
            )
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        return Layout(" ", False, list(self.columns), {}, start) if head else None

    def _make_chunk(self, text: bytes, start: int) -> Chunk:
        return _LinesChunk(self, text, start)


class _LinesChunk(Chunk):
    def __init__(self, reader: SessionLinesReader, text: bytes, start: int) -> None:
        self.reader, self.text, self.start, self.nbytes = reader, text, start, len(text)

    def table(self) -> pa.Table | None:
        try:
            return self._table(self.text.translate(_AS_SPACES).splitlines())
        except pa.ArrowInvalid:
            return None

    def inspect(self) -> Inspection:
        good, places, bad_rows, place = [], [], [], self.start
        for line in self.text.splitlines(keepends=True):
            if (text := line.decode(errors="replace")).encode() == line:
                good.append(line.translate(_AS_SPACES))
                places.append(place)
            else:
                bad_rows.append(
                    BadRow(self.reader.name, place, next(iter(self.reader.columns)), "it is not UTF-8", text[:2000])
                )
            place += len(line)
        return Inspection(self._table(good), places, bad_rows)

    def _table(self, lines: list[bytes]) -> pa.Table:
        """An empty line is a session of one empty item, which is no item."""
        items = pc.ascii_split_whitespace(pa.array(lines, pa.binary()).cast(pa.string()))
        (name,) = self.reader.columns
        marks = np.full(len(lines), self.reader.holds_examples)
        return pa.table({name: items.cast(pa.list_(pa.binary())), LAST_ONLY: marks})
