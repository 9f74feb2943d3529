"""Targets that write a damaged file and read it as training and `rayrec init` do."""

import json
import re

import pyarrow as pa

from rayrec import UserError
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import sample_table
from tests import writers
from tests.fuzz.damage import KINDS, damaged, integer, json_object, rows


def _framed(rng, payloads, frame):
    """Mostly a payload is damaged before it is framed, so that lengths and checksums let it through to the scanner."""
    if rng.random() < 0.03:  # enough records for several splits
        payloads += payloads[-1:] * 300
    if rng.random() < 0.25:
        return damaged(rng, b"".join(map(frame, payloads)))
    at = rng.choice([-1, rng.randrange(len(payloads))])
    payloads[at] = damaged(rng, payloads[at])
    return b"".join(map(frame, payloads))


def tfrecord(rng):
    payloads = [writers.delimited(1, writers.feature_map(row, 3, (2, "f"))) for row in rows(rng)]
    return _framed(rng, payloads, writers.tfrecord_frame), KINDS


def ofrecord(rng):
    lists = rng.choice([4, 5]), rng.choice([(2, "f"), (3, "d")])
    return _framed(rng, [writers.feature_map(row, *lists) for row in rows(rng)], writers.item), KINDS


def onerec(rng):
    tags = {"integers": rng.randint(1, 4), "floats": rng.choice([5, 6]), "texts": rng.choice([7, 8])}
    payloads = [writers.onerec_example(row, **tags) for row in rows(rng, bits=7)[:12]]
    return _framed(rng, payloads, writers.onerec_frame), KINDS


def mindrecord(rng):
    """Damages the pages, the header under a right length, or anything."""
    names = rng.choice([list(KINDS), ["h", "y"], ["x", "name"]])
    content = writers.mindrecord([{name: row[name] for name in names} for row in rows(rng)], rng.choice([5, 100]))
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    start = json.loads(header)["header_size"]
    part = rng.choice(["pages", "pages", "pages", "header", "anything"])
    if part == "pages":
        content = (content[:start] + damaged(rng, content[start:])).ljust(len(content), b"\0")
    elif part == "header":
        header = rng.choice([damaged(rng, header), header.replace(b"3.0", b"2.0"), header.replace(b"int64", b"array")])
        content = writers.item(header).ljust(start, b"\0") + content[start:]
    else:
        content = damaged(rng, content)
    return content, {name: KINDS[name] for name in names}


def paddle_proto(rng):
    """A slot of every type, in sequences."""
    slots = [(0, 2), (1, 2**20), (2, 2**20), (4, 0), (6, 1), (3, 300), (5, 2**20)]

    def sample(number):
        ids = [integer(rng, 20) for _ in range(rng.randrange(4))]
        vectors = [
            writers.paddle_vector(values=[0.5, 2.0]),
            writers.paddle_vector(ids=ids),
            writers.paddle_vector(values=[1.5] * len(ids), ids=ids),
            writers.paddle_vector(values=[1.0] * 4, dims=[2, 2]),
            writers.paddle_vector(texts=[b"word" * rng.randrange(6)]),
        ]
        id_lists = [writers.paddle_vector(ids=ids, dims=[len(ids)])]
        begins = number == 0 or rng.random() < 0.6
        return writers.paddle_sample(vectors, [rng.randrange(300)], id_lists, [(1, [len(ids)])], begins)

    header = writers.paddle_file(slots, [])[1:]
    payloads = [header, *map(sample, range(rng.choice([1, 2, 20])))]
    kinds = {"slot0": "numbers", "slot1": "ids", "slot2_values": "numbers", "slot4": "id", "slot5": "label"}
    return _framed(rng, payloads, lambda payload: writers.varint(len(payload)) + payload), kinds


def jsonl(rng):
    return damaged(rng, writers.jsonl([row | json_object(rng, 3) for row in rows(rng)])), KINDS


def slot(rng):
    return damaged(rng, writers.slot(rows(rng))), KINDS


def id_slot(rng):
    return damaged(rng, re.sub(rb"(\w+):(\S*)", rb"\2:\1", writers.slot(rows(rng)))), KINDS


def libsvm(rng):
    tokens = [b"3:0.5", b"12:1", b"0:7:1", b"qid:4", b"# remark"]
    lines = [b" ".join([b"1 5:2", *rng.choices(tokens, k=rng.randrange(5))]) for _ in rows(rng)]
    return damaged(rng, b"\n".join(lines)), {"label": "label", "features": "ids", "features_values": "numbers"}


def multislot(rng):
    return damaged(rng, writers.multislot(rows(rng))), KINDS


FILE_MAKERS = (tfrecord, ofrecord, onerec, mindrecord, paddle_proto, jsonl, slot, id_slot, libsvm, multislot)


def read_damaged_file(make, rng, path):
    content, kinds = make(rng)
    if rng.random() < 0.1:
        content = pa.compress(content, "gzip", asbytes=True)
    path.write_bytes(content)
    config = DataConfig(
        format=make.__name__,
        block_mb=rng.choice([0.01, 32]),
        join_sequences=rng.random() < 0.5,
        columns=list(kinds) if make is multislot else None,
    )
    try:
        (file,) = find_files(str(path))
        if rng.random() < 0.25:
            sample_table(file, config, 1000).table.validate(full=True)
            return "rows"
        return _read_chunks(open_reader(file, kinds, config))
    except UserError:
        return "refused"


def _read_chunks(reader):
    outcome = "rows"
    for split in range(len(reader.split_sizes())):
        for chunk in reader.chunks(split):
            found = chunk.inspect()
            found.table.validate(full=True)
            assert len(found.table) == len(found.places)
            if found.bad_rows:
                assert chunk.table() is None
                outcome = "bad rows"
    return outcome
