import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rayrec.data.columns import times
from rayrec.data.columns.time_numbers import NumberReading

MOMENTS = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(0, 10**5, 300), "h")
SECONDS = ((MOMENTS - pd.Timestamp(0)) / pd.Timedelta(1, "s")).to_numpy()


@pytest.mark.parametrize("layout", ["%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("kind", [pa.binary(), pa.int64(), pa.float64()])
def test_digits_spell_the_same_time_in_any_part_of_a_column(layout, kind):
    column = pa.array(list(MOMENTS.strftime(layout))).cast(kind)
    np.testing.assert_array_equal(times.seconds(column), SECONDS)
    assert [times.seconds(column[at : at + 1])[0] for at in range(20)] == list(SECONDS[:20])
    with_gaps = pa.concat_arrays([column[:2], pa.nulls(5, kind)])
    np.testing.assert_array_equal(times.seconds(with_gaps), [*SECONDS[:2], *[np.nan] * 5])


@pytest.mark.parametrize(
    "layout",
    [
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S.%f UTC",
        "%Y-%m-%d %H:%M",
        "%Y-%m-%d %H:%M:%S +0000 UTC",
        "%Y-%m-%dT%H:%MZ[UTC]",
        "%Y/%m/%d %H:%M UTC",
        "%a, %d %b %Y %H:%M:%S GMT",
    ],
)
def test_times_as_text(layout):
    texts = list(MOMENTS.strftime(layout))
    np.testing.assert_array_equal(times.seconds(pa.array(texts, pa.binary())), SECONDS)
    np.testing.assert_array_equal(times.seconds(pa.array([*texts, b"\xff UTC"], pa.binary())), [*SECONDS, np.nan])


def test_digits_that_spell_no_time_are_no_time():
    wrong = [2023022900, 2024130100, 2024000100, 2024010000, 2024010124]
    assert np.isnan(times.seconds(pa.array([2024022923] * 100 + wrong))).tolist() == [False] * 100 + [True] * 5


@pytest.mark.parametrize("start", [14_102_100, 2_024_030_100])
def test_counters_and_unix_times_in_the_range_of_hours_stay_numbers(start):
    numbers = start + np.arange(0, 5000, 7)
    np.testing.assert_array_equal(times.seconds(pa.array(numbers)), numbers)


@pytest.mark.parametrize("layout", ["%y%m%d%H", "%Y%m%d%H"])
def test_a_cut_by_digits_holds_out_the_same_rows_however_it_is_written(layout):
    digits = np.array(MOMENTS.strftime(layout), np.int64)
    seconds = times.seconds(pa.array(digits))
    spellings = [str(digits[0]), MOMENTS[0].isoformat()]
    if layout.startswith("%Y"):
        spellings.append(pd.Timestamp(digits[0], unit="s").isoformat())  # as stored runs have it
    for text in spellings:
        np.testing.assert_array_equal(seconds >= times.cutoff_seconds(text), digits >= digits[0])


def test_a_cut_on_a_real_day_of_the_2030s_is_that_day():
    for day in pd.date_range("2033-01-01", "2036-12-31", freq="5D"):
        assert times.cutoff_seconds(str(day.date())) == day.timestamp()


def test_dates_in_text_are_not_read_again_as_digits():
    moment = pd.Timestamp(2024030108, unit="s")  # in 2034
    column = pa.array([moment.strftime("%Y/%m/%d %H:%M:%S")] * 20 + ["20240301"])
    assert times.seconds(column).tolist() == [2024030108] * 20 + [pd.Timestamp("2024-03-01").timestamp()]


def test_a_number_that_does_not_fit_the_reading_is_no_time():
    reading = NumberReading.of(np.array([14102100.0, 14102101.0]))
    assert np.isnan(reading.seconds(np.array([14102123.0, 14102124.0, 0.0]))).tolist() == [False, True, True]
