"""Random typed tables, written as each tool writes them, give the same ids and scores."""

import csv
import datetime as dt
import json
import random
import unicodedata
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv as arrow_csv

import rayrec
from rayrec.cli import main
from tests.helpers import train

ROWS = 60
WORDS = ["caf\u00e9", "\u00c5ngstr\u00f6m", "hip hop", "NA", '9" pan', "men's", "a,b", "\u4e2d\u6587", "x\\y", "007"]
START = dt.datetime(2024, 3, 1)


def moment(rng):
    return START + dt.timedelta(hours=rng.choice([0, 0, 9, 24]), milliseconds=rng.choice([0, 0, 250]))


KINDS = {
    "flag": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "count": (pa.int64(), lambda rng: rng.randrange(-5, 5) * 10 ** rng.randrange(9)),
    "rate": (pa.float64(), lambda rng: float(f"{rng.randrange(-30, 30)}e{rng.randrange(-8, 8)}")),
    "narrow": (pa.float32(), lambda rng: float(f"{rng.randrange(1, 30)}e{rng.randrange(-6, 2)}")),
    "price": (pa.decimal128(38, 10), lambda rng: Decimal(rng.randrange(40)) / 4),
    "day": (pa.date32(), lambda rng: START.date() + dt.timedelta(rng.randrange(5))),
    "midnight": (pa.timestamp("ns"), lambda rng: START + dt.timedelta(rng.randrange(5))),
    "moment": (pa.timestamp("ms"), moment),
    "zoned": (pa.timestamp("us", "+05:30"), lambda rng: moment(rng).replace(tzinfo=dt.UTC)),
    "clock": (pa.time64("us"), lambda rng: moment(rng).time()),
    "word": (pa.string(), lambda rng: rng.choice(WORDS)),
    "key": (pa.uuid(), lambda rng: uuid.UUID(int=rng.randrange(9) * 3**77).bytes),
    "tags": (pa.list_(pa.string()), lambda rng: rng.sample(WORDS[:6], rng.randrange(4))),
    "seen": (
        pa.list_(pa.int64()),
        lambda rng: [rng.randrange(1, 10 ** rng.randint(1, 6)) for _ in range(rng.randrange(40))],
    ),
}
FIELDS = {name: {"ids": "vocabulary"} for name in KINDS} | {
    "tags": {"holds": "bag", "separator": "|", "rows": 100_003},
    "seen": {"holds": "history", "separator": ",", "max_length": 20, "rows": 100_003},
    "pair": {"cross": ["flag", "moment"]},
}


def random_table(seed):
    rng = random.Random(seed)
    columns = {"label": pa.array([rng.randrange(2) for _ in range(ROWS)])}
    for name, (kind, draw) in KINDS.items():
        columns[name] = pa.array([None if rng.random() < 0.15 else draw(rng) for _ in range(ROWS)], kind)
    return pa.table(columns)


def write_text(path, table, show, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = ([show(value) for value in row.values()] for row in table.to_pylist())
        csv.writer(file, **dialect).writerows([table.column_names, *rows])


def as_java(value, null, between):
    """As Spark and Hive print values."""
    if isinstance(value, list):
        return between.join(map(str, value)).join("[]") if between == ", " else "|".join(map(str, value))
    if isinstance(value, float) and value and not 1e-3 <= abs(value) < 1e7:
        return np.format_float_scientific(value, trim="0", exp_digits=1).replace("e+", "E").replace("e", "E")
    if isinstance(value, dt.datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return null if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def spark_csv(path, table):
    def cell(value):
        text = as_java(value, "", ", ")
        return text.replace("\\", "\\\\").replace('"', '\\"').join('""') if {",", '"'} & set(text) else text

    rows = [table.column_names, *([cell(value) for value in row.values()] for row in table.to_pylist())]
    path.write_text("".join(",".join(row) + "\n" for row in rows))


def hive_text(path, table):
    table = table.set_column(
        table.column_names.index("seen"),
        "seen",
        [[None if each is None else str(each) for each in table["seen"].to_pylist()]],
    )
    write_text(path, table, lambda value: as_java(value, "\\N", "|"), delimiter="\t")


def spreadsheet_csv(path, table):
    def show(value):
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, dt.date):
            return str(value).replace("-", "/", 2)
        if isinstance(value, list):
            return json.dumps(value)
        return "#N/A" if value is None else unicodedata.normalize("NFD", str(value)).replace(" ", "\u00a0")

    write_text(path, table, show)


def json_lines(path, table):
    rows = ({key: value for key, value in row.items() if value is not None} for row in table.to_pylist())
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))


def arrow_text(path, table):
    for name in ("key", "tags", "seen"):  # which Arrow's writer does not take
        cells = [None if cell is None else str(cell) for cell in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, [cells])
    arrow_csv.write_csv(table, path)


def frame_of(table):
    frame = table.drop_columns("key").to_pandas()
    return frame.assign(key=table["key"].to_pylist())


WRITERS = {
    "parquet": lambda path, table: pq.write_table(table, path),
    "pandas": lambda path, table: frame_of(table).to_csv(path, index=False),
    "python": lambda path, table: write_text(path, table, lambda value: value),
    "spark": spark_csv,
    "hive": hive_text,
    "spreadsheet": spreadsheet_csv,
    "arrow": arrow_text,
    "json": json_lines,
}


@pytest.mark.parametrize("seed", range(3))
def test_every_storage_trains_and_scores_alike(seed, tmp_path):
    table, digests = random_table(seed), {}
    settings = {"features.fields": FIELDS, "model": {"name": "dnn", "mlp": [8]}, "run.tensorboard": False}
    for name, write in WRITERS.items():
        write(tmp_path / name, table)
        digests[name] = train(settings, data__train=tmp_path / name, run__dir=tmp_path / f"run-{name}")["digest"]
    assert digests == dict.fromkeys(WRITERS, digests["parquet"])

    model = rayrec.load(tmp_path / "run-pandas")
    expected = model.predict(table)["score"].to_numpy()
    assert len(set(expected)) > 0.8 * ROWS
    rows = table.to_pylist()
    for given in (frame_of(table), table.to_pydict(), rows):
        np.testing.assert_array_equal(model.predict(given)["score"], expected)
    alone = [model.predict([{key: cell for key, cell in row.items() if cell is not None}])["score"][0] for row in rows]
    np.testing.assert_allclose([score.as_py() for score in alone], expected, rtol=1e-5)
    for name in WRITERS:
        with pytest.raises(SystemExit, match="0"):
            main(
                [
                    "predict",
                    *(str(tmp_path / each) for each in ("run-pandas", name)),
                    "-o",
                    str(tmp_path / "out.parquet"),
                ]
            )
        np.testing.assert_array_equal(pq.read_table(tmp_path / "out.parquet")["score"], expected, name)


def test_pandas_own_types_equal_their_text():
    from rayrec.data.ids.spelling import id_text

    frame = pd.DataFrame(
        {
            "period": pd.PeriodIndex(["2024-03", None], freq="M"),
            "interval": pd.IntervalIndex.from_tuples([(0, 5), (5, 9)]),
            "duration": pd.to_timedelta(["-1.5s", "2D"]),
            "half": np.float16([0.1, 3]),
            "binary": [b"ab", b"c\xc3\xa9"],
            "category": pd.Categorical([True, None]),
        }
    )
    text = list(csv.DictReader(frame.to_csv(index=False).splitlines()))
    for name, column in zip(frame, pa.table(frame).columns, strict=True):
        assert id_text(column, name) == id_text(pa.array([row[name] for row in text]), name), name
    assert id_text(pa.array([1, 0], pa.bool8()), "flag").to_pylist() == [b"true", b"false"]
