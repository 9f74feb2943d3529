"""The canonical spelling of one value. This is the definition: `scanning.py` only finds the cells that need it.

Stored models depend on these rules, and docs/features.md lists them. A change needs a new stored format.
"""

import ast
import re
import unicodedata
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np

NULL_WORDS = ("\\N", "NULL", "null", "None", "NaN", "nan", "NaT", "<NA>", "#N/A", "N/A", "n/a")
"""How databases, pandas and spreadsheets write a missing value. `NA` is not among them: it is also Namibia."""
WIDENED_DIGITS = range(9, 18)
"""How many significant digits a float32 can show once it has been printed as a float64."""

_LARGEST_EXACT_FLOAT = 2**53
_PLAIN_SPACES = str.maketrans(dict.fromkeys("\u00a0\u2007\u202f", " "))
_DECIMAL = re.compile(r"(-?)(?=\.?\d)(\d*)\.(\d*)", re.ASCII)
# One digit before the point, and a sign or a point: hexadecimal ids such as 12e45678 are no numbers.
_SCIENTIFIC = re.compile(r"-?\d(?:(?:\.\d+)?[eE][+-]|\.\d+[eE])\d{1,3}", re.ASCII)
_SPREADSHEET_ROUNDED = re.compile(r"-?\d(\.\d{1,5})?E\+1[1-5]", re.ASCII)
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?"
_ZONE = r" ?(?:Z|UTC|(?P<sign>[+-])(?P<zone_hours>\d\d)(?::?(?P<zone_minutes>\d\d))?)"
_TIMESTAMPS = [
    re.compile(rf"{date}(?:[ T]{_CLOCK}(?:{_ZONE})?)?", re.ASCII)
    for date in (
        r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)",
        r"(?P<year>\d{4})/(?P<month>\d\d?)/(?P<day>\d\d?)",
        r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d{4})",
    )
]
_TIME_OF_DAY = re.compile(r"(\d\d?)(:\d\d:\d\d)(\.\d+)?", re.ASCII)
_DURATION = re.compile(r"(-?\d+ days) \+?(\d\d:\d\d:\d\d)(\.\d+)?", re.ASCII)
_BYTES_LITERAL = re.compile(r"""b'(?:[^'\\]|\\[\\'trn]|\\x[\da-f]{2})*+'|b"(?:[^"\\]|\\[\\trn]|\\x[\da-f]{2})*+\"""")


def canonical_spelling(cell: bytes, as_id: bool = True) -> bytes:
    """The one spelling of the value that `cell` stands for. A missing value is empty.

    Without `as_id`, a timestamp keeps its own zone and its time of day, which a user's transform may want.
    """
    # Bytes that are not UTF-8 pass through unchanged.
    text = unicodedata.normalize("NFC", cell.decode(errors="surrogateescape"))
    text = text.translate(_PLAIN_SPACES).strip().replace("\r\n", "\n")
    if text in NULL_WORDS:
        return b""
    if text.isascii():
        if text.lower() in ("true", "false"):
            return text.lower().encode()
        if text.isprintable() and _BYTES_LITERAL.fullmatch(text):  # as pandas writes a binary column to CSV
            return canonical_spelling(ast.literal_eval(text), as_id)
        text = _number(text) or _timestamp(text, as_id) or _time_or_duration(text) or text
    return text.encode(errors="surrogateescape")


def is_rounded(cell: bytes) -> bool:
    """Whether `cell` is a large whole number that has lost digits on its way through a float or a spreadsheet."""
    text = cell.decode(errors="replace").strip()
    if _SCIENTIFIC.fullmatch(text):
        return abs(Decimal(text)) > _LARGEST_EXACT_FLOAT or bool(_SPREADSHEET_ROUNDED.fullmatch(text))
    # Python prints floats below 1e16 without an exponent.
    return bool(re.fullmatch(r"-?\d{16}\.0", text, re.ASCII)) and abs(Decimal(text)) > _LARGEST_EXACT_FLOAT


def _number(text: str) -> str | None:
    """A number with a point or an exponent, in plain digits and without zeros at the end of its fraction."""
    if _SCIENTIFIC.fullmatch(text):
        text = f"{Decimal(text):f}"
        text = text if "." in text else f"{text}."
    if not (match := _DECIMAL.fullmatch(text)):
        return None
    sign = match[1]
    whole = match[2] or "0"
    fraction = match[3].rstrip("0")
    if not fraction:
        return whole if whole == "0" else sign + whole
    text = f"{sign}{whole}.{fraction}"
    if len((whole + fraction).lstrip("0")) in WIDENED_DIGITS:
        value = float(text)
        if float(narrow := np.float32(value)) == value and value % 1:  # 0.10000000149011612 is the float32 0.1
            return np.format_float_positional(narrow, trim="-")
    return text


def _timestamp(text: str, as_id: bool) -> str | None:
    """A date, or a date with a time, as in `2016-05-09 14:30:00.25`. As an id it is in UTC, and midnight is a date."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _TIMESTAMPS)), None)
    if match is None:
        return None
    year, month, day, hour, minute, second, zone_hours, zone_minutes = (
        int(match[name] or 0)
        for name in ("year", "month", "day", "hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    fraction = _trimmed(match["fraction"])
    offset = timedelta(hours=zone_hours, minutes=zone_minutes)
    with suppress(ValueError, OverflowError):  # no such day
        moment = datetime(year, month, day, hour, minute, second)
        if match["hour"] is None:
            return moment.date().isoformat()
        if as_id:
            moment = moment + offset if match["sign"] == "-" else moment - offset
            return f"{moment.isoformat(' ')}{fraction}".removesuffix(" 00:00:00")
        zone = f"{match['sign']}{zone_hours:02}:{zone_minutes:02}" if offset else ""
        return f"{moment.isoformat(' ')}{fraction}{zone}"
    return None


def _time_or_duration(text: str) -> str | None:
    """A time of day as in `09:30:00`, or a duration as in `2 days 09:30:00`. None for other text."""
    if match := _TIME_OF_DAY.fullmatch(text):
        return f"{match[1]:0>2}{match[2]}{_trimmed(match[3])}"
    if match := _DURATION.fullmatch(text):
        return f"{match[1]} {match[2]}{_trimmed(match[3])}".removesuffix(" 00:00:00")
    return None


def _trimmed(fraction: str | None) -> str:
    """A fraction of a second, with its point, and without zeros at its end."""
    return (fraction or "").rstrip("0").rstrip(".")
