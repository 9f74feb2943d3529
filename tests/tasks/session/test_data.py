import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec import UserError
from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.preparation import run_here
from rayrec.data.rows import concat_rows
from rayrec.storage import Location
from rayrec.tasks.session.features import grouping
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from tests.helpers import write


def prepared(path, **overrides):
    settings = {"task": "session", "model.name": "srgnn", "data": {"train": path, "shuffle": False, "block_mb": 0.02}}
    config = load_config(settings, {key.replace("__", "."): value for key, value in overrides.items()})
    return prepare(Plan.of(config), run_here, Location.of(path.parent / "prepared"))


def encoded(plan, name="train"):
    return concat_rows([piece.rows for group in plan.sources[name].groups(0) for piece in read_group(group, 1)])


def as_lists(ragged):
    return [ragged[row : row + 1].values.tolist() for row in range(len(ragged))]


def examples(plan, name="train"):
    rows, ids = encoded(plan, name), [*plan.task.vocabulary.items.to_pylist(), None]
    pairs = zip(as_lists(rows["clicks"]), rows["target"], strict=True)
    return [(tuple(ids[item] for item in clicks), ids[target]) for clicks, target in pairs]


def prefixes(sessions):
    return [(tuple(session[:at]), session[at]) for session in sessions for at in range(1, len(session))]


def random_log(seed):
    """(session, item, day, order) in no order."""
    rng, clicks = random.Random(seed), []
    for session in range(400):
        day = rng.randrange(1, 20)
        for order in rng.sample(range(1000), rng.randrange(1, 7)):
            clicks.append((f"s{session}", str(int(300 * rng.random() ** 3)), day + (rng.random() < 0.1), order))
    return rng.sample(clicks, len(clicks))


def by_the_papers_rules(clicks, days):
    grouped = {}
    for session, item, day, _ in sorted(clicks, key=lambda click: click[3]):
        grouped.setdefault(session, []).append((item, day))
    sessions = [(max(day for _, day in each), [item for item, _ in each]) for each in grouped.values() if len(each) > 1]
    counts = Counter(item for _, items in sessions for item in items)
    sessions = [
        (day, kept) for day, items in sessions if len(kept := [each for each in items if counts[each] >= 5]) > 1
    ]
    cut = max(day for day, _ in sessions) - days
    train = [items for day, items in sessions if day < cut]
    known = {item for items in train for item in items}
    assert any(day == cut for day, _ in sessions)
    return train, [[item for item in items if item in known] for day, items in sessions if day >= cut]


LOGS = {
    "diginetica.csv": ("session_id;user_id;item_id;timeframe;eventdate", "{0};NA;{1};{3};2016-05-{2:02}"),
    "as downloaded.csv.gz": ("sessionId,userId,itemId,timeframe,eventdate", "{0},,{1},{3},2016-05-{2:02}"),
    "compact.txt": ("session item timeframe date", "{0} {1} {3} 201605{2:02}"),
    "spelt out.csv": ("session,item,timeframe,date", "{0},{1},{3},{2} May 2016"),
    "unix times.tsv": ("Timestamp\tItem\tSession\ttimeframe", "{4}000\t{1}.0\t{0}\t{3}"),
}


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("bucket_bytes", [2**28, 9000])
def test_a_log_is_prepared_as_in_the_paper_and_no_session_on_the_cut_is_lost(tmp_path, monkeypatch, name, bucket_bytes):
    monkeypatch.setattr(grouping, "BUCKET_BYTES", bucket_bytes)
    clicks, (header, line) = random_log(len(name)), LOGS[name]
    path = write(tmp_path / name, [header, *(line.format(*click, 1462060800 + 86400 * click[2]) for click in clicks)])
    plan, (train, valid) = prepared(path, data__valid="last:7d"), by_the_papers_rules(clicks, 7)
    assert Counter(examples(plan)) == Counter(prefixes(train))
    assert Counter(examples(plan, "valid")) == Counter(prefixes(valid))
    vocabulary = plan.task.vocabulary
    counted = dict(zip(vocabulary.items.to_pylist(), vocabulary.clicks, strict=True))
    assert counted == Counter(item for items in train for item in items)


def test_yoochoose_has_no_header_and_equal_times_keep_their_order(tmp_path):
    times = ["10:51:09.277", "10:54:00.000", "10:54:00.000", "10:50:00.000"]
    path = write(tmp_path / "clicks.dat", [f"1,2014-04-07T{time}Z,{9 - at},0" for at, time in enumerate(times)])
    assert examples(prepared(path, features__events__min_item_clicks=1)) == prefixes(["6987"])


def test_a_time_format_settles_day_and_month(tmp_path):
    path = write(tmp_path / "log.csv", ["session,item,time", "1,a,01/02/2016", "1,b,02/01/2016"])
    for layout, order in (("%d/%m/%Y", "ba"), ("%m/%d/%Y", "ab")):
        assert examples(prepared(path, features__events={"min_item_clicks": 1, "time_format": layout})) == prefixes(
            [order]
        )


def test_every_layout_of_sessions_gives_the_same_examples(tmp_path):
    sessions = [["3", "1", "3", "2"], ["7"], [], ["2", "1"]]
    pq.write_table(
        pa.table({"Items": [[int(item) for item in each] or None for each in sessions]}), tmp_path / "a.parquet"
    )
    paths = [
        tmp_path / "a.parquet",
        write(tmp_path / "spaces.txt", map(" ".join, sessions), "\r\n"),
        write(tmp_path / "commas.gz", map(", ".join, sessions)),
        write(tmp_path / "paddle.txt", [f"{','.join(clicks)}\t{target}" for clicks, target in prefixes(sessions)]),
    ]
    for path in paths:
        plan = prepared(path, data__valid=path, data__overlap="allow")
        assert examples(plan) == examples(plan, "valid") == prefixes(sessions)
        assert plan.task.vocabulary.items.to_pylist() == ["3", "1", "2"]


def test_the_last_tenth_of_a_file(tmp_path):
    sessions = [[str(number % 7), str(number % 5)] for number in range(3000)]
    plan = prepared(
        write(tmp_path / "sessions.txt", map(" ".join, sessions)), data__valid="last:10%", features__layout="sessions"
    )
    assert (examples(plan), examples(plan, "valid")) == (prefixes(sessions[:2700]), prefixes(sessions[2700:]))


def test_a_held_out_example_keeps_its_target_or_goes(tmp_path):
    plan = prepared(write(tmp_path / "a.txt", ["1,2\t3", "2,3\t1", "1,2\t9", "1,9\t2"]), data__valid="last:50%")
    assert examples(plan, "valid") == [(("1",), "2")]


def test_long_sessions_get_smaller_blocks(tmp_path):
    plan = prepared(write(tmp_path / "a.txt", [" ".join(map(str, range(100)))] * 200), data__block_mb=1)
    pieces = [piece for group in plan.sources["train"].groups(0) for piece in read_group(group, 1)]
    assert sum(piece.block_rows for piece in pieces) == 200 * 99
    assert max(sum(array.nbytes for array in piece.rows.values()) for piece in pieces) < 8 * 2**20


def test_unknown_items_and_long_sessions(tmp_path):
    valid = write(tmp_path / "valid.txt", ["x a x b", "a b c d a"])
    plan = prepared(write(tmp_path / "train.txt", ["a b c d"]), data__valid=valid, features__max_length=2)
    assert examples(plan, "valid") == [
        *[((), "a"), (("a",), None), (("a",), "b")],
        *[(("a",), "b"), (("a", "b"), "c"), (("b", "c"), "d"), (("c", "d"), "a")],
    ]


def test_a_causal_model_gets_every_target_once(tmp_path):
    rows = encoded(
        prepared(
            write(tmp_path / "a.txt", ["a b c d e f", "b a"]), model__name="causal_attention", features__max_length=3
        )
    )
    assert (as_lists(rows["clicks"]), as_lists(rows["targets"])) == ([[2, 3, 4], [0, 1], [1]], [[3, 4, 5], [1, 2], [0]])
    rows = encoded(
        prepared(write(tmp_path / "b.txt", ["a,b,c,d\te"]), model__name="causal_attention", features__max_length=3)
    )
    assert (as_lists(rows["clicks"]), as_lists(rows["targets"])) == ([[1, 2, 3]], [[-1, -1, 4]])


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (
            ["session,item,time", "1,2,2016-05-09", "1,3,05/06/2016"],
            {},
            "line 3, column time: '05/06/2016' is not a date",
        ),
        (["session,item,time", "1,,2016-05-09"], {}, "line 2, column item: an empty cell is no id"),
        (["session_id,item_id", "1,2", "1,3"], {}, "looks like a log"),
        (["uid sku ts", "1 2 3"], {}, "looks like a log"),
        (["7\t1,2,3"], {}, "nothing but items"),
        (["[1, 2, 3]"], {}, "nothing but items"),
        (["uid,sku,ts", *["1,2,3"] * 30], {}, "features.events.session"),
        (["session,item,time", *["1,2,2016-05-09"] * 9], {"data__valid": "last:7d"}, "leaves nothing to train on"),
        (["session,item,time", "1,2,5", "1,3,5"], {}, "min_item_clicks"),
        (["1 2"], {"data__valid": "last:week"}, "last:7d, last:10%"),
    ],
)
def test_mistakes(tmp_path, rows, overrides, message):
    with pytest.raises(UserError, match=message):
        prepared(write(tmp_path / "log.csv", rows), **overrides)
