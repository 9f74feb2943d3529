"""Parsing `data.where`, a small part of SQL's WHERE: tests of columns against constants, with and, or and not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np
import pyarrow as pa

from rayrec.data.columns import times
from rayrec.errors import UserError

MAX_CHARACTERS = 100_000
MAX_DEPTH = 32
MAX_TESTS = 256
NULL_WORDS = frozenset(["", r"\N", "NULL", "null", "NaN", "nan"])
"""The texts that are null, as a text file has no other way to say so. NA is not among them: it is also a country."""

Operator = Literal["<", "<=", ">", ">=", "in"]
Domain = Literal["number", "time", "text"]
Constant = Decimal | float | bytes
"""A number, a time as seconds since 1970, or a text."""


@dataclass(frozen=True)
class Comparison:
    """A test of a column against constants. They decide how the column is read, however it is stored."""

    column: str
    operator: Operator
    domain: Domain
    constants: tuple[Constant, ...]
    """Several only for `in`, which also stands for `=`."""


@dataclass(frozen=True)
class IsNull:
    column: str


@dataclass(frozen=True)
class Not:
    operand: "Condition"


@dataclass(frozen=True)
class Junction:
    """Conditions of which all must hold, or any."""

    operator: Literal["and", "or"]
    operands: tuple["Condition", ...]


Condition: TypeAlias = Comparison | IsNull | Not | Junction


@lru_cache(32)
def parse(text: str) -> Condition:
    """The condition that a text spells. Raises UserError, with the place of the mistake."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"data.where is longer than {MAX_CHARACTERS:,} characters.")
    return _Parser(text).whole()


def all_of(*filters: str | None) -> str | None:
    """The filter that keeps the rows that all of these keep. None stands for no filter."""
    distinct = list(dict.fromkeys(filter(None, filters)))
    if len(distinct) < 2:
        return next(iter(distinct), None)
    for text in distinct:
        parse(text)  # a mistake is shown in the user's own text, and no parenthesis reaches into the other
    return " and ".join(f"({text})" for text in distinct)


def columns_of(condition: Condition) -> list[str]:
    """The columns that a condition reads, each once."""
    if isinstance(condition, Junction):
        return list(dict.fromkeys(name for operand in condition.operands for name in columns_of(operand)))
    return columns_of(condition.operand) if isinstance(condition, Not) else [condition.column]


_TOKEN = re.compile(
    r"""(?P<date>\d{4}-\d\d-\d\d(?![\w.:]))
    |(?P<number>[-+]?(\d{1,100}(\.\d{0,100})?|\.\d{1,100})([eE][-+]?\d{1,3})?(?![\w.]))
    |(?P<text>'(?:[^']|'')*+')
    |(?P<name>(?:[^\W\d]\w*+|"(?:[^"]|"")++"|`[^`]++`)(?:\.(?:\w++|"(?:[^"]|"")++"|`[^`]++`))*+)
    |(?P<symbol><=|>=|<>|!=|==|[=<>(),])""",
    re.VERBOSE,
)
_SPACES = re.compile(r"\s*")
_QUOTED_NAME = re.compile(r'"((?:[^"]|"")+)"|`([^`]+)`')
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d?(:\d\d.*)?)?")
_KEYWORDS = ("and", "or", "not", "in", "is", "null", "between", "true", "false")
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "=": "=", "==": "==", "!=": "!=", "<>": "<>"}
_A_CONSTANT = "a number, true, false or a text in single quotes"


class _Token(NamedTuple):
    kind: str
    """A group of _TOKEN, a keyword or symbol itself, or `end`."""
    text: str
    start: int


class _Value(NamedTuple):
    domain: Domain
    constant: Constant

    @property
    def is_null_word(self) -> bool:
        return isinstance(self.constant, bytes) and self.constant.decode(errors="replace") in NULL_WORDS


class _Parser:
    """A recursive descent with SQL's precedence: `not` binds tighter than `and`, and that tighter than `or`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(self._tokens())
        self.at = 0
        self.num_tests = 0

    def whole(self) -> Condition:
        condition = self._junction("or", 0)
        self._expect("end", "and, or, or the end")
        return condition

    def _tokens(self) -> Iterator[_Token]:
        at = 0
        while (at := _SPACES.match(self.text, at).end()) < len(self.text):  # type: ignore[union-attr]
            match = _TOKEN.match(self.text, at)
            if match is None and self.text[at] in "'\"`":
                self._refuse("this quote is not closed", at)
            if match is None:
                self._refuse(
                    "this cannot be read. A filter compares columns with constants, joined by and, or, not", at
                )
            kind = str(match.lastgroup)
            is_own_kind = kind == "symbol" or match[0].lower() in _KEYWORDS
            yield _Token(match[0].lower() if is_own_kind else kind, match[0], at)
            at = match.end()
        yield _Token("end", "", len(self.text))

    def _junction(self, operator: Literal["and", "or"], depth: int) -> Condition:
        operands: list[Condition] = []
        while not operands or self._accept(operator):
            operands.append(self._junction("and", depth) if operator == "or" else self._operand(depth))
        return _joined(operator, operands)

    def _operand(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            self._refuse(f"parentheses and `not` nest more than {MAX_DEPTH} deep", self._next.start)
        if self._accept("not"):
            return Not(self._operand(depth + 1))
        if self._accept("("):
            condition = self._junction("or", depth + 1)
            self._expect(")", "a closing parenthesis")
            return condition
        self.num_tests += 1
        if self.num_tests > MAX_TESTS:
            self._refuse(f"there are more than {MAX_TESTS} tests. For many values, use `in`", self._next.start)
        if self._next.kind in ("number", "text", "date") or self._is_at_typed_time():
            value = self._value()
            operator = self._operator()
            return _compared(self._column(), _MIRRORED[operator], value)
        return self._test_of(self._column())

    def _test_of(self, column: str) -> Condition:
        """What follows the name of a column."""
        if self._next.kind in ("and", "or", ")", "end"):  # a flag by itself
            return Not(_among(column, [_Value("number", Decimal(0))]))
        if self._accept("is"):
            is_negated = self._accept("not")
            self._expect("null", "null")
            return Not(IsNull(column)) if is_negated else IsNull(column)
        if self._accept("not"):
            return Not(self._membership(column))
        if self._next.kind in ("in", "between"):
            return self._membership(column)
        return _compared(column, self._operator(), self._value())

    def _membership(self, column: str) -> Condition:
        if self._accept("between"):
            low = _compared(column, ">=", self._value())
            self._expect("and", "and")
            return Junction("and", (low, _compared(column, "<=", self._value())))
        self._expect("in", "in or between")
        start = self._expect("(", "a list in parentheses").start
        values = [self._value()]
        while self._accept(","):
            values.append(self._value())
        self._expect(")", "a comma or a closing parenthesis")
        if len({value.domain for value in values if not value.is_null_word}) > 1:
            self._refuse("this list mixes numbers, times and texts", start)
        return _among(column, values)

    def _column(self) -> str:
        name = self._expect("name", "the name of a column").text
        return _QUOTED_NAME.sub(lambda quoted: quoted[2] or quoted[1].replace('""', '"'), name)

    def _operator(self) -> str:
        if self._next.kind not in _MIRRORED:
            self._refuse_next("one of =, !=, <, <=, >, >=, in, between and is")
        return self._take().kind

    def _is_at_typed_time(self) -> bool:
        return self._next.text.lower() in ("date", "timestamp") and self.tokens[self.at + 1].kind == "text"

    def _value(self) -> _Value:
        is_time = self._is_at_typed_time()
        if is_time:
            self._take()
        if self._next.kind == "null":
            self._refuse("nothing equals null. Write `is null` or `is not null`", self._next.start)
        if self._next.kind not in ("number", "true", "false", "text", "date"):
            self._refuse_next(_A_CONSTANT)
        kind, text, start = self._take()
        if kind == "number":
            return _Value("number", Decimal(text))
        if kind in ("true", "false"):
            return _Value("number", Decimal(kind == "true"))
        if kind == "text":
            text = text[1:-1].replace("''", "'")
        if not is_time and not _DATE.fullmatch(text):
            return _Value("text", text.encode(errors="surrogateescape"))
        seconds = times.seconds(pa.array([text]))[0] if _DATE.fullmatch(text) else np.nan
        if np.isnan(seconds):
            self._refuse("this is no date or time as in '2026-03-09 14:30'", start)
        return _Value("time", float(seconds))

    @property
    def _next(self) -> _Token:
        return self.tokens[self.at]

    def _take(self) -> _Token:
        self.at += 1
        return self.tokens[self.at - 1]

    def _accept(self, kind: str) -> bool:
        """Take the next token if it is of this kind, and say whether it was."""
        if self._next.kind != kind:
            return False
        self._take()
        return True

    def _expect(self, kind: str, expected: str) -> _Token:
        if self._next.kind != kind:
            self._refuse_next(expected)
        return self._take()

    def _refuse_next(self, expected: str) -> NoReturn:
        self._refuse(f"expected {expected}", self._next.start)

    def _refuse(self, problem: str, start: int) -> NoReturn:
        place = f"character {start + 1} ({self.text[start : start + 20]})" if start < len(self.text) else "its end"
        raise UserError(f"data.where, at {place}: {problem}.")


def _joined(operator: Literal["and", "or"], operands: list[Condition]) -> Condition:
    return operands[0] if len(operands) == 1 else Junction(operator, tuple(operands))


def _compared(column: str, operator: str, value: _Value) -> Condition:
    if operator in ("=", "=="):
        return _among(column, [value])
    if operator in ("!=", "<>"):
        return Not(_among(column, [value]))
    return Comparison(column, operator, value.domain, (value.constant,))  # type: ignore[arg-type]


def _among(column: str, values: list[_Value]) -> Condition:
    """The test for equality with any of the values. One such as '' is read as null, and so matches the nulls."""
    tests: list[Condition] = []
    if others := [value for value in values if not value.is_null_word]:
        tests.append(Comparison(column, "in", others[0].domain, tuple(value.constant for value in others)))
    if len(others) < len(values):
        tests.append(IsNull(column))
    return _joined("or", tests)
