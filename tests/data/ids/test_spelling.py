"""The canonical spelling of single values, and the compiled scan that stands in for it."""

import random

import pyarrow as pa
import pytest

from rayrec import UserError
from rayrec.data.ids.canonical import NULL_WORDS, canonical_spelling, is_rounded
from rayrec.data.ids.spelling import id_text, value_text


def spelt(*cells, kind=None):
    return [cell.decode() for cell in id_text(pa.array(cells, kind), "user").to_pylist()]


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("", [*NULL_WORDS, " ", "\t\\N\r", "\u00a0"]),
        ("true", ["True", "TRUE", " true"]),
        ("7", ["7.0", "7.00", "7.", " 7\t", "7.0E0", "7e+00", "\u00a07"]),
        ("0", ["0.0", "-0.0", "0E-10", ".0"]),
        ("0.00002", ["2e-05", "2.0E-5", "2E-05", "0.000020", ".00002", "1.9999999494757503e-05"]),
        ("12345678", ["1.2345678E7", "1.2345678e+07"]),
        ("2024-03-01", ["2024/3/1", "01.03.2024", "2024-03-01 00:00:00", "2024-03-01T01:00:00.000+01:00"]),
        ("2024-03-01 09:30:00", ["2024-03-01T09:30:00.000Z", "2024-03-01 9:30", "2024-03-01 09:30:00 UTC"]),
        ("2024-03-01 09:30:00.000000001", ["2024-03-01 04:30:00.000000001-0500"]),
        ("09:30:00", ["9:30:00", "09:30:00.000000"]),
        ("caf\u00e9 noir", ["cafe\u0301 noir", "caf\u00e9\u00a0noir", "b'caf\\xc3\\xa9 noir'"]),
    ],
)
def test_the_spellings_of_one_value(expected, spellings):
    assert spelt(expected, *spellings) == [expected] * (1 + len(spellings))


def test_real_codes_stay_as_they_are():
    codes = ["NA", "Null", "Nan", "none", "007", "+7", "-0", "1e5", "12e45678", "1.2.0", "10.0.0.10", "2024-13-45"]
    codes += ["3/1/2024", "a.0", "A", "a", "a  b", "1234567890.1234567891", "-", ".", "16:9", "b'", "t", "f"]
    assert spelt(*codes) == codes


def test_bytes_that_are_not_utf8_stay_apart():
    cells = [b"caf\xe9", b"caf\xe8", b"\xff"]
    assert id_text(pa.array(cells), "user").to_pylist() == cells


@pytest.mark.parametrize("cell", ["4.2e+18", "4.2E18", "-1e+16", "9007199254740994.0", "1.23457E+11"])
def test_rounded_ids_in_text_are_refused_with_their_row(cell):
    problems = []
    id_text(pa.array(["1", cell]), "user", problems=problems)
    assert [(row, column, "features.spelling" in reason) for row, column, reason in problems] == [(1, "user", True)]
    with pytest.raises(UserError, match="rounded"):
        spelt(cell)
    assert id_text(pa.array([cell]), "user", "verbatim").to_pylist() == [cell.encode()]


def test_a_transform_gets_one_spelling_with_the_time_as_it_was():
    cells = pa.array(["2024-03-01T00:00:00.000+0200", "2024-03-01T00:00:00Z", "True", "4.2e+18"])
    expected = [b"2024-03-01 00:00:00+02:00", b"2024-03-01 00:00:00", b"true", b"4200000000000000000"]
    assert value_text(cells, "hour", "canonical").to_pylist() == expected


def test_the_compiled_scan_equals_the_definition():
    rng = random.Random(0)
    pieces = [
        *"0000011579..--+eE:/ \tTZb'\"",
        "2024",
        "03",
        "00",
        "days",
        "\r\n",
        "\u0301",
        "\u00e9",
        "\u00a0",
        "\u3000",
    ]
    pieces += [
        "\u4e2d",
        "\u0438",
        "\u0306",
        "True",
        "null",
        "NaN",
        "\\N",
        "x",
        "0.10000000149011612",
        "9007199254740993",
    ]
    pieces += ["2024-03-01", "01.03.2024", "10:00:00", "1 days ", "\x1f"]
    cells = ["".join(rng.choices(pieces, k=rng.randint(0, 5))).encode() for _ in range(40_000)]
    for size in (1, 7, len(cells)):  # the scan skips the checks that a whole column rules out
        for start in range(0, min(len(cells), 3000 * size), size):
            some, problems = cells[start : start + size], []
            found = id_text(pa.array([b"sliced off", *some])[1:], "user", problems=problems).to_pylist()
            assert found == list(map(canonical_spelling, some))
            assert [problem.row for problem in problems] == [at for at, cell in enumerate(some) if is_rounded(cell)]
    spellings = list(map(canonical_spelling, cells))
    assert list(map(canonical_spelling, spellings)) == spellings
