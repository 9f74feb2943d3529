"""`data.where`, against SQLite."""

import datetime
import json
import random
import sqlite3
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import first_rows
from rayrec.data.where.evaluation import evaluate
from rayrec.data.where.syntax import parse
from rayrec.errors import UserError
from tests.helpers import NAMES, SMALL, assert_same_arrays, read, source, table, train

VALUES = {
    "n": [-1, 0, 2, 10, 2**53, 2**53 + 1],
    "x": [-0.5, 0.1, 2.0, 10.0],
    "country": ["DE", "NA", "XX", "it's", "é"],
    "day": ["2026-03-01", "2026-03-02", "2026-12-31"],
}


def random_condition(draw, depth=0):
    if depth < 3 and draw.random() < 0.55:
        first, second = random_condition(draw, depth + 1), random_condition(draw, depth + 1)
        return draw.choice(
            [f"{first} and {second}", f"{first} OR {second}", f"not ({first})", f"({first}) and {second}"]
        )
    name = draw.choice(list(VALUES))
    a, b = (
        f"'{v.replace(chr(39), chr(39) * 2)}'" if isinstance(v, str) else v for v in draw.choices(VALUES[name], k=2)
    )
    operator, negation = draw.choice(["=", "!=", "<>", "<", "<=", ">", ">="]), draw.choice(["", "not"])
    tests = [f"{name} {operator} {a}", f'{a} {operator} "{name}"', f"{name} {negation} in ({a}, {b})"]
    return draw.choice([*tests, f"{name} is {negation} null", f"{name} {negation} between {a} and {b}"])


def kept_ids(path, where):
    tables = [
        first_rows(open_reader(file, {"id": "extra"}, DataConfig(where=where)), 10**6) for file in find_files(str(path))
    ]
    return sorted(int(cell) for rows in tables if len(rows) for cell in rows["id"].to_pylist())


def test_every_format_keeps_the_rows_that_sqlite_does(tmp_path):
    draw = random.Random(0)
    rows = [{"id": i} | {name: draw.choice([*values, None]) for name, values in VALUES.items()} for i in range(60)]
    rows.sort(key=lambda row: (row["n"] or 0, row["country"] or ""))
    plain = pa.Table.from_pylist(rows)
    csv.write_csv(plain, tmp_path / "a.csv")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    typed = plain.cast(pa.schema({"id": "int64", "n": "int64", "x": "float32", "country": "string", "day": "date32"}))
    pq.write_table(typed, tmp_path / "a.parquet", row_group_size=3)
    pq.write_to_dataset(typed, tmp_path / "hive", partition_cols=["day"])
    database = sqlite3.connect(":memory:")
    database.execute("create table t (id, n, x, country, day)")
    database.executemany("insert into t values (:id, :n, :x, :country, :day)", rows)
    for where in (random_condition(draw) for _ in range(40)):
        expected = [found for (found,) in database.execute(f"select id from t where {where} order by id")]
        for name in ("a.csv", "a.jsonl", "a.parquet", "hive"):
            assert kept_ids(tmp_path / name, where) == expected, (name, where)


NOON = datetime.datetime(2026, 3, 9, 12)


@pytest.mark.parametrize(
    ("where", "columns"),
    [
        ("c", [[True, False, None], ["true", "False", ""], [2, 0, None]]),
        ("c = true", [[True, False, None], ["1", "0", r"\N"]]),
        ("c and c = true", [["t", "f", ""], ["Yes", "No", ""]]),
        (
            "c >= '2026-03-09 12:00:00 UTC'",
            [[NOON, NOON.replace(hour=11), None], ["2026-03-09T12", "2026-03-09T11", ""]],
        ),
        ("c = '2026-03-09 14:00 +02:00'", [[NOON, NOON.replace(hour=14), None], [2026030912, 2026030914, None]]),
        ("c != ''", [["a", "", None]]),
        ("not c = ''", [["a", "", None]]),
        ("c = '7'", [[7, 8, None], [7.0, 7.5, float("nan")], ["7", "07", ""]]),
        ("c = 0.1", [[Decimal("0.10"), Decimal("0.20"), None], ["1e-1", "1", "NA"], [[0.1], [0.2], []]]),
        ("c > date '2026-03-09'", [[NOON, NOON.replace(hour=0), None], ["2026-03-09T03:00+02:00", "2026-03-08", ""]]),
        ("c >= 2026-03-09", [[20260309, 20260308, None], [1773057600_000, 1772057600_000, None]]),
    ],
)
def test_the_constant_decides_how_a_column_is_read(where, columns):
    for column in columns:
        is_kept, problems = evaluate(parse(where), {"c": pa.array(column)})
        assert (is_kept.tolist(), problems) == ([True, False, False], []), column


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("day >", "at its end: expected a number"),
        ('country != "XX"', r'character 12 \("XX"\): expected .* single quotes'),
        ("a = null", "is null"),
        ("a = 'x", "not closed"),
        ("a in (1, 'x')", "mixes"),
        ("day = '2026-13-01'", "no date"),
        ("a = 1 && b = 2", "character 7"),
        ("len(a) > 1", "expected one of"),
        ("(" * 5000 + "a" + ")" * 5000, "more than 32 deep"),
        ("not " * 5000 + "a", "more than 32 deep"),
        (" or ".join(["a = 1"] * 300), "more than 256 tests"),
        ("a = '" + "x" * 10**6 + "'", "longer than"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_refused_with_their_place(where, message):
    with pytest.raises(UserError, match=message):
        parse(where)


@pytest.mark.parametrize(
    ("where", "cell", "advice"),
    [
        ("c >= '20260309'", NOON.date(), "Write a date"),
        ("c >= '2026/03/09'", NOON, "Write a date"),
        ("c >= 20260309", NOON, "Write a date"),
        ("c > '9'", 10, "without quotes"),
        ("c > 5", datetime.timedelta(seconds=9), "number of seconds"),
        ("c > '2026-03-09'", NOON.time(), "time of day"),
    ],
)
def test_a_constant_that_cannot_be_meant_for_a_typed_column_is_refused(tmp_path, where, cell, advice):
    pq.write_table(pa.table({"id": [1], "c": [cell]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=advice):
        kept_ids(tmp_path / "a.parquet", where)


def test_whether_a_number_is_a_time_does_not_depend_on_the_rows_beside_it():
    condition = parse("c >= '2026-03-09'")
    numbers = [20260310, 20260308, 1773057600, 1772057600, 2026030912, 2026039999]
    for rows in ([0, 1, 2, 3, 4], [0, 2, 2, 2], [4, 3, 3, 3], [2, 0, 0, 0]):
        is_kept, problems = evaluate(condition, {"c": pa.array(numbers).take(rows)})
        assert (is_kept.tolist(), problems) == ([row % 2 == 0 for row in rows], [])
    assert len(evaluate(condition, {"c": pa.array(numbers[5:] * 3)})[1]) == 3


def test_members_and_quoted_names(tmp_path):
    rows = [{"id": 1, "user": {"home land": "DE"}, "or": 1}, {"id": 2, "user": None, "or": 1}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in ("a.parquet", "a.jsonl"):
        assert kept_ids(tmp_path / name, """User."home land" = 'DE' and `or` = 1""") == [1]
        with pytest.raises(UserError, match=r"^data\.where: .* has no column user\.land"):
            kept_ids(tmp_path / name, "user.land = 'DE'")


def test_partitions_and_row_groups_that_are_ruled_out_are_not_read(tmp_path):
    rows = table(400).append_column("hour", pa.array([row // 100 for row in range(400)]))
    for day in (2, 10):
        (tmp_path / f"logs/day={day}").mkdir(parents=True)
        pq.write_table(rows, tmp_path / f"logs/day={day}/a.parquet", row_group_size=100)
    (tmp_path / "logs/day=1").mkdir()
    (tmp_path / "logs/day=1/a.parquet").write_bytes(b"PAR1 damaged")
    opened = source(tmp_path / "logs", {"data.where": "day > 2 or (day = 2 and hour in (1, 2))"})
    assert [list(map(bool, reader.split_sizes())) for reader in opened.readers] == [
        [True] * 4,
        [False, True, True, False],
    ]
    with pytest.raises(UserError, match=r"day=2 \(where day > 10\) holds no rows"):
        source(tmp_path / "logs/day=2", {"data.where": "day > 10"})


def test_a_column_in_the_file_counts_before_a_folder_of_its_name(tmp_path):
    (tmp_path / "day=1").mkdir()
    pq.write_table(table(4).append_column("day", pa.array([1, 2, 2, 3])), tmp_path / "day=1/a.parquet")
    assert len(read(tmp_path, {"data.where": "day = 2"})["label"]) == 2


def test_rows_keep_their_lines_and_only_kept_ones_can_be_bad(tmp_path):
    cells = ",1,1,1,a,a,a,a,a"
    lines = [",".join([*NAMES, "age"]), f"oops{cells},3", f"1{cells},30", f"0{cells},old", f"oops{cells},40"]
    (tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
    with pytest.raises(UserError, match="line 4, column age: 'old' is no number, which data.where needs"):
        read(tmp_path / "a.csv", {"data.where": "age > 18"})
    with pytest.raises(UserError, match="line 5, column label"):
        read(tmp_path / "a.csv", {"data.where": "age != 'old' and age > 18"})


def test_a_run_trains_validates_and_tests_on_the_kept_rows(tmp_path):
    rows = table(900).append_column("day", pa.array([0] * 400 + [1, 0] * 250))
    csv.write_csv(rows, tmp_path / "all.csv")
    csv.write_csv(rows.filter(pa.compute.equal(rows["day"], 1)), tmp_path / "kept.csv")
    assert_same_arrays(read(tmp_path / "all.csv", {"data.where": "day = 1"}), read(tmp_path / "kept.csv"))
    results = []
    for name, where in (("all", "day = 1"), ("kept", None)):
        inputs = dict.fromkeys(["data.train", "data.valid", "data.test"], str(tmp_path / f"{name}.csv"))
        settings = SMALL | inputs | {"data.overlap": "allow", "data.shuffle": False}
        results.append(train(settings, data__where=where, run__dir=tmp_path / name))
    for key in ("digest", "metrics", "test_metrics"):
        assert results[0][key] == pytest.approx(results[1][key])
