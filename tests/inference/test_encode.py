import gzip
import os
import random
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.peers.paddlerec_reader import convert
from rayrec import UserError
from rayrec.cli.app import app
from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.ragged import Ragged
from rayrec.data.rows import concat_rows
from rayrec.data.source import Source
from rayrec.upstream.formats.multislot_writer import MultiSlotWriter
from tests.helpers import command, write

PIPE = ("encode", "criteo-dnn", "-", "-o", "-", "--format", "multislot")


def raw_lines(count):
    rng = random.Random(0)
    numbers = ["", "0", "-0", "-3", "1", "2.5", "1e-7", "1e22"]

    def cells():
        yield rng.choice("01")
        yield from (rng.choice([*numbers, str(rng.randrange(10 ** rng.randrange(9)))]) for _ in range(13))
        yield from (rng.choice(["", '"', "é", f"{rng.getrandbits(32):08x}"]) for _ in range(26))

    return ["\t".join(cells()) for _ in range(count)]


def encode(*arguments):
    app(["encode", *map(str, arguments)], standalone_mode=False)


@pytest.fixture
def piped(tmp_path, monkeypatch, capfdbinary):
    """In this process, which spares a start."""

    def run(content, *options, config="criteo-dnn"):
        (tmp_path / "stdin").write_bytes(content)
        with (tmp_path / "stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            encode(config, *PIPE[2:], *options)
        return capfdbinary.readouterr().out.decode()

    return run


def test_the_reference_gives_the_known_ids():
    slots = convert("1" + "\t" * 14 + "68fd1e64" + "\t" * 25).split()
    assert (len(slots), slots[3], slots[53]) == (68, "826389", "411239")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_pipe_prints_what_paddlerec_prints(piped, pack, ending):
    lines = raw_lines(300)
    assert piped(pack(ending.join(lines).encode()), "--set", "data.block_mb=0.1") == "".join(map(convert, lines))
    assert piped(b"") == ""


def test_real_rows(piped, criteo):
    text = "".join(file.read_text() for file in sorted((criteo / "valid").iterdir()))
    assert piped(text.encode()) == "".join(map(convert, text.splitlines()))


def test_a_bad_row_in_the_pipe(piped):
    lines = raw_lines(300)
    text = "\n".join([*lines[:250], "1\t2", *lines[250:]]).encode()
    with pytest.raises(UserError, match="standard input, line 251, column I2"):
        piped(text, "--set", "data.block_mb=0.1")
    assert piped(text, "--set", "data.max_bad_rows=1").endswith("".join(map(convert, lines)))


def test_the_pipe_never_cuts_a_quoted_cell(piped, tmp_path):
    rows = ["label,I1,C1", *(f'1,{number},"a\n{"b," * (number % 9)}\n"' for number in range(900))]
    options = [
        f"--set={each}" for each in ("features.dense.columns=I1", "features.sparse.columns=C1", "data.block_mb=0.01")
    ]
    printed = piped("\n".join(rows).encode(), *options, config="demo")
    encode("demo", write(tmp_path / "rows.csv", rows), "-o", tmp_path / "out", "--format=multislot", *options)
    assert printed == (tmp_path / "out").read_text() and printed.count("\n") == 900


def test_the_pipe_answers_at_once_without_torch_and_ends_quietly():
    lines, streams = raw_lines(2), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(*PIPE), **streams, bufsize=0) as pipe:
        for line in lines:
            pipe.stdin.write(f"{line}\n".encode())
            assert pipe.stdout.readline().decode() == convert(line)
        if os.path.exists(maps := f"/proc/{pipe.pid}/maps"):
            with open(maps) as loaded:
                assert "libtorch" not in loaded.read()
        pipe.stdout.close()
        pipe.stdin.write(f"{lines[0]}\n".encode())
        assert (pipe.wait(60), pipe.stderr.read()) == (0, b"")


@pytest.mark.parametrize("dense", ["I1..I13", "dense[0..12]"])
@pytest.mark.parametrize("purpose", ["train", "predict"])
def test_what_is_written_reads_back(tmp_path, dense, purpose):
    raw = write(tmp_path / "raw", raw_lines(200))
    encode("criteo-dnn", raw, "-o", tmp_path / "slots", "--format", "multislot")
    encode("criteo-dnn", raw, "-o", tmp_path / "rows.parquet")
    config = load_config(
        "criteo-dnn", {"features": {"sparse.ids": "integer", "dense": {"columns": dense, "scale": "none"}}}
    )
    task = config.build_task()
    source = Source(
        [str(tmp_path / "slots")],
        task.inputs.encoder(purpose),
        config.data.expecting(list(task.inputs.encoder().columns)),
    )
    rows = concat_rows([piece.rows for group in source.groups(0) for piece in read_group(group, 1)])
    for name, expected in pq.read_table(tmp_path / "rows.parquet").to_pydict().items():
        if name != "label" or purpose == "train":
            np.testing.assert_array_equal(rows[name], expected)


def test_numbers_print_as_in_python():
    rng = random.Random(0)
    ids = [0, 2**64 - 1, *(10**n + step for n in range(20) for step in (-1, 0)), *map(rng.getrandbits, range(1, 65))]
    lists = Ragged.of_lengths(np.array([0, len(ids)]), np.array(ids, np.uint64).view(np.int64))
    rows = {"dense": np.array([[-0.0, 1e16], [-1.2345678901234567e-300, 1e-5]]), "ids/a": lists}
    rows["label"] = np.ones(2, np.float32)  # as the encoder gives a binary label
    assert MultiSlotWriter()(rows).to_pybytes().decode().splitlines() == [
        "1 1 1 0 2 -0.0 1e+16",
        f"1 1 {len(ids)} {' '.join(map(str, ids))} 2 -1.2345678901234568e-300 1e-05",
    ]


def test_lists_become_list_columns(tmp_path):
    field = "--set=features.fields.tags={holds: bag, separator: ^, ids: integer, rows: 9}"
    encode("demo", write(tmp_path / "a.csv", ["label,tags", "1,3^4", "0,"]), "-o", tmp_path / "a.parquet", field)
    written = pq.read_table(tmp_path / "a.parquet").to_pydict()
    assert (written["ids/tags"], written["weights/tags"]) == ([[3, 4], []], [[0.5, 0.5], []])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo synthetic:9 -o -", "--format multislot"),
        ("demo - synthetic:9 -o a.parquet", "together with other inputs"),
        ("diginetica-fast synthetic:9 -o a.parquet", "is for click configs"),
        ("demo synthetic:9 -o a.parquet --set features.fields.a.ids=vocabulary", "cannot number a"),
        ("demo synthetic:9 -o a.parquet --set train.epoch=1", "Unknown key"),
        ("demo raw -o raw --format multislot", "one of the inputs"),
    ],
)
def test_refusals(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(write(tmp_path / "raw", raw_lines(3)[:1]).parent)
    with pytest.raises(UserError, match=message):
        encode(*arguments.split(), *["--set=data.quotes=false"] * ("raw" in arguments))
