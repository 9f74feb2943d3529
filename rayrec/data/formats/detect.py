"""Telling a file's format: from its first bytes where they leave no doubt, and otherwise from its name."""

import codecs
import re

import numpy as np

from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.examples import OFRecordReader, TFRecordReader, unmasked
from rayrec.data.formats.sparse_text import refuse_sparse_text
from rayrec.data.rows import Columns
from rayrec.storage import Location
from rayrec.upstream.formats import paddle_proto
from rayrec.upstream.formats.slots import slot_counts

HEAD_BYTES = 2**16
_OPENINGS = {
    "parquet": re.compile(rb"PAR1"),
    "onerec": re.compile(rb"\^ONEREC\$"),
    "mindrecord": re.compile(rb'.{4}\0{4}\{"', re.DOTALL),
    "paddle_proto": paddle_proto.OPENING,
    "ofrecord": OFRecordReader.opening,
    "tfrecord": TFRecordReader.opening,
}
_SLOT_LINE = re.compile(rb"\s*[\w.-]+:[^\s,;|]*(\s+[\w.-]+:[^\s,;|]*)+\s*")


def detect_format(head: bytes, path: str, columns: Columns, config: ReadingConfig) -> str:
    """`head` is the start of the file at `path`, unpacked. What is nothing else is taken for delimited text."""
    name = Location.of(path).name
    if _has_tfrecord_checksum(head):
        return "tfrecord"
    if known := next((kind for kind, opening in _OPENINGS.items() if opening and opening.match(head)), None):
        return known
    named = re.search(r"\.(tfrecord|ofrecord|onerec|mindrecord|parquet)s?(?![a-z])", name.lower())
    if named and (b"\0" in head or len(head) < 8) and head:
        return named[1]
    lines = [line for line in head.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
    lines = (lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 else lines)[:30]
    if re.match(rb'\s*(\[\s*)?\{\s*["}]', b"".join(lines[:3])) or re.search(r"\.(jsonl|ndjson)(\.\w+)?$", name.lower()):
        return "jsonl"
    refuse_sparse_text(lines, path)
    if not lines or config.separator or config.header is not None or "list" in columns.values():
        return "text"
    if 2 * sum(bool(_SLOT_LINE.fullmatch(line)) for line in lines) > len(lines):
        return "slot"
    return "multislot" if _is_multislot(lines, config.columns or config.usual_columns or list(columns)) else "text"


def _has_tfrecord_checksum(head: bytes) -> bool:
    if len(head) < 12 or head[4:8] != bytes(4):
        return False
    from google_crc32c import value as crc32c

    return bool(unmasked(np.frombuffer(head, "<u4", 1, 8))[0] == crc32c(head[:8]))


def _is_multislot(lines: list[bytes], names: list[str]) -> bool:
    """Nearly every line parses into the same slots, none empty, and it cannot be a row of one cell for each name."""
    if any(b"\t" in line for line in lines) or len(lines[0].split()) in (len(names), len(names) - 1):
        return False
    sizes = [len(counts) if (counts := slot_counts(line)) and all(counts) else 0 for line in lines]
    return max(sizes) > 1 and sizes.count(max(sizes)) >= 0.75 * len(sizes)
