"""Delimited text: layouts, quoting, chunk borders and the fast parser."""

import csv
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec import UserError
from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.text_splitter import split_simple
from rayrec.data.rejects import Rejects
from rayrec.data.rows import concat_rows
from rayrec.data.source import Source
from tests.helpers import NAMES, assert_same_arrays, lines, read, table, write

ROWS = lines(900)
HEADER = "\t".join(NAMES)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(write(tmp_path_factory.mktemp("clean") / "clean.tsv", ROWS))


def with_cells(change, rows=ROWS, separator="\t"):
    return [separator.join(change(row.split("\t"))) for row in rows]


AS_SAVED = {
    "header": [HEADER, *ROWS],
    "commas": with_cells(list, [HEADER, *ROWS], ","),
    "semicolons without a header": with_cells(list, ROWS, ";"),
    "spaces after commas": with_cells(list, [HEADER, *ROWS], ", "),
    "other letter case": [HEADER.swapcase(), *ROWS],
    "byte order mark": ["\ufeff" + HEADER, *ROWS],
    "title": ["Clicks by label, March", "", HEADER, *ROWS],
    "empty rows": [row for at, line in enumerate(ROWS) for row in ([line] if at % 100 else [line, "", "\t" * 8, "  "])],
    "all quoted": with_cells(lambda cells: [f'"{cell}"' for cell in cells], [HEADER, *ROWS], ","),
    "reordered, with an index": with_cells(lambda cells: ["x", *reversed(cells)], [HEADER, *ROWS]),
    "floats": with_cells(lambda cells: [cell and f"{cell}.0" for cell in cells[:4]] + cells[4:]),
    "words for labels": with_cells(lambda cells: [["FALSE", "True"][int(cells[0])], *cells[1:]]),
    "NA": with_cells(lambda cells: [cell or "NA" for cell in cells]),
    "trailing separator": with_cells(lambda cells: [*cells, ""]),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them(tmp_path, clean, name):
    assert_same_arrays(read(write(tmp_path / "rows.txt", AS_SAVED[name])), clean)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_line_endings(tmp_path, clean, ending):
    assert_same_arrays(read(write(tmp_path / "rows", [HEADER, *ROWS], ending)), clean)


def test_no_newline_at_the_end(tmp_path, clean):
    (tmp_path / "rows").write_text("\n".join(ROWS))
    assert_same_arrays(read(tmp_path / "rows"), clean)


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4"])
def test_compression_is_found_from_the_content(tmp_path, clean, codec):
    with pa.output_stream(tmp_path / "day_0", compression=codec) as file:
        file.write("\n".join([HEADER, *ROWS]).encode())
    assert_same_arrays(read(tmp_path / "day_0"), clean)


def test_parquet(tmp_path, clean):
    stored = table(900).rename_columns([name.upper() for name in NAMES])
    stored = stored.set_column(4, "C1", stored["C1"].dictionary_encode()).set_column(0, "LABEL", stored[0].cast("bool"))
    pq.write_table(stored, tmp_path / "part-00000", row_group_size=250)
    assert_same_arrays(read(tmp_path), clean)


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
@pytest.mark.parametrize("seed", range(6))
def test_no_cut_falls_inside_a_quoted_cell(tmp_path, name, seed):
    rng, text = random.Random(seed), io.StringIO()
    pieces = ["a", "bc", ",", '"', "\n", "\r\n", "0,1,2,3,a,b,c,d,e\n"]
    rows = [row | {"C2": "".join(rng.choices(pieces, k=rng.randrange(8)))} for row in table(400).to_pylist()]
    writer = csv.DictWriter(text, NAMES)
    writer.writeheader()
    writer.writerows(rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    found = read(write(tmp_path / name, [text.getvalue()], ""), ["data.block_mb=0.01"])
    assert_same_arrays(found, read(tmp_path / "rows.parquet"))


@pytest.mark.parametrize("seed", range(30))
def test_the_quick_splitter_agrees_with_python_or_declines(seed):
    rng = random.Random(seed)

    def number():
        return rng.choice(["", "0", "007", str(rng.randrange(-(10 ** rng.randrange(16)) + 1, 10 ** rng.randrange(16)))])

    rows = [["x" * rng.randrange(40), number(), number(), "é" * rng.randrange(3)] for _ in range(rng.randrange(1, 200))]
    ending = rng.choice(["\n", "\r\n"])

    def split():
        return split_simple(ending.join(map(",".join, rows)).encode(), ",", 4, {"b": 1, "c": 2}, {"a": 0, "d": 3})

    columns = split()
    for name, at in (("a", 0), ("d", 3)):
        columns[name].validate(full=True)
        assert columns[name].to_pylist() == [row[at].encode() for row in rows]
    for name, at in (("b", 1), ("c", 2)):
        np.testing.assert_array_equal(columns[name], [float(row[at] or "nan") for row in rows])
    rng.choice(rows)[1] = rng.choice(
        ["-", "1.5", "1e3", " 1", "1-", "12345678x", "1" * 17, "1,2", "1\r2", "\n", "/", ":"]
    )
    assert split() is None


@pytest.mark.parametrize("name", ["rows.tsv", "rows.tsv.gz"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2\t1\t1\t1\ta\tb\tc\td\te", "column label: '2' is not a binary label"),
        ("\t1\t1\t1\ta\tb\tc\td\te", "column label: an empty cell is not"),
        ("1\t1\t1,5\t1\ta\tb\tc\td\te", "column I2: '1,5' is not a finite number"),
        ("1\t1\t1\tinf\ta\tb\tc\td\te", "column I3: 'inf' is not a finite number"),
        ("1\t1\t1\t1\ta\tb", "column C3: the line ends after 6 of 9 cells"),
        ("1\t1\t1\t1\ta\tb\tc\td\te\tf", "column C5: the line has 10 cells"),
        ('1\t1\t1\t1\ta\tb\tc\td\t"e', "column C5: broken quoting"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(tmp_path, clean, name, row, message):
    path = write(tmp_path / name, [HEADER, "", *ROWS[:700], row, *ROWS[700:]], "\r\n")
    with pytest.raises(UserError) as error:
        read(path)
    assert f"{path}, line 703, {message}" in str(error.value)
    assert_same_arrays(read(path, ["data.max_bad_rows=1"]), clean)


def test_a_bad_parquet_row_is_named(tmp_path):
    labels = pa.array([None if row == 333 else 0 for row in range(400)])
    pq.write_table(table(400).set_column(0, "label", labels), tmp_path / "a.parquet", row_group_size=100)
    with pytest.raises(UserError, match=r"a\.parquet, row 334, column label"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no rows"),
        (HEADER.encode() + b"\n", "holds no rows"),
        ("\n".join(ROWS).encode("utf-16"), "not UTF-8"),
        (HEADER.replace("label", "lable").encode() + b"\n", "no column label. Did you mean lable?"),
        (HEADER.replace("C5", "C4").encode() + b"\n", "2 columns named C4"),
        (b"1;1;4.407;1;a;b;c;d;e\n", "column I2: the point in 4.407"),
        (b"".join(b"1\t1\t%b\t1\ta\tb\tc\td\te\n" % n for n in b"7 35 120 4.407".split()), "the point in 4.407"),
        (b"1\t2\t3\n", "line 1: expected a header"),
        (pa.compress("\n".join(ROWS).encode(), "gzip", asbytes=True)[:-500], "cannot be read"),
        (b"PAR1 and nothing more", "cannot be read as Parquet"),
        ("\n".join([*ROWS, "x" * 2**19]).encode(), "line 901: a row may be at most 256 KiB"),
    ],
    ids=range(11),
)
def test_unusable_files_are_refused(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "rows")


def test_folders_and_globs(tmp_path):
    for name in ("day=1/a.tsv", "day=2/b.tsv", "day=2/c.csv", "_SUCCESS", ".a.crc", "_tmp/d.tsv"):
        write(tmp_path / name, ROWS[:1])

    def names(pattern):
        return [file.location.name for file in find_files(f"{tmp_path}/{pattern}")]

    assert names("") == names("day=*") == ["a.tsv", "b.tsv", "c.csv"]
    assert names("*/*.tsv") == names("**/*.tsv") == ["a.tsv", "b.tsv"]
    with pytest.raises(UserError, match="does not exist. Did you mean day=2"):
        names("day=22")
    with pytest.raises(UserError, match="no data files"):
        names("*.parquet")


@pytest.mark.parametrize(("cell", "meaning"), [('""', ""), ('15"', '15"'), ('"a\nb"', "a\nb")])
def test_quotes_in_every_row_of_a_file_longer_than_the_look_ahead(tmp_path, cell, meaning):
    rows = [f"1,{number},2,3,a,b,c,d,{cell}" for number in range(14_000)]
    found = read(write(tmp_path / "rows.csv", ["\n".join(rows)], ""), ["features.dense.scale=none"])
    pq.write_table(pa.table({name: [meaning if name == "C5" else 1] for name in NAMES}), tmp_path / "one.parquet")
    assert found["dense"][:, 0].tolist() == list(range(14_000))
    assert set(found["ids"][:, 4]) == set(read(tmp_path / "one.parquet")["ids"][:, 4])


def test_real_files_as_people_saved_them(tmp_path, criteo):
    """Each against plain tab-separated lines that Python's csv module, or pyarrow, makes of it."""

    def encoded(path, purpose="train", **reading):
        task = load_config("criteo-light").build_task()
        data = DataConfig(**reading).expecting(list(task.inputs.encoder().columns))
        opened = Source([str(path)], task.inputs.encoder(purpose), data)
        pieces = [piece for group in opened.groups(0) for piece in read_group(group, 1)]
        Rejects([opened], 0).add(row for piece in pieces for row in piece.bad_rows)
        return concat_rows([piece.rows for piece in pieces])

    needs = {
        "trailing-tabs-stripped.txt": {"pad_short_rows": True},
        "day_11.parquet": {"columns": ["label", "I1..I13", "C1..C26"]},
    }
    files = sorted((criteo / "as-saved").iterdir())
    for path in files:
        if path.suffix == ".parquet":
            rows = [
                ["" if cell is None else str(cell) for cell in row.values()] for row in pq.read_table(path).to_pylist()
            ]
        else:
            text = pa.input_stream(path).read().decode().splitlines()
            rows = [row[-40:] for row in csv.reader(text[1:])] if "," in text[0] else [row.split("\t") for row in text]
        clean = write(tmp_path / "clean", ["\t".join(row + [""] * (40 - len(row))) for row in rows])
        purpose, setting = "predict" if path.name == "no-label.csv" else "train", needs.get(path.name, {})
        assert_same_arrays(encoded(path, purpose, **setting), encoded(clean, purpose))
        for key in setting:
            with pytest.raises(UserError, match=f"data.{key}="):
                encoded(path)
    assert len(files) == 7


def test_no_rows_are_passed_over_in_silence(tmp_path):
    rows = lines(5)
    with pytest.raises(UserError, match="line 4: the header has rows of data above it"):
        read(write(tmp_path / "sorted.tsv", [*rows[:3], "\t".join(NAMES), *rows[3:]]))
    write(tmp_path / "parts" / "a.tsv", rows).with_name("b.tsv").symlink_to("unmounted")
    with pytest.raises(UserError, match="b.tsv is a link to nothing"):
        read(tmp_path / "parts")
    pq.write_table(table(5).rename_columns([*NAMES[:-2], "other", NAMES[-2]]), tmp_path / "moved.parquet")
    with pytest.raises(UserError, match="no column C5"):
        read(tmp_path / "moved.parquet", {"data.columns": NAMES})
