"""Escaped quotes, and lines of nothing but separators."""

import csv
import io
import random

import pytest

from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats import text
from rayrec.data.formats.pipe import PipeReader
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import sample_table
from tests.helpers import lines, read, write

COLUMNS = {"a": "id", "b": "id"}


def as_spark(rows):
    def cell(value):
        if not value or set(value) & set(',"\r\n'):
            return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return value

    return "".join(",".join(map(cell, row)) + "\n" for row in rows)


def as_rfc(rows):
    csv.writer(written := io.StringIO()).writerows(rows)
    return written.getvalue()


def rows_of(reader, quickly=True):
    rows, bad_rows = [], []
    for chunk in (chunk for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split)):
        if (table := chunk.table() if quickly else None) is None:
            found = chunk.inspect()
            table, bad_rows = found.table, bad_rows + found.bad_rows
        rows += [[cell.decode() for cell in row.values()] for row in table.to_pylist()]
    return rows, [f"{row.column}: {row.reason}" for row in bad_rows]


def opened(path, content, columns=COLUMNS, **settings):
    (file,) = find_files(str(write(path, [content], "")))
    return open_reader(file, columns, DataConfig(block_mb=0.01, **settings))


def piped(content, columns=COLUMNS):
    fragments = (content.encode()[at : at + 700] for at in range(0, len(content), 700))
    return PipeReader(next(fragments), fragments, columns, DataConfig())


@pytest.mark.parametrize("writer", [as_spark, as_rfc])
@pytest.mark.parametrize("seed", range(6))
def test_either_escape_gives_the_cells_that_were_written(tmp_path, writer, seed):
    rng = random.Random(seed)
    fragments = ["a", "bc", "de", ",", '"', "\\", "\\"]
    if seed % 2:
        fragments += ["\n", "\r\n"]
    rows = [["".join(rng.choices(fragments, k=rng.randrange(least, 7))) for least in (0, 1)] for _ in range(400)]
    rows = [row for row in rows if "".join(row).strip()]
    content = writer([list(COLUMNS), *rows])
    for name, quickly in (("a.csv", True), ("a.csv", False), ("a.csv.gz", True)):
        assert rows_of(opened(tmp_path / name, content), quickly) == (rows, [])
    assert rows_of(piped(content)) == (rows, [])


@pytest.mark.parametrize("writer", [as_spark, as_rfc])
@pytest.mark.parametrize("cell", ['9" pan', '9"', 'x",y', "C:\\dir, old\\", '"a"\n' * 300 + "\\"])
def test_an_escape_that_first_occurs_late(tmp_path, monkeypatch, writer, cell):
    monkeypatch.setattr(text, "_ESCAPE_SEARCH_BYTES", [1000])
    rows = [*[["1", "x,y"]] * 500, ["2", cell], ["3", '"z" z'], *[["4", "x,y"]] * 200]
    assert rows_of(opened(tmp_path / "a.csv", writer([list(COLUMNS), *rows]))) == (rows, [])


def test_a_path_that_ends_in_a_backslash(tmp_path):
    content = 'a,b\n1,"C:\\dir\\"\n"\\\\host\\x","D:\\"\n'
    assert rows_of(opened(tmp_path / "a.csv", content)) == ([["1", "C:\\dir\\"], ["\\\\host\\x", "D:\\"]], [])


def test_a_cell_that_can_be_read_both_ways_needs_the_setting(tmp_path):
    path, content = tmp_path / "a.csv", 'a,b\n1,"x\\\\,y"\n'
    _, (complaint,) = rows_of(opened(path, content))
    assert complaint.startswith("b: ") and "data.escape=backslash" in complaint
    assert rows_of(opened(path, content, {"a": "id"})) == ([["1"]], [])
    assert rows_of(opened(path, content, escape="quote")) == ([["1", "x\\\\,y"]], [])
    assert rows_of(opened(path, content, escape="backslash")) == ([["1", "x\\,y"]], [])


def test_a_row_with_the_other_escape_is_a_bad_row(tmp_path):
    for usual, other in (('""', '\\"'), ('\\"', '""')):
        content = "a,b\n" + f'1,"9{usual} pan"\n' * 3 + f'2,"9{other} pan"\n'
        rows, (complaint,) = rows_of(opened(tmp_path / "a.csv", content))
        assert rows == [["1", '9" pan']] * 3
        assert "data.escape" in complaint


def test_escape_quote_reads_as_format_1_did(tmp_path):
    assert rows_of(opened(tmp_path / "a.csv", 'a,b\n1,"9\\" pan"\n', escape="quote")) == ([["1", '9\\ pan"']], [])


@pytest.mark.parametrize("blank", [",,", " , ,\t", '"","",""', ",", ",,,,"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_line_of_separators_is_no_row_but_one_with_an_unwanted_cell_is(tmp_path, blank, ending):
    content = ending.join(["a,b,c", "1,2,3", blank, ",,3", blank])
    expected = ([["1", "2"], ["", ""]], [])
    assert rows_of(opened(tmp_path / "a.csv", content)) == rows_of(piped(content)) == expected
    assert len(sample_table(find_files(str(tmp_path / "a.csv"))[0], DataConfig(), 10).table) == 2
    numbers = opened(tmp_path / "a.csv", content, {"a": "number"})
    assert [chunk.table() for chunk in numbers.chunks(0)] == [None]


def test_a_missing_value_in_a_file_of_one_column_is_a_row(tmp_path):
    for quickly in (True, False):
        assert rows_of(opened(tmp_path / "a.csv", 'a\n1\n""\n2\n', {"a": "id"}), quickly) == ([["1"], [""], ["2"]], [])


@pytest.mark.parametrize("label", ["label", "label>=1"])
def test_training_passes_over_a_line_of_separators(tmp_path, label):
    path = write(tmp_path / "a.tsv", [*lines(3), "\t" * 8])
    assert len(read(path, {"features.label": label})["label"]) == 3
