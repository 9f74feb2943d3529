"""Plain writers of each format, from its description and with none of rayrec's code.

A row is a dict whose values are None, a number, text, or a list of those.
"""

import json
import struct
from itertools import accumulate

import flatbuffers
import google_crc32c
import msgpack
import numpy as np
import xxhash


def values_of(cell):
    values = [] if cell is None else cell if isinstance(cell, list) else [cell]
    return [value.encode() if isinstance(value, str) else value for value in values]


def varint(value):
    value, out = value % 2**64, bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def delimited(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def packed(number, values, code=None):
    content = struct.pack(f"<{len(values)}{code}", *values) if code else b"".join(map(varint, values))
    return delimited(number, content) if values else b""


def feature_map(row, integers, floats):
    """A row as a protobuf map of features.

    `integers` and `floats` are the field numbers of those lists in a Feature, the second with its struct code.
    """
    entries = []
    for name, cell in row.items():
        if not (values := values_of(cell)):
            continue
        if isinstance(values[0], bytes):
            feature = delimited(1, b"".join(delimited(1, value) for value in values))
        elif isinstance(values[0], float):
            feature = delimited(floats[0], packed(1, values, floats[1]))
        else:
            feature = delimited(integers, packed(1, values))
        entries.append(delimited(1, delimited(1, name.encode()) + delimited(2, feature)))
    return b"".join(entries)


def tfrecord_frame(payload):
    def masked(content):
        crc = google_crc32c.value(content)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(payload))
    return length + masked(length) + payload + masked(payload)


def tfrecord(rows):
    return b"".join(tfrecord_frame(delimited(1, feature_map(row, 3, (2, "f")))) for row in rows)


def item(content):
    return struct.pack("<Q", len(content)) + content


def ofrecord(rows, integers=5, floats=(2, "f")):
    return b"".join(item(feature_map(row, integers, floats)) for row in rows)


def onerec_frame(payload):
    header = b"^ONEREC$" + struct.pack("<ii", 0, len(payload))
    return header + xxhash.xxh64_digest(header) + payload + bytes(-len(payload) % 8) + xxhash.xxh64_digest(payload)


def onerec_example(row, integers=4, floats=5, texts=7):
    """The payload of one record, built with Google's FlatBuffers library. The options are the tensors' tags."""
    builder = flatbuffers.Builder()

    def table(*children, tag=None):
        builder.StartObject(len(children))
        for slot, child in enumerate(children):
            if child is None:
                builder.PrependUint8Slot(slot, tag, 0)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, child, 0)
        return builder.EndObject()

    def vector(children):
        builder.StartVector(4, len(children), 4)
        for child in reversed(children):
            builder.PrependUOffsetTRelative(child)
        return builder.EndVector()

    features = []
    for name in sorted(name for name in row if row[name] is not None):
        values = values_of(row[name])
        if values and isinstance(values[0], bytes):
            write = builder.CreateString if texts == 7 else lambda value: table(builder.CreateByteVector(value))
            tag, content = texts, vector([write(value) for value in values])
        else:
            tag = floats if values and isinstance(values[0], float) else integers
            content = builder.CreateNumpyVector(np.array(values, ["i1", "i2", "i4", "i8", "f4", "f8"][tag - 1]))
        tensor = table(builder.CreateNumpyVector(np.array([len(values)], np.int32)), None, table(content), tag=tag)
        features.append(table(builder.CreateString(name), tensor))
    builder.Finish(table(vector(features)), file_identifier=b"1REC")
    return bytes(builder.Output())


def onerec(rows, **tags):
    return b"".join(onerec_frame(onerec_example(row, **tags)) for row in rows)


def _mindrecord_blob(cell, kind):
    if kind == "bytes":
        return cell
    if kind.startswith("float"):
        return np.array(cell, kind).tobytes()
    codes = [next(code for code in range(4) if max(value, ~value) < 2 ** (8 * 2**code - 1)) for value in cell]
    bits = bytes(sum(code << 6 - 2 * at for at, code in enumerate(codes[i : i + 4])) for i in range(0, len(codes), 4))
    values = (value.to_bytes(2**code, "little", signed=True) for value, code in zip(cell, codes, strict=True))
    return struct.pack(">I", len(cell)) + bits + b"".join(values)


def mindrecord(rows, group_rows=100):
    """Version 3.0. Every row group has a blob page, and two of them share a raw page."""
    schema = {}
    for name in rows[0]:
        cell = next(row[name] for row in rows if row[name] not in (None, []))
        kind = {int: "int64", float: "float32", str: "string", bytes: "bytes"}[
            type(cell[0] if type(cell) is list else cell)
        ]
        schema[name] = {"type": kind} | ({"shape": [-1]} if type(cell) is list else {})
    blob_fields = [name for name, field in schema.items() if "shape" in field or field["type"] == "bytes"]

    def raw(row):
        scalars = {name: np.nan if cell is None else cell for name, cell in row.items() if name not in blob_fields}
        return item(msgpack.packb(scalars or {"id": 0}, use_single_float=True))

    def blob(row):
        parts = [_mindrecord_blob(row[name], schema[name]["type"]) for name in blob_fields] or [bytes(4)]
        return item(parts[0] if len(parts) == 1 else b"".join(struct.pack(">Q", len(part)) + part for part in parts))

    pages, contents = [], []

    def add_page(kind, number, groups, parts, first=0, last=0):
        offsets = [{"id": id, "offset": at} for id, at in zip(groups, accumulate([0, *map(len, parts)]), strict=False)]
        contents.append(b"".join(parts))
        place = {"page_id": len(pages), "page_type": kind, "page_type_id": number, "page_size": len(contents[-1])}
        pages.append(place | {"row_group_ids": offsets, "shard_id": 0, "start_row_id": first, "end_row_id": last})

    groups = [rows[first : first + group_rows] for first in range(0, len(rows), group_rows)]
    for number, group in enumerate(groups):
        first = number * group_rows
        add_page("BLOB_DATA", number, [number], [b"".join(map(blob, group))], first, first + len(group))
        if number % 2 == 0:
            parts = [b"".join(map(raw, rows_of_group)) for rows_of_group in groups[number : number + 2]]
            add_page("RAW_DATA", number // 2, range(number, number + len(parts)), parts)
    page_size, header_size = max(map(len, contents)), 400 * len(pages) + 100 * len(schema) + 400
    header = {"header_size": header_size, "page": pages, "page_size": page_size, "statistics": None, "version": "3.0"}
    header = item(json.dumps(header | {"schema": [{"blob_fields": blob_fields or None, "schema": schema}]}).encode())
    return (
        header.ljust(header_size, b"\0")
        + b"".join(page.ljust(page_size, b"\0") for page in contents[:-1])
        + contents[-1]
    )


def paddle_vector(values=(), ids=(), dims=(), texts=()):
    return packed(1, values, "f") + packed(2, ids) + packed(3, dims) + b"".join(delimited(4, text) for text in texts)


def paddle_sample(vectors=(), ids=(), id_lists=(), subsequences=(), begins=True):
    """`subsequences` are pairs of a slot and lengths."""
    parts = [b"" if begins else b"\x08\x00", *(delimited(2, vector) for vector in vectors), packed(3, ids)]
    parts += [delimited(4, vector) for vector in id_lists]
    for slot, lengths in subsequences:
        parts.append(delimited(5, b"\x08" + varint(slot) + b"".join(b"\x10" + varint(length) for length in lengths)))
    return b"".join(parts)


def paddle_file(slots, samples):
    """`slots` are pairs of a type and a size."""
    header = b"".join(delimited(1, b"\x08" + varint(kind) + b"\x10" + varint(dim)) for kind, dim in slots)
    return b"".join(varint(len(message)) + message for message in [header, *samples])


def paddle_proto(rows):
    """A Paddle proto file of these rows, whose columns of one integer must come last."""

    def slot(cell):
        if isinstance(cell, int | str):
            return (3, 2**32 - 1) if isinstance(cell, int) else (6, 1)
        return (1, 2**32 - 1) if isinstance(cell, list) and isinstance(cell[0], int) else (0, len(values_of(cell)) or 1)

    def sample(row):
        cells = [(kind, values_of(cell)) for (kind, _), cell in zip(slots, row.values(), strict=True)]
        parts = {0: "values", 1: "ids", 6: "texts"}
        missing = {0: [np.nan]}  # a dense slot cannot be empty
        vectors = [
            paddle_vector(**{parts[kind]: values or missing.get(kind, [])}) for kind, values in cells if kind != 3
        ]
        return paddle_sample(vectors, [values[0] for kind, values in cells if kind == 3])

    slots = list(map(slot, rows[0].values()))
    return paddle_file(slots, map(sample, rows))


def _words(cell):
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values_of(cell)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def slot(rows):
    lines = (" ".join(f"{name}:{word}" for name, cell in row.items() for word in _words(cell)) for row in rows)
    return "".join(line + "\n" for line in lines).encode()


def multislot(rows):
    slots = ([_words(cell) or ["nan"] for cell in row.values()] for row in rows)
    return "".join(" ".join(f"{len(words)} {' '.join(words)}" for words in row) + "\n" for row in slots).encode()


WRITERS = {
    writer.__name__: writer for writer in (jsonl, tfrecord, ofrecord, onerec, mindrecord, slot, multislot, paddle_proto)
}
