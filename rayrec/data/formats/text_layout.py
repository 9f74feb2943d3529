"""Working out a delimited file's separator, header and columns from its first lines."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from rayrec.data.columns.cells import LABEL_WORDS
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import find_columns, find_unless_optional, fold
from rayrec.data.formats.escapes import Escape, may_hold_escapes, quoting
from rayrec.data.rows import Columns
from rayrec.errors import UserError

MAX_ROW_BYTES = 2**18
LINE_END = re.compile(rb"\r\n?|\n")
_SEPARATORS = "\t,;| "
HIVE_SEPARATOR = "\x01"
RARE_SEPARATORS = (HIVE_SEPARATOR, "::")
_SAMPLE_LINES = 200
_SAMPLE_RECORDS = 30
LABELS = ("0", "1", "-1", "+1", "0.0", "1.0", "-1.0", *LABEL_WORDS)

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))


class Record(NamedTuple):
    """One row of delimited text, which takes several lines if a quoted cell holds a line break."""

    start: int
    stop: int
    cells: list[str]  # one character a byte, so that any encoding passes through unchanged
    error: str | None = None


@dataclass(frozen=True)
class Layout:
    """How a delimited file is laid out."""

    separator: str
    quotes: bool  # never with a separator of several characters
    names: list[str]  # of all the columns, in the file's order
    positions: dict[str, int]  # of the wanted columns, less the optional ones that the file lacks
    data_start: int  # the byte offset of the first row


def allows_quotes(separator: str, config: DataConfig) -> bool:
    """Whether cells may be quoted. Files with `::` are plain joined strings, and a title may start with a quote."""
    return config.quotes and len(separator) == 1


def layout_sample(head: bytes) -> bytes:
    """The lines at the start of a file from which its layout is worked out."""
    return b"".join(head[:MAX_ROW_BYTES].splitlines(keepends=True)[:_SAMPLE_LINES])


def bom_bytes(head: bytes) -> int:
    """The length of the byte order mark at the start of a file, or 0 if it has none."""
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def records(text: bytes, separator: str, quotes: bool, escape: Escape | None = "quote") -> Iterator[Record]:
    """Every record that is not an empty line. After broken quoting, reading goes on at the next line."""
    if len(separator) > 1:
        return _unquoted_records(text, separator)
    if quotes and escape == "backslash":
        return _escaped_records(text, separator)
    return _standard_records(text, separator, quotes)


def escaped_record(text: bytes, start: int, separator: str) -> Record:
    """The record at `start`, read as Spark writes it."""
    if match := quoting(separator).escaped_record.match(text, start):
        standard = quoting(separator).with_doubled_quotes(match[0]).decode("latin-1")
        try:
            return Record(start, match.end(), next(csv.reader([standard], delimiter=separator)))
        except csv.Error as error:
            return Record(start, match.end(), standard.split(separator), str(error))
    end = LINE_END.search(text, start)
    stop = end.end() if end else len(text)
    cells = text[start:stop].decode("latin-1").split(separator)
    return Record(start, stop, cells, "a cell does not end at its first quote without a backslash")


def _unquoted_records(text: bytes, separator: str) -> Iterator[Record]:
    start = 0
    for line in text.splitlines(keepends=True):
        if content := line.rstrip(b"\r\n"):
            yield Record(start, start + len(line), content.decode("latin-1").split(separator))
        start += len(line)


def _escaped_records(text: bytes, separator: str) -> Iterator[Record]:
    start = 0
    while start < len(text):
        record = escaped_record(text, start, separator)
        if record.cells:
            yield record
        start = record.stop


def _standard_records(text: bytes, separator: str, quotes: bool) -> Iterator[Record]:
    """The records of text quoted as in RFC 4180, by Python's `csv` module."""
    lines = [line.decode("latin-1") for line in text.splitlines(keepends=True)]
    starts = [0, *accumulate(map(len, lines))]
    style: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    line = 0
    while line < len(lines):
        first = line
        remaining = (lines[number] for number in range(first, len(lines)))
        reader = csv.reader(remaining, delimiter=separator, quoting=style, strict=True)
        try:
            for cells in reader:
                if cells:
                    yield Record(starts[line], starts[first + reader.line_num], cells)
                line = first + reader.line_num
        except csv.Error as error:
            yield Record(starts[line], starts[line + 1], lines[line].split(separator), str(error))
            line += 1


def is_blank(record: Record) -> bool:
    return not "".join(record.cells).strip()


def check_is_text(head: bytes, name: str) -> None:
    """Refuse a file whose first bytes show it to be binary."""
    if b"\0" in head:
        raise UserError(
            f"{name} is not UTF-8 text, as it holds NUL bytes, and its first bytes are of no known format or "
            "compression (gzip, bz2, zstd, lz4). If it is not UTF-16 or damaged, name its format in data.format."
        )


def first_records(head: bytes, name: str, config: DataConfig) -> dict[str, list[Record]]:
    """A file's first records under each separator that it may have. Offsets count from after a byte order mark."""
    check_is_text(head, name)
    text = head.removeprefix(codecs.BOM_UTF8)
    if config.separator:
        return {config.separator: _sample(text, config.separator, config)}
    samples = {separator: _sample(text, separator, config) for separator in _SEPARATORS}
    for rare in RARE_SEPARATORS:
        sample = _sample(text, rare, config) if rare.encode() in text else []
        if 2 * sum(len(record.cells) > 1 for record in sample) <= len(sample):
            continue
        # The cells of such files are full of the usual separators, which may cut a line to the right width by chance.
        if not config.pad_short_rows and 2 * _num_alike(sample) > len(sample):
            samples = {mark: other for mark, other in samples.items() if _num_alike(other) >= _num_alike(sample)}
        samples[rare] = sample
    return samples


def _sample(text: bytes, separator: str, config: DataConfig) -> list[Record]:
    """The first records that are not blank, if this is the separator."""
    quotes = allows_quotes(separator, config)
    escape = None if config.escape == "auto" else config.escape
    if quotes and escape is None and may_hold_escapes(text):
        escape = quoting(separator).escape_shown_by(text)
    parsed = records(text, separator, quotes, escape)
    return list(islice((record for record in parsed if not is_blank(record)), _SAMPLE_RECORDS))


def _num_alike(sample: list[Record]) -> int:
    """The most records that have the same number of cells, and more than one."""
    return max(Counter(len(record.cells) for record in sample if len(record.cells) > 1).values(), default=0)


def find_layout(head: bytes, name: str, columns: Columns, config: DataConfig) -> Layout | None:
    """The layout under which a file that starts with `head` has the wanted `columns`. None for an empty file."""
    samples = first_records(head, name, config)
    if not any(samples.values()):
        return None
    finder = _LayoutFinder(head, name, columns, config, samples)
    if config.header is not False and (header := _find_header(samples, columns, config.optional_columns)):
        return finder.from_header(*header)
    return finder.by_position()


@dataclass(frozen=True)
class _LayoutFinder:
    """The two ways to match a file's columns with the wanted ones, and the checks of each."""

    head: bytes
    name: str
    columns: Columns
    config: DataConfig
    samples: dict[str, list[Record]]  # by separator

    def from_header(self, separator: str, header: Record) -> Layout:
        above = [record for record in self.samples[separator] if record.start < header.start]
        if any(len(record.cells) == len(header.cells) > 1 and _is_data(record) for record in above):
            raise UserError(f"{self._place(header)}: the header has rows of data above it. Move it to the top.")
        return self._layout(separator, decoded(header), header.stop)

    def by_position(self) -> Layout:
        """The layout of a file in which no line names the columns, so that the config gives their order."""
        config = self.config
        columns = self.columns
        names = config.columns or config.usual_columns or list(columns)
        widths = {separator: _width(sample, len(names)) for separator, sample in self.samples.items()}
        separator = min(widths, key=lambda separator: abs(widths[separator] - len(names)))
        width = widths[separator]
        sample = self.samples[separator]
        first = sample[0] if sample else Record(0, 0, [])
        rows = sample[1:] if config.header else sample

        wanted = set(map(fold, columns))
        unlabelled = [column for column in names if fold(column) in wanted]
        may_lack_label = len(unlabelled) == len(names) - 1 and "label" not in columns.values()
        if fewer := self._without_last_columns(width, unlabelled if may_lack_label else None):
            names = fewer
        elif may_lack_label and _lacks_label(rows, names, unlabelled, config, self.name):
            names = unlabelled
        elif width != len(names) and not (config.pad_short_rows and 1 < width < len(names)):
            raise UserError(
                f"{self._place(first)}: expected a header that names {_brief(list(columns))}, or {len(names)} cells a "
                f"line, but found {width}: {_brief(decoded(first))}. Set data.columns or data.separator if the file "
                "is right, or data.pad_short_rows=true if empty cells were cut from the ends of its lines. If the last "
                "of data.columns were added later, name them in data.optional_columns."
            )
        if config.header is None and _is_another_header(rows, columns):
            raise UserError(
                f"{self._place(first)}: {_brief(decoded(first))} looks like a header, but does not name "
                f"{_brief(list(columns))}. Rename its columns; or set data.header=true to read them by position, or "
                "data.header=false if it is a row."
            )
        return self._layout(separator, names, first.stop if config.header else 0)

    def _without_last_columns(self, width: int, unlabelled: list[str] | None) -> list[str] | None:
        """The names of a file's `width` columns, if it lacks the last of `data.columns` and they are optional.

        `unlabelled` are its columns if it may lack the label instead.
        """
        config = self.config
        if config.pad_short_rows or width < 2:
            return None
        names = config.first_columns(width)
        if unlabelled is None:
            return names
        without_label = config.model_copy(update={"columns": unlabelled}).first_columns(width)
        if names and names != (other := without_label or unlabelled):
            raise UserError(
                f"{self.name} has no header and {width} cells a line, so it is unclear whether it lacks the label or "
                f"an optional column. Set data.columns to its own: [{','.join(names)}] or [{','.join(other)}]."
            )
        return without_label if config.columns else None

    def _layout(self, separator: str, names: list[str], start: int) -> Layout:
        positions = find_unless_optional(self.columns, names, self.name, self.config.optional_columns)
        positions = positions or find_columns(self.columns, names, self.name)  # rows are counted by a column
        if separator != "," and not self.config.separator:
            numbers = {column: at for column, at in positions.items() if self.columns[column] == "number"}
            rows = [record for record in self.samples[separator] if record.start >= start]
            _check_decimal_points(rows, numbers, separator, self.name)
        return Layout(separator, allows_quotes(separator, self.config), names, positions, bom_bytes(self.head) + start)

    def _place(self, record: Record) -> str:
        line = len(self.head[: bom_bytes(self.head) + record.start].splitlines()) + 1
        return f"{self.name}, line {line}"


def _is_data(record: Record) -> bool:
    """Whether a record is a row and not a title: it fills most of its cells, and one with a plain number."""
    filled = [cell for cell in map(str.strip, record.cells) if cell]
    return 2 * len(filled) > len(record.cells) and any(re.fullmatch(r"-?\d+(\.\d+)?", cell) for cell in filled)


def _is_another_header(sample: list[Record], columns: Columns) -> bool:
    """Whether the first record seems to be a header with other names than the wanted ones.

    Ids can be any text, so such a header would pass for a row, and shift every score by one.
    """
    if len(sample) < 2 or {"text", "number", "label"} & set(columns.values()):  # no name passes for a number
        return False
    first, *others = (" ".join(decoded(record)).lower() for record in sample)
    names = "|".join(re.escape(fold(column)) for column in columns)
    mention = re.compile(rf"(?<![a-z\d])({names})(?![a-z\d])")
    if mention.search(first) and not any(map(mention.search, others)):
        return True
    return not re.search(r"\d", first) and all(re.search(r"\d", row) for row in others) and len(others) > 2


def _find_header(samples: dict[str, list[Record]], columns: Columns, optional: list[str]) -> tuple[str, Record] | None:
    """The line that names most of the wanted columns, if it names enough not to be a row of data."""
    wanted = {fold(column) for column in columns}
    required = wanted - set(map(fold, optional)) or wanted
    lines = [(separator, record) for separator, sample in samples.items() for record in sample]
    named = [wanted.intersection(_folded(record)) for _, record in lines]
    # A row of data may well hold some of the names that are numbers.
    scores = [len(names) if names >= required or not all(map(str.isdigit, names)) else 0 for names in named]
    # A title may mention a column, but has fewer cells than the header below it.
    best = max(range(len(lines)), key=lambda at: (scores[at], len(lines[at][1].cells) > 1))
    return lines[best] if scores[best] >= min(2, len(required) / 2) else None


def _check_decimal_points(sample: list[Record], numbers: dict[str, int], separator: str, file: str) -> None:
    """Refuse a column of numbers in which a point may mark thousands.

    Where spreadsheets separate with semicolons, 4.407 is often four thousand. So it is among counts below 1000.
    """
    for column, at in numbers.items():
        cells = [cell.strip() for record in sample for cell in record.cells[at : at + 1]]
        pointed = [cell for cell in cells if "." in cell]
        counts = {cell for cell in cells if re.fullmatch(r"[1-9]\d*", cell)}
        doubtful = separator == ";" or (len(counts) > 2 and max(map(len, counts)) <= 3)
        if doubtful and pointed and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for cell in pointed):
            raise UserError(
                f"{file}, column {column}: the point in {pointed[0]} may mark thousands or decimals. Save the file "
                f"without thousands separators, or set data.separator={separator!r} to read points as decimal."
            )


def _lacks_label(sample: list[Record], names: list[str], unlabelled: list[str], config: DataConfig, file: str) -> bool:
    """Whether rows to be scored have only the `unlabelled` columns. A wrong guess would shift every column."""
    padded = config.pad_short_rows
    width = max((len(record.cells) for record in sample), default=0)
    if any("".join(record.cells[len(unlabelled) :]) for record in sample) or (width < len(unlabelled) and not padded):
        return False
    if width == len(unlabelled) and not padded:
        return True
    at = next(at for at, name in enumerate(names) if name not in unlabelled)
    if not config.has_binary_label:
        raise UserError(
            f"{file} has no header, and its first rows do not show whether it has the column {names[at]}. If it has, "
            f"add --keep {names[at]}. If not, set data.columns=[{','.join(unlabelled)}]."
        )
    if any(fold("".join(record.cells[at : at + 1])) not in LABELS for record in sample):
        return True
    if len(sample) > _SAMPLE_RECORDS // 2 and not padded:
        raise UserError(
            f"{file} has no header, and every line ends in a separator, so it is unclear whether it has the column "
            f"{names[at]}. Add a header, or remove the separators at the ends of the lines."
        )
    return False


def _width(sample: list[Record], expected: int) -> int:
    """The number of cells in a full line. One stray line, or a separator at the end of each, does not decide it."""
    widths = [len(record.cells) for record in sample]
    if any(width >= expected and not "".join(r.cells[expected:]) for width, r in zip(widths, sample, strict=True)):
        return expected
    return max(widths, default=0)


def decoded(record: Record) -> list[str]:
    """A record's cells as UTF-8 text."""
    return [cell.encode("latin-1").decode(errors="replace") for cell in record.cells]


def _folded(record: Record) -> Iterator[str]:
    """A record's cells after `fold`, done in one go, as this runs on 150 lines of perhaps thousands of files."""
    return map(str.strip, "\0".join(record.cells).encode("latin-1").decode(errors="replace").casefold().split("\0"))


def _brief(names: list[str]) -> str:
    return ", ".join(name[:30] for name in names[:4]) + (", ..." if len(names) > 4 else "")
