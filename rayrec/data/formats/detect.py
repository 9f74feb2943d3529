"""Telling a file's format: from its first bytes where they leave no doubt, and otherwise from its name."""

import codecs
import re

from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.sparse_text import sparse_format
from rayrec.data.formats.tfrecord import TFRecordReader, has_tfrecord_checksum
from rayrec.data.rows import Columns
from rayrec.storage import Location
from rayrec.upstream.formats.catalog import UPSTREAM_FORMATS

HEAD_BYTES = 2**16
_SAMPLE_LINES = 30
_OPENINGS = {
    "parquet": re.compile(rb"PAR1"),
    **{name: file_format.opening for name, file_format in UPSTREAM_FORMATS.items()},
    "tfrecord": TFRecordReader.opening,  # last, as other formats can match it too
}
_EXTENSIONS = ["parquet", "tfrecord", *(name for name, entry in UPSTREAM_FORMATS.items() if entry.has_extension)]
_BINARY_EXTENSION = re.compile(rf"\.({'|'.join(_EXTENSIONS)})s?(?![a-z])")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*["}]')
_JSON_EXTENSION = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$")


def detect_format(head: bytes, path: str, columns: Columns, config: ReadingConfig) -> str:
    """The format of the file at `path`, given its first bytes after decompression. The default is delimited text."""
    file_name = Location.of(path).name.lower()
    if binary_format := _binary_format(head, file_name):
        return binary_format
    lines = _sample_lines(head)
    if _JSON_START.match(b"".join(lines[:3])) or _JSON_EXTENSION.search(file_name):
        return "jsonl"
    if sparse := sparse_format(lines, path):
        return sparse
    if not lines or config.separator or config.header is not None or "list" in columns.values():
        return "text"
    expected_columns = config.columns or config.usual_columns or list(columns)
    for name, file_format in UPSTREAM_FORMATS.items():
        if file_format.matches_lines and file_format.matches_lines(lines, expected_columns):
            return name
    return "text"


def _binary_format(head: bytes, file_name: str) -> str | None:
    if has_tfrecord_checksum(head):
        return "tfrecord"
    for name, opening in _OPENINGS.items():
        if opening and opening.match(head):
            return name
    # The extension counts only for what is not text, so that a damaged file gets its own format's error.
    may_be_binary = b"\0" in head or 0 < len(head) < 8
    if may_be_binary and (extension := _BINARY_EXTENSION.search(file_name)):
        return extension[1]
    return None


def _sample_lines(head: bytes) -> list[bytes]:
    """The first lines that are not blank, without one that `head` may have cut short."""
    lines = [line for line in head.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
    if len(head) == HEAD_BYTES and len(lines) > 1:
        lines.pop()
    return lines[:_SAMPLE_LINES]
