"""One sentence a line, in one file or in several side by side. Every line is a row, also an empty one."""

import codecs
import io
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, pairwise, zip_longest
from typing import NamedTuple

import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, LazyChunk, Reader
from rayrec.data.formats.text_layout import MAX_ROW_BYTES
from rayrec.errors import UserError


class _Place(NamedTuple):
    """The start of a line, in all the files that are read side by side."""

    line: int
    offsets: Sequence[int]  # in each file


class LinesReader(Reader):
    """Reads files side by side, with a line of each in every row.

    The files are read once when the reader is made, to check that they line up and to find where they can be cut.
    """

    unit = "line"

    def __init__(self, files: Mapping[str, InputFile], config: DataConfig) -> None:
        """`files` has the file for each column."""
        self.files = dict(files)
        self.chunk_bytes = config.chunk_bytes
        first, *others = files.values()
        self.name = " and ".join([str(first), *(file.location.name for file in others)])
        self.is_compressed = any(file.codec() for file in files.values())
        start = _Place(0, [0] * len(files))
        ends = [end for _, end in self._runs(start)]
        self.borders = [start, *(ends[-1:] if self.is_compressed else ends)]

    def split_sizes(self) -> list[int]:
        sums = [sum(border.offsets) for border in self.borders]
        return [stop - start for start, stop in pairwise(sums)]

    def chunks(self, split: int) -> Iterator[Chunk]:
        start = self.borders[split]
        with closing(self._runs(start)) as runs:
            for sides, end in islice(runs, None if self.is_compressed else 1):
                nbytes = sum(end.offsets) - sum(start.offsets)
                yield LazyChunk(partial(self._table, sides), range(start.line, end.line), nbytes)
                start = end
        if start != self.borders[split + 1]:
            raise UserError(f"{self.name} changed while it was being read.")

    def _table(self, sides: list[tuple[bytes, ...]]) -> pa.Table:
        columns = [[line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8) for line in side] for side in sides]
        return pa.table(columns, schema=pa.schema(dict.fromkeys(self.files, pa.binary())))

    def _runs(self, place: _Place) -> Generator[tuple[list[tuple[bytes, ...]], _Place], None, None]:
        """From `place` on, runs of about a chunk's bytes: the lines of each file, and the place after them."""
        readers = [_lines(file, offset) for file, offset in zip(self.files.values(), place.offsets, strict=True)]
        rows = zip_longest(*readers, fillvalue=b"")
        while run := _take_bytes(rows, self.chunk_bytes):
            sides = list(zip(*run, strict=True))
            if not all(run[-1]):
                raise self._unequal(place.line, sides, readers)
            for file, side in zip(self.files.values(), sides, strict=True):
                if len(longest := max(side, key=len)) > MAX_ROW_BYTES:
                    line = place.line + side.index(longest) + 1
                    raise UserError(f"{file}, line {line}: a line may be at most {MAX_ROW_BYTES // 1024} KiB long.")
            offsets = [offset + sum(map(len, side)) for offset, side in zip(place.offsets, sides, strict=True)]
            place = _Place(place.line + len(run), offsets)
            yield sides, place

    def _unequal(self, num_read: int, sides: list[tuple[bytes, ...]], rests: list[Iterator[bytes]]) -> UserError:
        """The error for files that do not line up. It counts the rest of their lines."""
        counts = [
            num_read + sum(map(bool, side)) + sum(1 for _ in rest) for side, rest in zip(sides, rests, strict=True)
        ]
        details = ", but ".join(
            f"{file} has {count:,}" for file, count in zip(self.files.values(), counts, strict=True)
        )
        return UserError(f"Parallel files must have as many lines as each other: {details}.")


def _lines(file: InputFile, offset: int) -> Iterator[bytes]:
    """The lines of a file from `offset` on, with their ends.

    As for `wc -l`, a carriage return ends no line: a stray one would put the sides out of step.
    """
    with file.reading(file.codec()) as raw, io.BufferedReader(raw, 2**16) as stream:
        if offset:
            stream.seek(offset)
        yield from iter(partial(stream.readline, MAX_ROW_BYTES + 1), b"")


def _take_bytes(rows: Iterator[tuple[bytes, ...]], nbytes: int) -> list[tuple[bytes, ...]]:
    """The next rows, up to the first that brings them to `nbytes`."""
    taken = []
    for row in rows:
        taken.append(row)
        nbytes -= sum(map(len, row))
        if nbytes <= 0:
            break
    return taken
