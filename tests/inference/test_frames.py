"""Rows from Python: what a row gives never depends on the rows beside it."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

from rayrec import UserError
from rayrec.data.ids.spelling import id_text
from rayrec.inference.frames import wanted_columns

WANTED = {"user_id": "id", "C2": "id", "ad.id": "id"}


def ids(rows, name="user_id"):
    return id_text(wanted_columns(rows, WANTED)[name], name).to_pylist()


def test_a_key_that_is_left_out_is_missing():
    assert ids([{"C2": 1}]) == ids([{}]) == ids([{"C2": 1, "user_id": None}]) == [b""]
    assert ids([{"user_id": 1, "C27": 5}], "C2") == [b""]
    assert ids([{"User_ID": 1}, {"user_id": 2}, {"C2": 1}]) == [b"1", b"2", b""]


@pytest.mark.parametrize("row", [{"userId": 1, "C2": 1}, {"price": 1}, {"user_id": 1, "ad": 1}])
def test_a_key_that_may_be_misspelt_is_refused_alone_and_beside_others(row):
    for before in ([], [dict.fromkeys(WANTED, 1)]):
        with pytest.raises(UserError, match=rf"Row {len(before)} \(from 0\) has no column"):
            ids([*before, row])


def test_values_of_several_types_in_one_column():
    values = [1.5, True, 7, 2**70, "a", b"b", dt.date(2024, 3, 1), dt.datetime(2024, 3, 1, 9), np.float32(0.1), pd.NA]
    values += [float("nan"), None, pd.NaT]
    for first in values:
        for second in values:
            assert ids([{"user_id": first}, {"user_id": second}]) == ids([{"user_id": first}]) + ids(
                [{"user_id": second}]
            )
