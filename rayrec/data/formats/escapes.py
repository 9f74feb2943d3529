r"""The two ways to write a quote inside a quoted cell, and telling which a text uses.

RFC 4180 doubles it: `"9"" pan"`. Spark puts a backslash before it, and before each backslash in such a cell:
`"9\" pan"`. A cell that is well formed in only one of the two ways shows which its writer used.
"""

import re
from collections import Counter
from functools import cache
from typing import Literal

Escape = Literal["quote", "backslash"]

_QUOTED_CELLS: dict[Escape, bytes] = {"quote": rb'"(?:[^"]++|"")*+"', "backslash": rb'"(?:[^"\\]++|\\.)*+"'}
_ESCAPED = re.compile(rb'\\([\\"])')
_ENOUGH_VOTES = 25


def may_hold_escapes(text: bytes) -> bool:
    """Whether text may read differently in the two ways. Single bytes are the quickest to look for."""
    return b'"' in text and b"\\" in text and (b'\\"' in text or b"\\\\" in text)


def masked(text: bytes) -> bytes:
    """Blank out Spark's escapes, keeping the length, so that only quotes that open and close cells remain."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__")


class Quoting:
    """Recognises quoted cells for one separator. Each method takes text that starts outside any cell."""

    def __init__(self, separator: str) -> None:
        between = re.escape(separator.encode())
        inside = rb"[^%b\r\n]" % between
        # A quote opens a cell only at the cell's start, and is ordinary text anywhere else.
        ordinary = rb'[^"]++|(?<=%b)"' % inside

        def run_of(cell: bytes) -> re.Pattern[bytes]:
            return re.compile(rb"(?:%b|%b(?!%b))*+" % (ordinary, cell, inside), re.DOTALL)

        def record_of(cell: bytes) -> re.Pattern[bytes]:
            return re.compile(rb"(?:%b)(?:%b(?:%b))*+(?:\r\n?|\n|\Z)" % (cell, between, cell), re.DOTALL)

        self._plain_run = run_of(rb'"[^"\\]*+"')
        self._runs = {escape: run_of(cell) for escape, cell in _QUOTED_CELLS.items()}
        self._tidy_records = {
            escape: record_of(rb'%b|[^"%b\r\n]*+' % (cell, between)) for escape, cell in _QUOTED_CELLS.items()
        }
        self._escaped_cell = re.compile(_QUOTED_CELLS["backslash"], re.DOTALL)
        self.escaped_record = record_of(rb'%b|(?!")%b*+' % (_QUOTED_CELLS["backslash"], inside))

    def is_well_formed(self, text: bytes, escape: Escape) -> bool:
        """Whether every quoted cell of the text is valid under this way of escaping."""
        return self._runs[escape].fullmatch(text) is not None

    def escape_shown_by(self, text: bytes) -> Escape | None:
        """The escape that the text uses, by a vote of the cells that fit only one. None if no cell tells."""
        votes: Counter[Escape] = Counter()
        has_lone_backslash = False
        at = self._next_special_cell(text, 0)
        while at < len(text) and votes.total() < _ENOUGH_VOTES:
            rests = {escape: rest for escape, record in self._tidy_records.items() if (rest := record.match(text, at))}
            if len(rests) == 1:
                votes.update(rests.keys())
            elif rests and (cell := self._escaped_cell.match(text, at, rests["quote"].end())):
                has_lone_backslash |= b"\\" in masked(cell[0])  # which Spark would have doubled
            at = self._next_special_cell(text, min((rest.end() for rest in rests.values()), default=at + 1))
        if votes["backslash"] > votes["quote"]:
            return "backslash"
        return "quote" if votes or has_lone_backslash else None

    def with_doubled_quotes(self, text: bytes) -> bytes:
        """Spark's text as RFC 4180 writes it. A backslash outside quotes, or before anything else, stays."""
        parts = []
        done = 0
        while cell := self._escaped_cell.match(text, self._next_special_cell(text, done)):
            content = b"".join(_ESCAPED.split(cell[0][1:-1]))
            parts += [text[done : cell.start()], b'"', content.replace(b'"', b'""'), b'"']
            done = cell.end()
        return b"".join([*parts, text[done:]])

    def _next_special_cell(self, text: bytes, start: int) -> int:
        """Where the next quoted cell that holds a quote or a backslash opens, or else the end of the text."""
        run = self._plain_run.match(text, start)
        assert run  # it may be empty
        return run.end()


@cache
def quoting(separator: str) -> Quoting:
    """The shared `Quoting` of a separator, whose patterns are compiled once."""
    return Quoting(separator)
