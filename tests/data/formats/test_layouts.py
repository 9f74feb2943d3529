"""Rare separators, headers made of numbers, and columns that were added on a later day."""

import json
import random

import pytest

from rayrec import UserError
from rayrec.config.loading import load_config
from rayrec.data.config import DataConfig
from tests.data.formats.test_formats import NAMELESS, sample, saved, stored_rows
from tests.data.formats.test_sparse_text import inspected
from tests.helpers import assert_same_arrays, lines, read, table, write
from tests.writers import WRITERS

MOVIES = [
    (b"1", b"First Story (1995)", b"Animation|Children's|Comedy"),
    (b"2", b"Wars: Episode IV, The (1977)", b"Action"),
    (b"3", b"Mis\xe9rables, Les (1995)", b"Drama|Musical"),
    (b"4", b'"Great" Cats (1998)', b""),
]
MOVIE_COLUMNS = {"movie": "id", "title": "id", "genres": "ids"}


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_double_colons_are_recognised_among_bars_commas_and_spaces(tmp_path, header, ending):
    rows = [tuple(map(str.encode, MOVIE_COLUMNS))] * header + MOVIES
    path = saved(tmp_path, b"".join(b"::".join(row) + ending for row in rows))
    expected = [dict(zip(MOVIE_COLUMNS, row, strict=True)) for row in MOVIES]
    assert stored_rows(path, MOVIE_COLUMNS) == expected
    assert inspected(path, MOVIE_COLUMNS) == (expected, {})
    assert (sample(path).separator, sample(path).header) == ("::", header)


@pytest.mark.parametrize(
    ("separator", "setting"), [("::", None), ("::", "::"), ("\x01", None), ("\x01", r"\001"), ("|~|", "|~|")]
)
def test_a_rare_separator_gives_the_rows_of_a_tab(tmp_path, separator, setting):
    overrides = ["data.block_mb=0.1", f"data.separator={json.dumps(setting)}"]
    rare = read(write(tmp_path / "a", lines(300, separator=separator)), overrides)
    assert_same_arrays(rare, read(write(tmp_path / "b", lines(300))))


def test_both_parsers_split_at_double_colons_as_python_does(tmp_path):
    rng = random.Random(0)
    rows = ["a::b::c"] + ["::".join("".join(rng.choices('xy:"\x1f,', k=3)) for _ in range(3)) for _ in range(300)]
    found, bad_rows = inspected(write(tmp_path / "a", rows), dict.fromkeys("abc", "id"))
    cells = [row.encode().split(b"::") for row in rows[1:]]
    assert [list(row.values()) for row in found] == [row[:3] for row in cells if not b"".join(row[3:]).strip(b"\x1f")]
    assert all(len(rows[line - 1].split("::")) > 3 for line in bad_rows)
    simple = [row for row in rows if "\x1f" not in row and len(row.split("::")) == 3]
    quick = stored_rows(write(tmp_path / "b", simple), dict.fromkeys("abc", "id"))
    assert [list(row.values()) for row in quick] == [row.encode().split(b"::") for row in simple[1:]]


@pytest.mark.parametrize("separator", ["::", "\x01"])
def test_a_short_line_is_named_by_its_line_and_column(tmp_path, separator):
    rows = [separator.join([str(row), "a:b", "c"][: 2 if row == 1500 else 3]) for row in range(1, 2000)]
    _, bad_rows = inspected(write(tmp_path / "a", rows), MOVIE_COLUMNS, block_mb=0.1)
    assert {line: (row.column, row.text) for line, row in bad_rows.items()} == {1500: ("genres", rows[1499])}


@pytest.mark.parametrize("cell", ["std::map", "a\x01b"])
def test_a_rare_separator_within_cells_does_not_displace_a_tab(tmp_path, cell):
    path = write(tmp_path / "a", ["movie\ttitle\tgenres", *[f"{row}\t{cell}\tc" for row in range(5)]])
    assert sample(path).separator == "\t"
    path = write(tmp_path / "b", [f"{row}\t{cell}\tc" for row in range(5)])
    assert [row["title"] for row in stored_rows(path, MOVIE_COLUMNS)] == [cell.encode()] * 5


@pytest.mark.parametrize(
    ("first", "is_header"),
    [
        ("click,301,302", True),
        ("click,0,1", True),
        ("click,2024-01-01,0.5", True),
        ("1,age,302", False),
        ("1,NA,302", False),
        ("1,abcdef,302", False),
        ("1,301,302", False),
    ],
)
def test_a_header_may_hold_numbers(tmp_path, first, is_header):
    found = sample(write(tmp_path / "a", [first, *(f"{row % 2},{row},{row % 3}" for row in range(12))]))
    assert (found.header, len(found.table)) == (is_header, 12 if is_header else 13)


def test_a_header_of_numbers_that_lacks_a_column_is_not_read_by_position(tmp_path):
    with pytest.raises(UserError, match="has no column 303"):
        stored_rows(write(tmp_path / "a", ["click,301,302", "1,2,3"]), {"click": "label", "303": "id", "301": "id"})


@pytest.mark.parametrize("kind", [*WRITERS, "header", "no header"])
def test_a_column_added_later_is_empty_if_it_is_optional(tmp_path, kind):
    names = table(1).column_names
    rows = table(40).drop_columns(names[-1]).to_pylist()
    old_lines = [line.rpartition("\t")[0] for line in lines(40)]
    settings = []
    if kind in WRITERS:
        rows = [{name: row[name] for name in [*names[1:-1], "label"]} for row in rows]
        path = saved(tmp_path, WRITERS[kind](rows))
        if kind in NAMELESS:
            settings = [f"data.columns={json.dumps([*rows[0], names[-1]])}", f"data.format={kind}"]
    elif kind == "header":
        path = write(tmp_path / "a", ["\t".join(names[:-1]), *old_lines])
    else:
        path = write(tmp_path / "a", old_lines)
        settings = [f"data.columns={json.dumps(names)}"]
    with pytest.raises(UserError, match=r"data\.optional_columns"):
        read(path, settings)
    expected = read(write(tmp_path / "b", [f"{line}\t" for line in old_lines]))
    assert_same_arrays(read(path, [*settings, f"data.optional_columns={names[-1]}"]), expected)


def test_a_header_is_found_although_most_columns_are_absent(tmp_path):
    path = write(tmp_path / "a", ["other,user", "1,2"])
    kinds = dict.fromkeys(["user", "a", "b", "c"], "id")
    expected = [{"user": b"2", "a": None, "b": None, "c": None}]
    assert stored_rows(path, kinds, optional_columns=["a", "b", "c"]) == expected
    assert inspected(path, kinds, optional_columns=["a", "b", "c"]) == (expected, {})


def test_rows_to_score_that_may_lack_the_label_or_the_last_column_are_refused(tmp_path):
    settings = {"columns": ["label", "user", "item", "device"], "optional_columns": ["device"]}
    kinds = dict.fromkeys(["user", "item", "device"], "id")
    with pytest.raises(UserError, match=r"\[label,user,item\] or \[user,item,device\]"):
        stored_rows(write(tmp_path / "a", ["1,2,3"]), kinds, **settings)
    assert stored_rows(write(tmp_path / "b", ["2,3"]), kinds, **settings) == [
        {"user": b"2", "item": b"3", "device": None}
    ]


def test_a_header_of_numbers_is_found_between_a_title_and_totals(tmp_path):
    rows = ["Report,,", "click,301,302", *(f"{row % 2},{row},{row % 3}" for row in range(12)), "Total,66,12"]
    assert sample(write(tmp_path / "a", rows)).table.column_names == ["click", "301", "302"]


def scored_cells(path, features, keep=(), **data):
    """The first row of a file as `predict` reads it."""
    config = load_config({"features": features | {"dense": {"columns": ["price"]}, "sparse": {"columns": ["tag"]}}})
    inputs = config.build_task().inputs
    source = inputs.open_for_scoring([str(path)], DataConfig(**data), "predict", keep, None).source
    row = next(source.readers[0].chunks(0)).inspect().table.to_pylist()[0]
    return float(row["price"]), row["tag"]


@pytest.mark.parametrize("label", [{"label": "y", "objective": "regression"}, {"label": "y>=4"}])
def test_a_label_of_any_value_is_not_scored_as_the_first_feature(tmp_path, label):
    path = saved(tmp_path, b"4.5,7,\n3,8,\n")
    with pytest.raises(UserError, match=r"add --keep y\. If not, set data\.columns=\[price,tag\]"):
        scored_cells(path, label)
    assert scored_cells(path, label, keep=["y"]) == (7, b"")
    assert scored_cells(path, label, columns=["price", "tag"]) == (4.5, b"7")
    assert scored_cells(saved(tmp_path, b"4.5,7\n3,8\n"), label) == (4.5, b"7")


def test_yes_and_no_are_known_as_the_label_of_a_file_without_a_header(tmp_path):
    assert scored_cells(saved(tmp_path, b"yes,7,\nno,8,\n"), {"label": "y"}) == (7, b"")
