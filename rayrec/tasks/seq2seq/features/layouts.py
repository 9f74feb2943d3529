"""Opening text: a parallel corpus by its common prefix, plain lines, or a table in any format."""

import re
from collections.abc import Iterator, Sequence

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import fold
from rayrec.data.formats.detect import HEAD_BYTES
from rayrec.data.formats.registry import format_of, open_reader
from rayrec.data.formats.text_layout import check_is_text
from rayrec.data.rows import Columns
from rayrec.data.source import OpenedInput
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.lines import LinesReader

_COMPRESSED_ENDINGS = ("", ".gz", ".bz2", ".zst", ".lz4")


def open_text(inputs: Sequence[str], features: TextFeatures, columns: Columns, data: DataConfig) -> list[OpenedInput]:
    """A reader for each file of `inputs`, or for each pair of files of a parallel corpus."""
    return [opened for name in inputs for opened in _open(name, features, columns, data)]


def _open(name: str, features: TextFeatures, columns: Columns, data: DataConfig) -> Iterator[OpenedInput]:
    if name.startswith(SYNTHETIC):
        raise UserError(f"{name} generates clicks, not text. Set data.train to files.")
    files = _files_of(name, features)
    prefixes = {file: _prefix(file, features.source) for file in files}
    partners = {_side(prefix, features.target) for prefix in prefixes.values() if prefix and not features.pretrain}
    for file, prefix in prefixes.items():
        if prefix:
            sides = {column: _needed_side(prefix, column, file) for column in columns if column != features.source}
            yield _as_lines({features.source: file} | sides, data)
        elif file not in partners:
            yield _open_alone(file, features, columns, data)


def _files_of(name: str, features: TextFeatures) -> list[InputFile]:
    """The files that an input names. A corpus's prefix names its source side, or in pre-training both."""
    location = Location.of(name)
    if (info := location.info()).is_file and not location.name.endswith(".list"):
        return [InputFile.of(location, info)]  # a sentence that happens to name a file does not make it a list
    if location.exists():
        return find_files(name)
    endings = [features.source, features.target] if features.pretrain else [features.source]
    if sides := [side for ending in endings if (side := _side(location, ending))]:
        return sides
    siblings = [] if location.parent.info().is_file else location.parent.children()
    if similar := [sibling.name for sibling in siblings if sibling.name.startswith(f"{location.name}.")]:
        raise UserError(
            f"There is no {name}.{features.source}, only {', '.join(similar[:10])}. Name a file, or set "
            "features.source and features.target to the endings of the two sides."
        )
    return find_files(name)


def _prefix(file: InputFile, ending: str) -> Location | None:
    """The file's name without `.ending` and any ending of a compression, or None if it does not end so."""
    for suffix in (f".{ending}{compression}" for compression in _COMPRESSED_ENDINGS):
        if file.location.name.endswith(suffix):
            return file.location.parent / file.location.name.removesuffix(suffix)
    return None


def _side(prefix: Location, ending: str) -> InputFile | None:
    """The file `prefix.ending`, compressed or not, if there is one."""
    for location in (prefix.parent / f"{prefix.name}.{ending}{compression}" for compression in _COMPRESSED_ENDINGS):
        if (info := location.info()).is_file:
            return InputFile.of(location, info)
    return None


def _needed_side(prefix: Location, ending: str, beside: InputFile) -> InputFile:
    if side := _side(prefix, ending):
        return side
    raise UserError(f"{beside} has no {prefix.name}.{ending} beside it.")


def _open_alone(file: InputFile, features: TextFeatures, columns: Columns, data: DataConfig) -> OpenedInput:
    """Open a file that is no side of a corpus: as a table if it looks like one, and otherwise as a sentence a line."""
    if not data.format and format_of(file, columns, data) in ("slot", "multislot"):  # as lines of items can look
        data = data.model_copy(update={"format": "text"})
    if format_of(file, columns, data) != "text":
        return OpenedInput(open_reader(file, columns, data), [file])
    lines = [line for line in _head(file).decode("utf-8-sig", "replace").split("\n")[:30] if line.strip()]
    tabbed = sum("\t" in line.strip() for line in lines)
    first_cells = {fold(cell).strip('"') for line in lines[:1] for cell in re.split("[\t,;|]", line)}
    has_header = data.header or (len(first_cells) > 1 and set(map(fold, columns)) <= first_cells)
    if tabbed and not data.separator and (tabbed == len(lines) or len(columns) > 1):
        # Sentences are full of the other separators, and of quotes. Only a table writer adds a header and escapes them.
        quotes = data.quotes and bool(has_header)
        data = data.model_copy(update={"separator": "\t", "quotes": quotes})
    if data.separator or has_header or _prefix(file, "csv") or _prefix(file, "tsv"):
        return OpenedInput(open_reader(file, columns, data), [file])
    if len(columns) > 1 and lines:
        raise UserError(
            f"{file} holds one sentence a line, but {' and '.join(columns)} are needed. Give a table with those "
            f"columns, or the common prefix of files that end in {' and '.join(f'.{name}' for name in columns)}. "
            "To pre-train on plain text, set features.pretrain=true."
        )
    return _as_lines(dict.fromkeys(columns, file), data)


def _as_lines(files: dict[str, InputFile], data: DataConfig) -> OpenedInput:
    """Open files with a sentence in each line, one for each column."""
    for file in files.values():
        if b"\r" in (head := _head(file).rstrip()) and b"\n" not in head:
            raise UserError(f"{file} ends its lines with carriage returns alone. Save it with Unix or Windows ones.")
    return OpenedInput(LinesReader(files, data), list(files.values()))


def _head(file: InputFile) -> bytes:
    """The start of a file's text: whole lines, unless the first is very long."""
    with file.reading(file.codec()) as stream:
        head = stream.read(HEAD_BYTES)
    check_is_text(head, str(file))
    return head if len(head) < HEAD_BYTES else head.rsplit(b"\n", 1)[0]
