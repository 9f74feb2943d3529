"""Targets that hand damaged bytes straight to a kernel, and compare what it accepts with an independent reference."""

import json
import re
import struct

import msgpack
import numpy as np
import pyarrow as pa
import xxhash
from pyarrow import csv as arrow_csv

from rayrec.data.formats import spans as encodings
from rayrec.data.formats.json_lines import JsonLinesReader
from rayrec.data.formats.text_splitter import split_simple
from rayrec.data.ids import hashing
from rayrec.data.ids.canonical import canonical_spelling
from rayrec.data.ids.spelling import id_text
from rayrec.data.ragged import Ragged
from rayrec.upstream.formats.msgpack_scanner import scan_maps
from rayrec.upstream.formats.multislot_writer import MultiSlotWriter
from rayrec.upstream.formats.slots import MultiSlotReader, SlotReader
from tests import writers
from tests.fuzz.damage import damaged, integer, json_object, rows, word


def text_splitter(rng, path):
    """Against Arrow's CSV parser."""
    separator, width = rng.choice("\t,|; -1"), rng.randint(2, 6)
    numbers = {str(at): at for at in range(width) if rng.random() < 0.4}
    texts = {str(at): at for at in range(width) if str(at) not in numbers and (at == 0 or rng.random() < 0.8)}

    def cell(at):
        return rng.choice(["", str(integer(rng, 50)), str(-integer(rng, 30)) if str(at) in numbers else word(rng)])

    lines = [separator.join(map(cell, range(width))) for _ in range(rng.choice([1, 2, 5, 70]))]
    text = damaged(rng, (rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])).encode())
    path.write_bytes(text)
    columns = split_simple(text, separator, width, numbers, texts)
    if columns is None:
        return "refused"
    types = dict.fromkeys(numbers, pa.float64()) | dict.fromkeys(texts, pa.binary())
    expected = arrow_csv.read_csv(
        pa.BufferReader(b"\n" + text),  # or Arrow would drop a byte order mark, which is the layout's job
        arrow_csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False),
        arrow_csv.ParseOptions(delimiter=separator, quote_char=False),
        arrow_csv.ConvertOptions(column_types=types, include_columns=list(types)),
    )
    for name, column in columns.items():
        column.validate(full=True)
        assert [None if value != value else value for value in column.to_pylist()] == expected[name].to_pylist()
    return "rows"


def _one_line(rng, content, path):
    """A damaged line, and where it starts and stops, as `LinesChunk` would give them."""
    line = re.sub(rb"[\r\n]", b"", damaged(rng, content)) or b" "
    path.write_bytes(line)
    return line, np.array([0]), np.array([len(line)])


def _named_values(spans):
    names = spans.number_keys()
    return [
        (names[key], spans.data[start:stop].tobytes())
        for _, key, _, encoding, start, stop in spans.spans.tolist()
        if encoding != encodings.NOTHING
    ]


def _json_leaves(value, name, in_list):
    """Objects are tuples of pairs here, so that a repeated key is kept."""
    if isinstance(value, tuple):
        for key, member in value:
            yield from _json_leaves(member, key if name is None else f"{name}.{key}", in_list)
    elif isinstance(value, list):
        for item in value:
            yield from _json_leaves(item, name, True)
    elif value is not None or in_list:
        text = json.dumps(value) if isinstance(value, bool) else value or ""
        yield name.encode(errors="surrogatepass").decode(errors="replace"), text.encode(errors="surrogatepass")


def json_line(rng, path):
    """Against Python's json, which must agree on whether the line is an object and on every value."""
    content = json.dumps(json_object(rng, 4), ensure_ascii=rng.random() < 0.5).encode()
    if rng.random() < 0.1:
        depth = rng.randint(28, 34)
        opening, closing = rng.choice([(b"[", b"]"), (b'{"%b":' % (b"k" * rng.randint(0, 40)), b"}")])
        content = b'{"deep":' + opening * depth + content + closing * depth + b"}"
    line, starts, stops = _one_line(rng, content, path)
    spans = JsonLinesReader.spans(None, line, starts, stops)
    text = line.decode(errors="replace")
    try:
        parsed = json.loads(
            text,
            object_pairs_hook=tuple,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda name: None if name == "NaN" else name,
        )
    except (ValueError, RecursionError):
        parsed = None
    if spans.faults[0]:
        may_pass_a_limit = line.count(b"[") + line.count(b"{") > 20
        assert not isinstance(parsed, tuple) or may_pass_a_limit
        return "bad rows"
    assert isinstance(parsed, tuple)
    found = _named_values(spans)
    if text.encode() == line:  # other bytes are kept as they are, which json cannot do
        assert found == list(_json_leaves(parsed, None, False))
    return "rows"


def _tokens(line):
    return re.findall(rb"[^\0- ]+", line)


def slot_line(rng, path):
    """Against splitting in Python."""
    line, starts, stops = _one_line(rng, writers.slot(rows(rng)[:1]), path)
    spans = SlotReader.spans(SlotReader, line, starts, stops)
    parts = [token.partition(b":") for token in _tokens(line)]
    assert spans.faults[0] != (bool(parts) and all(name and colon for name, colon, _ in parts))
    if spans.faults[0]:
        return "bad rows"
    assert _named_values(spans) == [(name.decode(errors="replace"), value) for name, _, value in parts]
    return "rows"


def multislot_line(rng, path):
    """Against splitting in Python."""
    line, starts, stops = _one_line(rng, writers.multislot(rows(rng)[:1]), path)
    reader = object.__new__(MultiSlotReader)
    reader.widths = [1] * 5
    spans = reader.spans(line, starts, stops)
    tokens, at, slots = _tokens(line), 0, []
    while at < len(tokens) and re.fullmatch(rb"\d{1,9}", tokens[at]):
        slots.append(tokens[at + 1 : at + 1 + int(tokens[at])])
        at += 1 + int(tokens[at])
    assert spans.faults[0] != (at == len(tokens) and len(slots) == 5)
    if spans.faults[0]:
        return "bad rows"
    found = [(key, line[start:stop]) for _, key, _, _, start, stop in spans.spans.tolist()]
    assert found == [(key, value) for key, values in enumerate(slots) for value in values]
    return "rows"


def msgpack_map(rng, path):
    """Against the msgpack library."""
    row = rows(rng)[0] | {"negative": -integer(rng), "nothing": None, "bytes": rng.randbytes(rng.choice([0, 3, 300]))}
    content = damaged(rng, msgpack.packb(row, use_single_float=rng.random() < 0.5))
    path.write_bytes(content)
    spans = encodings.Spans.scan(scan_maps, content, np.array([0]), np.array([len(content)]))
    if spans.faults[0]:
        return "refused"
    expected = {}
    for key, cell in msgpack.unpackb(content, raw=True, object_pairs_hook=list):
        expected.setdefault(key.decode(errors="replace"), []).extend(writers.values_of(cell))
    names = spans.number_keys()
    for name, values in expected.items():
        types = set(map(type, values))
        if bytes in types and len(types) > 1:
            continue  # which is refused
        column = spans.columns(names, {name: name}, {name: "ids"})[name]
        values = [(value + 2**63) % 2**64 - 2**63 if type(value) is int else value for value in values]
        values = list(map(float, values)) if float in types else values
        assert repr(writers.values_of(column[0].as_py())) == repr(values)
    return "rows"


def multislot_writer(rng, path):
    """Against Python's printing, for any bits as floats and as ids. One writer takes several batches."""
    writer = MultiSlotWriter()
    for _ in range(3):
        count, width = rng.choice([1, 2, 9]), rng.randint(1, 4)
        floats = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(rng.choice([1, 30]))]
        dense = [rng.choices([*floats, 0.0, -0.0, float("inf")], k=width) for _ in range(count)]
        ids = [[integer(rng, 64) for _ in range(width)] for _ in range(count)]
        bags = [[integer(rng, 64) for _ in range(rng.choice([0, 1, 12]))] for _ in range(count)]
        members = np.array([value for bag in bags for value in bag], np.uint64).view(np.int64)
        batch = {
            "ids": np.array(ids, np.uint64).view(np.int64),
            "ids/bag": Ragged.of_lengths(np.array(list(map(len, bags))), members),
            "dense": np.array(dense),
        }
        expected = [
            dict(enumerate([*original_ids, bag or [0], values]))
            for original_ids, bag, values in zip(ids, bags, dense, strict=True)
        ]
        assert writer(batch).to_pybytes() == writers.multislot(expected)
    return "rows"


_SPELLINGS = [
    *("", "-", ".0", "-0.0", "0.10000000149011612", "2e-05", "4.2E+18", "1e+308", "True", "NULL", "\\N", "b'x'"),
    *("2016-05-09", "2016-05-09T14:30:00.250+02:00", "09.05.2016", "9:30:00", "3 days 00:00:01", "e\u0301\u00a0"),
]


def _random_cells(rng):
    """Cells like ids of every type, and the same as an array whose buffer ends with its last cell."""
    seeds = [word(rng), str(integer(rng, 66)), f"-{integer(rng, 64)}.0", f" {integer(rng)} ", str(rng.random())]
    seeds += rng.sample(_SPELLINGS, 5)
    cells = [damaged(rng, rng.choice(seeds).encode()) for _ in range(rng.randint(1, 6))]
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    array = pa.Array.from_buffers(pa.binary(), len(cells), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))])
    skipped = rng.randrange(len(cells))
    return cells[skipped:], array[skipped:]


def hashes(rng, path):
    """Against the xxhash library, for the cells that are hashed as they stand."""
    (cells, array), seed, modulus = _random_cells(rng), integer(rng, 32), 1 + integer(rng, 31)
    path.write_text(repr(cells))
    hashed, keys = np.empty((2, len(cells)), np.int64)
    hashing.hash_cells(array, seed, modulus, hashed)
    hashing.key_cells(array, seed, keys)
    for cell, row, key in zip(cells, hashed.tolist(), keys.view(np.uint64).tolist(), strict=True):
        if cell == cell.strip(b" ") and not cell.endswith(b".0"):
            assert row == xxhash.xxh32_intdigest(cell, seed) % modulus
            assert re.fullmatch(rb"-?\d{1,20}", cell) or key == xxhash.xxh64_intdigest(cell, seed)
    hashing.combine_keys(np.stack([keys, hashed]), seed, modulus, hashed)
    assert ((hashed >= 0) & (hashed < modulus)).all()
    return "rows"


def id_spelling(rng, path):
    """The compiled scan of ids against the definition of their spelling in Python."""
    cells, array = _random_cells(rng)
    path.write_text(repr(cells))
    problems = []
    assert id_text(array, "id", problems=problems).to_pylist() == [canonical_spelling(cell, True) for cell in cells]
    return "bad rows" if problems else "rows"


KERNEL_TARGETS = (
    text_splitter,
    json_line,
    slot_line,
    multislot_line,
    msgpack_map,
    multislot_writer,
    hashes,
    id_spelling,
)
