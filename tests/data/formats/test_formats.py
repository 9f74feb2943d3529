"""Each format against an independent writer, and folders, partitions and lists of files."""

import json
import pickle
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec import UserError, plugins
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import sample_table
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.layouts import open_input
from tests import writers
from tests.helpers import NAMES, ROOT, assert_same_arrays, lines, read, source, table, write
from tests.writers import WRITERS

ROWS = [{name: row[name] for name in [*NAMES[1:], "label"]} for row in table(500).to_pylist()]
NAMELESS = ("multislot", "paddle_proto")


def saved(folder, content, name="part-00000"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
    return folder / name


def names_for(kind, rows=ROWS):
    return [f"data.columns={json.dumps(list(rows[0]))}"] if kind in NAMELESS else []


def stored_rows(path, kinds, **settings):
    """As the reader gives them, after a trip to another process."""
    (file,) = find_files(str(path))
    reader = pickle.loads(pickle.dumps(open_reader(file, kinds, DataConfig(**settings))))
    tables = [chunk.table() for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split)]
    for chunk_table in tables:
        chunk_table.validate(full=True)
    return [row for chunk_table in tables for row in chunk_table.to_pylist()]


def sample(path, max_rows=10**6, **settings):
    return sample_table(find_files(str(path))[0], DataConfig(**settings), max_rows)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(write(tmp_path_factory.mktemp("clean") / "clean.tsv", lines(500)))


@pytest.mark.parametrize("codec", [None, "gzip", "zstd"])
@pytest.mark.parametrize("kind", WRITERS)
def test_the_same_rows_encode_the_same_in_every_format(tmp_path, clean, kind, codec):
    with pa.output_stream(tmp_path / "part-0", compression=codec) as file:
        file.write(WRITERS[kind](ROWS))
    assert_same_arrays(read(tmp_path, names_for(kind)), clean)
    found = sample(tmp_path, 70)
    assert (found.format, found.table.shape, found.header) == (kind, (70, 9), kind not in NAMELESS)
    assert (len(source(tmp_path, names_for(kind)).readers[0].split_sizes()) > 1) == (
        not codec and kind != "paddle_proto"
    )


@pytest.mark.parametrize("kind", WRITERS)
def test_a_bad_row_is_named_and_can_be_skipped(tmp_path, clean, kind):
    path = saved(tmp_path, WRITERS[kind]([*ROWS[:333], ROWS[0] | {"label": 7}, *ROWS[333:]]))
    with pytest.raises(UserError, match=r"part-00000, (record|row|line) 334, column label: '?7'? is not"):
        read(path, names_for(kind))
    assert_same_arrays(read(path, [*names_for(kind), "data.max_bad_rows=1"]), clean)


@pytest.mark.parametrize("kind", WRITERS)
def test_lists(tmp_path, kind):
    rng = random.Random(0)
    largest = 31 if kind == "paddle_proto" else 63

    def ids():
        signs = [1] if kind == "paddle_proto" else [1, -1]
        return [rng.choice(signs) * rng.getrandbits(rng.randint(1, largest)) for _ in range(rng.randint(1, 40))]

    rows = [{"v": [rng.randrange(-99, 99) / 8 for _ in range(3)], "h": ids(), "y": at % 2} for at in range(300)]
    path = saved(tmp_path, WRITERS[kind](rows))
    settings = {"block_mb": 0.05} | ({"columns": ["v", "h", "y"]} if kind in NAMELESS else {})
    found = stored_rows(path, {"v": "numbers", "h": "ids", "y": "label"}, **settings)
    assert [{"v": row["v"], "h": list(map(int, row["h"])), "y": int(row["y"])} for row in found] == rows


def test_frames_are_as_the_descriptions_compute_them():
    assert writers.tfrecord_frame(b"abc").hex() == "0300000000000000b099490e6162636e57f121"
    expected = "5e4f4e4552454324 0000000003000000 fbe13b9933628b7c 6162630000000000 44bc2cf5ad770999"
    assert writers.onerec_frame(b"abc") == bytes.fromhex(expected)


def test_tfrecord_with_zlib_and_lengths_that_look_compressed(tmp_path, clean):
    assert_same_arrays(read(saved(tmp_path, zlib.compress(writers.tfrecord(ROWS)))), clean)
    for length in (0x0178, 0x9C78, 0x8B1F):
        candidates = (writers.tfrecord([{"a": b"x" * size}]) for size in range(length - 30, length))
        content = next(each for each in candidates if each[:2] == struct.pack("<H", length))
        assert len(stored_rows(saved(tmp_path, content), {"a": "id"})) == 1


def test_unpacked_lists_and_mixed_numbers(tmp_path):
    def record(feature):
        return writers.item(writers.delimited(1, writers.delimited(1, b"a") + writers.delimited(2, feature)))

    floats, doubles = b"\x0d" + struct.pack("<f", 1.5), b"\x09" + struct.pack("<d", 0.1)
    features = [(2, floats * 2), (3, doubles), (4, b"\x08" + writers.varint(-3) + b"\x08\x07"), (5, b"")]
    path = saved(tmp_path, b"".join(record(writers.delimited(*feature)) for feature in features))
    assert [row["a"] for row in stored_rows(path, {"a": "numbers"})] == [[1.5, 1.5], [0.1], [-3, 7], None]


@pytest.mark.parametrize("tags", [(1, 5, 7), (2, 6, 8), (3, 5, 8)])
def test_every_onerec_type(tmp_path, tags):
    rows = [{"i": [-128, 127], "f": [0.5, -2.0], "s": [b"", b"abc"]}, {"i": [], "f": None, "s": [b"\xff" * 40]}]
    path = saved(tmp_path, writers.onerec(rows, **dict(zip(("integers", "floats", "texts"), tags, strict=True))))
    assert stored_rows(path, {"i": "ids", "f": "numbers", "s": "ids"}) == rows


@pytest.mark.parametrize("kind", ["tfrecord", "ofrecord"])
@pytest.mark.parametrize("seed", range(4))
def test_splits_hold_every_record_once_whatever_lies_inside_them(tmp_path, kind, seed):
    """Some records are far longer than the first ones, and some hold what looks like the start of others."""
    rng, decoy = random.Random(seed), WRITERS[kind]([{"n": 1}])
    rows = [{"n": at, "x": decoy * rng.randrange(3) + bytes(rng.randrange(9))} for at in range(3000)]
    for at in rng.sample(range(1500, 3000), 4):
        rows[at]["x"] = rng.randbytes(rng.randrange(60_000))
    path = saved(tmp_path, WRITERS[kind](rows))
    assert [row["n"] for row in stored_rows(path, {"n": "id"}, block_mb=0.01)] == list(range(3000))


@pytest.mark.parametrize("kind", ["jsonl", "tfrecord", "slot"])
def test_a_column_that_rows_leave_out(tmp_path, kind):
    path = saved(tmp_path, WRITERS[kind]([{"a": 1, "b": 2}] * 4000 + [{"a": 1, "Rare": 5}]))
    rows = stored_rows(path, {"rare": "number"})
    assert [row["rare"] for row in rows] == [None] * 4000 + [5]
    with pytest.raises(UserError, match=r"(?s)no column rarer. Did you mean Rare.*4,001 rows.*data.optional_columns"):
        stored_rows(path, {"rarer": "number"})
    assert stored_rows(path, {"rarer": "number"}, optional_columns="rarer") == [{"rarer": None}] * 4001


def test_a_file_that_mindspore_wrote():
    found = sample(ROOT / "tests" / "stored" / "mindspore-2.10.mindrecord.gz").table.to_pylist()
    assert found == [
        {"b": bytes([n] * 3), "d": n / 3, "ids": [(-2) ** (n % 63) + k for k in range(n % 9 + 1)], "label": n % 2}
        | {
            "m": [100 * n * k for k in range(6)],
            "n": (-3) ** (n % 39),
            "s": "é".encode() * n,
            "v": [n, 0.5],
            "x": n / 4,
        }
        for n in range(250)
    ]


def test_paddle_slot_types_and_sequences(tmp_path):
    vector = writers.paddle_vector

    def made(number, begins):
        vectors = [vector([number, 0.5]), vector(ids=[1, 2, number]), vector([0.25], [number])]
        vectors += [vector([1, 2, 3, 4], dims=[2, 2]), vector(texts=[b"w%d" % number])]
        return writers.paddle_sample(vectors, [number or 2**32 - 1], [vector(ids=[number] * 2)], [(1, [1, 2])], begins)

    slots = [(0, 2), (1, 500), (2, 500), (4, 0), (6, 1), (3, 500), (5, 500)]
    path = saved(tmp_path, writers.paddle_file(slots, [made(number, number % 3 == 0) for number in range(400)]))
    assert sample(path, block_mb=0.01).table.to_pylist() == [
        {"slot0": [n, 0.5], "slot1": [1, 2, n], "slot1_lengths": [1, 2], "slot2": n, "slot2_values": 0.25}
        | {"slot3": [1, 2, 3, 4], "slot3_shape": [2, 2], "slot4": b"w%d" % n, "slot5": n or None, "slot6": [n, n]}
        | {"sequence": n // 3}
        for n in range(400)
    ]
    joined = stored_rows(path, {"slot2": "ids", "sequence": "id"}, join_sequences=True, block_mb=0.01)
    assert joined == [{"slot2": list(range(n, min(n + 3, 400))), "sequence": n // 3} for n in range(0, 400, 3)]


def test_json_values_are_never_rounded_or_retyped(tmp_path):
    text = [
        '{"id": 18446744073709551615, "x": 1e3, "tags": [1, "b", null], "y": true}',
        '\t{ "y" : 0 , "id" : "007" , "x" : null , "tags" : [ ] } ',
        "",
        r'{"id": "caf\u00e9 \"x\"", "x": NaN, "tags": [[1, 2], [], [3]], "y": false, "user": {"id": 9007199254740993}}',
        '{"id": 1.50, "x": "-2", "tags": [{"a": 1}], "y": "1"}',
    ]
    columns = {"id": "id", "x": "number", "tags": "ids", "y": "label", "user.id": "id"}
    (file,) = find_files(str(write(tmp_path / "rows", ["\ufeff" + text[0], *text[1:]], "\r\n")))
    (chunk,) = open_reader(file, columns, DataConfig()).chunks(0)
    assert chunk.table().to_pydict() == {
        "id": [b"18446744073709551615", b"007", 'café "x"'.encode(), b"1.50"],
        "x": [1000, None, None, -2],
        "tags": [[b"1", b"b", b""], [], [b"1", b"2", b"3"], []],
        "y": [b"true", b"0", b"false", b"1"],
        "user.id": [None, None, b"9007199254740993", None],
    }


@pytest.mark.parametrize("seed", range(4))
def test_json_against_the_json_module(tmp_path, seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices('ab"\\/\n\t\0{[,é€\U0001f600 ', k=rng.randrange(6)))

    def value(depth):
        kind = rng.randrange(6 if depth < 4 else 4) if depth else 5
        if kind < 4:
            return [text(), rng.getrandbits(80), rng.uniform(-1, 1) ** 99, rng.choice([True, False, -np.inf])][kind]
        items = [value(depth + 1) for _ in range(rng.randrange(4))]
        return items if kind == 4 else {rng.choice(["a", "b", "é\n"]): item for item in items}

    def leaves(each, name):
        if isinstance(each, dict):
            return [leaf for key, item in each.items() for leaf in leaves(item, f"{name}.{key}".lstrip("."))]
        if isinstance(each, list):
            return [leaf for item in each for leaf in leaves(item, name)]
        return [(name, (each if isinstance(each, str) else json.dumps(each)).encode())]

    rows = [value(0) for _ in range(300)]
    written = [json.dumps(row, ensure_ascii=seed % 2, separators=[",:", (" , ", " :\t")][seed // 2]) for row in rows]
    cut = [line[: rng.randrange(1, len(line))] for line in written]
    (file,) = find_files(str(write(tmp_path / "rows.jsonl", written + cut)))
    names = sorted({name for row in rows for name, _ in leaves(row, "")})
    (chunk,) = open_reader(file, dict.fromkeys(names, "ids"), DataConfig()).chunks(0)
    found = chunk.inspect()
    assert len(found.bad_rows) == len(cut)
    for ours, row in zip(found.table.to_pylist(), rows, strict=True):
        pairs = [(name, item) for name in names for item in writers.values_of(ours[name])]
        assert pairs == sorted(leaves(row, ""), key=lambda leaf: leaf[0])


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("jsonl", b'{"label": 1, "I1": ', "expected one JSON object a line, but at character 20"),
        ("jsonl", b'{"label": 1} {"label": 0}', "Extra data"),
        ("jsonl", b"[1, 2]", "expected one JSON object a line"),
        ("slot", b"label:1 oops", "'oops' should read name:value"),
        ("multislot", b"1 1 3 2", "the counts do not match"),
        ("multislot", b"1 1 1 2", "the line has 2 slots, not 9"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, clean, kind, line, message):
    path = saved(tmp_path, WRITERS[kind](ROWS[:200]) + b"  \n" + line + b"\n" + WRITERS[kind](ROWS[200:]))
    with pytest.raises(UserError, match=f"part-00000, line 202: .*{message}"):
        read(path, names_for(kind))
    assert_same_arrays(read(path, [*names_for(kind), "data.max_bad_rows=1"]), clean)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (json.dumps(ROWS[:3], indent=1).encode(), [], "line 1: expected one JSON object a line"),
        (bytes(range(256)), [], "data.format"),
        (b"1\n", ["data.format=tfrecords"], "Did you mean tfrecord"),
        (writers.tfrecord(ROWS), ["data.format=mindrecord"], "not MindRecord"),
        (writers.jsonl(ROWS), ["data.format=paddle_proto"], "not Paddle's proto format"),
        (writers.multislot([{"a": 1, "b": [1, 2]}] * 5), [], "2 slots with 3 values.*data.columns"),
        (writers.paddle_proto(ROWS), [], "no column label. .*slot0"),
        (writers.tfrecord([*ROWS[:1], ROWS[0] | {"C1": 5}]), [], "C1 holds numbers in some rows and text in others"),
    ],
    ids=range(8),
)
def test_unusable_files_are_refused(tmp_path, content, settings, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, content), settings)


@pytest.mark.parametrize("kind", WRITERS)
def test_an_empty_part_holds_no_rows(tmp_path, clean, kind):
    saved(tmp_path, b"", "part-0")
    saved(tmp_path, WRITERS[kind](ROWS), "part-1")
    assert_same_arrays(read(tmp_path, [*names_for(kind), f"data.format={kind}"]), clean)


@pytest.mark.parametrize("kind", ["parquet", "headerless", "tfrecord"])
def test_hive_partitions(tmp_path, kind):
    for folder, part in (("a%2Fb", ROWS[:200]), ("__HIVE_DEFAULT_PARTITION__", ROWS[200:])):
        rows = [{name: row[name] for name in NAMES if name != "C3"} for row in part]
        # The folder that is named after a column which the files have must not replace it.
        path = saved(tmp_path / "logs" / f"{'C1' if kind != 'headerless' else 'day'}=x" / f"c3={folder}", b"")
        saved(path.parent, b"\0", ".part-00000.crc"), saved(path.parent, b"", "_SUCCESS")
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif kind == "headerless":
            write(path, [",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows])
        else:
            path.write_bytes(writers.tfrecord(rows))
    whole = [row | {"C3": None} for row in ROWS[200:]] + [row | {"C3": "a/b"} for row in ROWS[:200]]
    assert_same_arrays(read(tmp_path / "logs"), read(saved(tmp_path, writers.jsonl(whole))))
    assert sample(tmp_path / "logs").partitions[-1] == "c3"


def test_a_session_model_reads_clicks_and_sessions_from_records(tmp_path):
    clicks = [{"session_id": at // 3, "item_id": at % 7, "timestamp": 1_500_000_000 + at} for at in range(30)]
    for rows, columns in ((clicks, list(clicks[0])), ([{"items": [1, 2, 3]}], ["items"])):
        opened = open_input([str(saved(tmp_path, writers.tfrecord(rows)))], SessionFeatures(), DataConfig())
        assert list(opened.encoder.columns) == columns
        assert next(opened.readers[0].chunks(0)).table().to_pylist() == rows


def test_a_reader_that_plugs_in(tmp_path, clean, monkeypatch):
    class Own(ParquetReader):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.present = ()

    monkeypatch.setitem(plugins.registry.readers, "own", Own)
    pq.write_table(table(500), tmp_path / "rows")
    assert_same_arrays(read(tmp_path, ["data.format=own"]), clean)
    with pytest.raises(UserError, match="does not list the columns"):
        sample(tmp_path, format="own")


def test_a_text_file_may_list_the_inputs(tmp_path, clean, monkeypatch):
    saved(tmp_path / "data", writers.tfrecord(ROWS[:100]), "b")
    saved(tmp_path / "lists" / "more", writers.jsonl(ROWS[100:300]), "a 1")
    last = write(tmp_path / "a.tsv", lines(500)[300:])
    monkeypatch.chdir(tmp_path)
    listing = write(tmp_path / "lists" / "files.txt", ["\ufeff# March", "data/b", "", "more/a*", str(last)], "\r\n")
    assert_same_arrays(read(listing), clean)
    with pytest.raises(UserError, match=r"files.txt, line 1: .*gone does not exist"):
        read(write(listing, ["gone", str(last)]))


@pytest.mark.parametrize(
    ("text", "separator", "names"),
    [
        (["a b,c", "x y z,1", "u v w,2"], ",", ["a b", "c"]),
        (["Report;;", "", "a;b;c", "1,5;2;x"], ";", ["a", "b", "c"]),
        ([",a,b", "0,1,x"], ",", ["column1", "a", "b"]),
        (["1\t\tab", "0\t2\tcd"], "\t", ["column1", "column2", "column3"]),
        (["yes|red", "no|blue", "yes|blue"], "|", ["column1", "column2"]),
    ],
)
def test_a_sample_of_delimited_text(tmp_path, text, separator, names):
    found = sample(write(tmp_path / "rows", text))
    assert (found.separator, found.table.column_names, found.header) == (separator, names, "column2" not in names)
    assert [cell.decode() for cell in found.table.to_pylist()[-1].values()] == text[-1].split(separator)


def test_real_files(shared_data):
    def rows(name):
        return [row for file in find_files(f"{shared_data}/formats/{name}") for row in sample(file).table.to_pylist()]

    arrays = rows("mindrecord/arrays")
    assert sorted(row["label"] for row in arrays) == list(range(16))
    assert (arrays[0]["array_c"], arrays[0]["array_d"]) == (b"nlp data", [-10, -127, 10, 127])
    assert arrays[0]["array_a"][-2:] == [-(2**31), 2**31 - 1] and arrays[0]["array_b"][-1] == 2**63 - 1
    reviews = rows("mindrecord/imdb")
    assert len(reviews) == 9 and all(len(row["segment_ids"]) == 50 and row["input_ids"][0] == 101 for row in reviews)
    assert [len(row["images"]) for row in rows("ofrecord")] == [784] * 3
    samples = rows("paddle-proto")
    slots, again = [(1, 1_451_594)] * 8 + [(3, 2)], []
    for row in samples:
        vectors = [writers.paddle_vector(ids=writers.values_of(row[f"slot{at}"])) for at in range(8)]
        again.append(writers.paddle_sample(vectors, [row["slot8"]]))
    assert writers.paddle_file(slots, again) == (shared_data / "formats/paddle-proto/data_bin_part").read_bytes()
    tokens = [line.split() for line in (shared_data / "formats/paddle-slot/criteo_sample_train.txt").open()]
    for row, line in zip(rows("paddle-slot"), tokens, strict=True):
        assert writers.slot([row]).decode().split() == line
    examples = (shared_data / "formats/paddle-gnn/train.txt").read_text().splitlines()
    sessions = stored_rows(shared_data / "formats/paddle-gnn/train.txt", {"items": "list"})
    assert [b",".join(row["items"]).decode() for row in sessions] == [line.replace("\t", ",") for line in examples]


@pytest.mark.parametrize("name", ["criteo_val.tfrecords", "criteo_wd.tfrecord"])
def test_real_tfrecords_against_the_tfrecord_package(shared_data, name):
    loader = pytest.importorskip("tfrecord.reader").example_loader
    path = shared_data / "formats/tfrecord" / name
    for ours, theirs in zip(sample(path, block_mb=4).table.to_pylist(), loader(str(path), None), strict=True):
        assert {key: writers.values_of(cell) for key, cell in ours.items()} == {
            key: np.atleast_1d(cell).tolist() for key, cell in theirs.items()
        }
