"""Which columns order a session, and which cells are items."""

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec import UserError
from tests.helpers import write
from tests.tasks.session.test_data import examples, prefixes, prepared

# In the order of the file. The session runs over midnight and over noon.
CLICKS = {
    "c": dt.datetime(2024, 3, 2, 9, 3),
    "d": dt.datetime(2024, 3, 2, 13, 0, 7),
    "b": dt.datetime(2024, 3, 2, 0, 1),
    "a": dt.datetime(2024, 3, 1, 23, 59),
}


def sessions_of(path, **overrides):
    return examples(prepared(path, features__events__min_item_clicks=1, **overrides))


def log(folder, header, cells):
    rows = [
        f"1,{item},{cells.format(t=t, unix=int(t.replace(tzinfo=dt.UTC).timestamp()))}" for item, t in CLICKS.items()
    ]
    return write(folder / "log.csv", [f"session_id,item_id,{header}", *rows])


@pytest.mark.parametrize(
    ("header", "cells", "settings"),
    [
        ("event_date,timestamp", "{t:%F},{t:%FT%T}", {}),
        ("date,event_time", "{t:%Y%m%d},{unix}000", {}),
        ("date,clicked_at,signup", "{t:%F},{t},2020-01-01 10:11:12", {}),
        ("date,time", "{t:%F},{t:%T}", {}),
        ("EventDate,Clock,,x,x", "{t:%F},{t:%I:%M:%S %p},,1,1", {}),
        ("date,hour,minute", "{t:%F},{t.hour},{t.minute}", {}),
        ("timestamp,ts_ms", "{t:%F},{unix}123", {}),
        ("date,timestamp,time", "{t:%F},{unix},{t.minute}", {}),
        ("eventdate,timestamp", "{t:%d/%m/%Y},{unix}", {"time_format": "%d/%m/%Y"}),
        ("eventdate,timestamp", "{t:%d/%m/%Y},{t:%d/%m/%Y %T}", {"time_format": "%d/%m/%Y %H:%M:%S"}),
        ("when,timestamp", "{t:%F},{t}", {"time": "when"}),
        ("date,start,end", "{t:%F},{t:%T},10:00", {"order": "start"}),
        ("date,start,end", "{t:%F},{t},2024-03-02 10:11:12", {"order": "start"}),
    ],
)
def test_the_finest_time_orders_a_session(tmp_path, header, cells, settings):
    overrides = {f"features__events__{key}": value for key, value in settings.items()}
    assert sessions_of(log(tmp_path, header, cells), **overrides) == prefixes(["abcd"])


@pytest.mark.parametrize("time", [list(CLICKS.values()), [each.time() for each in CLICKS.values()]])
def test_typed_dates_and_times(tmp_path, time):
    columns = {"session": [1] * 4, "item": list(CLICKS), "event_date": [t.date() for t in CLICKS.values()], "at": time}
    others = {"none": pa.nulls(4), "flag": [True] * 4, "kind": pa.array(["x"] * 4).dictionary_encode(), "v": [[1]] * 4}
    pq.write_table(pa.table(columns | others), tmp_path / "log.parquet")
    assert sessions_of(tmp_path / "log.parquet") == prefixes(["abcd"])


@pytest.mark.parametrize(
    ("header", "cells"), [("date,time", "{t:%F},{t:%H%M%S}"), ("date,start,end", "{t:%F},{t},2024-03-02 10:11:12")]
)
def test_an_unclear_order_is_refused_until_it_is_set(tmp_path, header, cells):
    with pytest.raises(UserError, match="column date holds only days.*features.events.order"):
        sessions_of(log(tmp_path, header, cells))
    assert sessions_of(tmp_path / "log.csv", features__events__time="date") == prefixes(["acdb"])


def test_the_choice_of_format_1(tmp_path):
    path = log(tmp_path, "event_date,timestamp", "{t:%F},{t}")
    assert sessions_of(path, features__events__finest_time=False) == prefixes(["acdb"])


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (["session_id,items", "901,11 12 13", "902,12 13"], {}),
        (["session_id,items", "901,11 12 13", "902,12 13"], {"features__layout": "sessions"}),
        (["Exported", "id,Seen,n", '901,"[11, 12, 13]",3', '902,"12,13",2'], {"features__items": "seen"}),
        (["items", "11,12,13", "12,13"], {}),
        (["901\t11 12 13", "902\t12 13"], {"data__columns": ["user", "items"]}),
        (["first,second,third", "11,12,13", "12,13"], {"features__layout": "sessions", "data__header": True}),
        (["1 11", "2 12", "1 12", "1 13", "2 13"], {"data__columns": ["session", "item"]}),
        (
            ["u,i", "1,11", "1,12", "1,13", "2,12", "2,13"],
            {"features__events__session": "u", "features__events__item": "i"},
        ),
    ],
)
def test_only_items_become_items(tmp_path, rows, settings):
    found = sessions_of(write(tmp_path / "a.csv", rows), **settings)
    assert sorted(found) == prefixes([["11", "12", "13"], ["12", "13"]])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([f"{row // 4} {row % 7}" for row in range(32)], {}, "have 2 cells.*data.columns"),
        ([f"{row // 3} {100 + row}" for row in range(6)], {}, "first cell of each line"),
        ([f"{row % 23} {row % 19} {row % 5}" for row in range(60)], {}, "have 3 cells"),
        (["1 101 1709280900", "2 102 1709280901"], {}, "cell 3 of each line seems to be a time"),
        ([f"{row} " + "3 " * (1 + row % 5) for row in range(30)], {}, "start with a user"),
        ([f"u{row} " + "a " * (1 + row % 5) for row in range(30)], {}, "start with a user"),
        (["901,11 12 13", "902,12"], {"features__layout": "sessions"}, "nothing but items.*features.items"),
        (["user,first,second", "a,b,c"], {"features__layout": "sessions"}, "line 1 looks like a header"),
        (["item1,item2", "1,2"], {"features__layout": "sessions"}, "line 1 looks like a header"),
        (["session,item,when", "1,2,2024-03-01"], {"features__layout": "events"}, "column when seems to hold times"),
    ],
)
def test_what_may_not_be_items_is_refused(tmp_path, rows, settings, message):
    with pytest.raises(UserError, match=message):
        sessions_of(write(tmp_path / "a.txt", rows), **settings)


@pytest.mark.parametrize("missing", ["\\N", "NULL", " "])
def test_a_click_without_a_session_or_an_item_is_a_bad_row(tmp_path, missing):
    path = write(tmp_path / "a.csv", ["session,item,time", "1,a,1", f"1,{missing},2", "1,b,3", *[f"{missing},a,4"] * 2])
    with pytest.raises(UserError, match="line 3, column item"):
        sessions_of(path)
    assert sessions_of(path, data__max_bad_rows=3) == prefixes(["ab"])


def test_days_as_a_spreadsheet_counts_them_do_not_win_over_a_time(tmp_path):
    path = log(tmp_path, "event_date,timestamp", "4535{t.day},4535{t.day}.{t:%H%M}")
    with pytest.raises(UserError, match="column event_date holds only days.*whether timestamp"):
        sessions_of(path)
    assert sessions_of(path, features__events__time="timestamp") == prefixes(["abcd"])


def test_a_log_without_times_holds_out_its_end(tmp_path):
    path, columns = write(tmp_path / "a.txt", ["1 a", "1 b", "2 b", "2 a"]), ["session", "item"]
    assert sessions_of(path, data__columns=columns, data__valid="last:7d") == prefixes(["ab", "ba"])
    assert sessions_of(path, data__columns=columns, data__valid="last:50%") == prefixes(["ab"])


def test_a_counter_keeps_its_order_where_a_whole_chunk_of_it_spells_hours(tmp_path):
    ticks = [14_102_098, 14_102_099, 14_102_100, 14_102_124]
    clicks = pa.table({"session_id": [1] * 4, "item_id": list("abcd"), "time": ticks})
    pq.write_table(clicks, tmp_path / "log.parquet", row_group_size=1)
    assert sessions_of(tmp_path / "log.parquet") == prefixes(["abcd"])
