"""The `data` section."""

import os
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from rayrec.data.columns import times
from rayrec.data.columns.time_numbers import NumberReading
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.where.syntax import all_of
from rayrec.key_policy import FREE_ON_RESUME, INPUT_PATH, NOT_IN_CACHE_KEY, NOT_SEARCHABLE
from rayrec.settings import as_list, expand_ranges
from rayrec.storage import absolute

SYNTHETIC = "synthetic:"
OWN_ROWS = "rows"
"""As `item.price` names the price in the side table `item`, `rows.price` names that of the rows themselves."""
Role = Literal["train", "valid", "test"]
Constants = dict[str, float | str]
LEAVE_ONE_OUT = "leave-one-out"
_HOLDOUTS = ("last:", "random:", "after:")
_Share = Annotated[float, Field(gt=0, le=1)]


def absolute_inputs(value: Any) -> list[str]:
    """One input name or several as a list, with local paths made absolute."""
    names = [os.fspath(name) if isinstance(name, os.PathLike) else name for name in as_list(value)]
    if not names or not all(isinstance(name, str | int) and name != "" for name in names):
        raise ValueError("expected a file, folder, glob or URI, or a list of them")
    if names == [LEAVE_ONE_OUT]:
        return [LEAVE_ONE_OUT]
    return [name if name.startswith((SYNTHETIC, *_HOLDOUTS)) else absolute(name) for name in map(str, names)]


Inputs = Annotated[list[str], BeforeValidator(absolute_inputs)]


class Holdout(NamedTuple):
    """A part of the training data: `last:7d`, `last:12h`, `last:10%`, `random:10%[:SEED]` or `after:TIME`."""

    text: str
    days: float = 0
    percent: float = 0
    seed: int = 0
    after: float | None = None

    @classmethod
    def of(cls, inputs: list[str]) -> "Holdout | None":
        """The hold-out that `inputs` spell, or None if they name files."""
        if inputs == [LEAVE_ONE_OUT]:
            return cls(LEAVE_ONE_OUT)
        if not any(name.startswith(_HOLDOUTS) for name in inputs):
            return None
        text = "\n".join(inputs)
        if span := re.fullmatch(r"last:(\d{1,6}(?:\.\d*)?)([dh])", text):
            if float(span[1]):
                return cls(text, days=float(span[1]) / (24 if span[2] == "h" else 1))
        elif share := re.fullmatch(r"(?:last|random):(\d\d?(?:\.\d*)?)%(?::(\d{1,18}))?", text):
            if float(share[1]):
                return cls(text, percent=float(share[1]), seed=int(share[2] or 0))
        elif text.startswith("after:") and np.isfinite(time := times.cutoff_seconds(text[6:])):
            return cls(text, after=float(time))
        raise ValueError(
            "a held-out part should stand alone, and read last:7d, last:10%, last:12h, random:10% or after:2016-05-09"
        )

    @property
    def is_latest(self) -> bool:
        """Whether the latest rows or sessions are held out, as with `last:7d`."""
        return self.text.startswith("last:")

    @property
    def is_by_time(self) -> bool:
        return self.text.startswith(("last:", "after:"))

    @property
    def leaves_one_out(self) -> bool:
        """Whether the last item of each session or user is held out."""
        return self.text == LEAVE_ONE_OUT

    def for_reading(self, reading: NumberReading) -> "Holdout":
        """This hold-out for a column of times with that reading. Among counters, `after:14102108` names no date."""
        if not self.text.startswith("after:"):
            return self
        return self._replace(after=times.cutoff_seconds(self.text.removeprefix("after:"), reading))

    def __str__(self) -> str:
        return self.text


class InputsConfig(ReadingConfig):
    """The keys that the `data` section and each of its sources share."""

    train: Annotated[Inputs | None, INPUT_PATH, NOT_IN_CACHE_KEY] = None
    """The training rows, as files, folders, globs or URIs. A folder may be a Delta or Iceberg table, and Python may
    give a pandas or Polars frame, an Arrow table or a Ray Dataset. `synthetic:ROWS[:SEED]` generates clicks."""
    valid: Annotated[Inputs | None, INPUT_PATH, NOT_IN_CACHE_KEY, NOT_SEARCHABLE] = None
    """The validation rows, given as `train` is (files, a Delta or Iceberg table, a frame or a Ray Dataset), or null
    for none. They may be a part of `train`: `last:7d`, `last:12h` or `last:10%`, for clicks and retrieval also
    `random:10%` or `after:2016-05-09`, and for sessions and retrieval `leave-one-out`."""
    test: Annotated[Inputs | None, INPUT_PATH, NOT_IN_CACHE_KEY, NOT_SEARCHABLE, FREE_ON_RESUME] = None
    """Rows that are scored once, with the kept model. They are given as `train` is: files, a Delta or Iceberg table,
    a frame or a Ray Dataset."""
    where: Annotated[str | None, NOT_SEARCHABLE] = None
    """A row filter, as in `day >= 1 and country != 'XX'`. Only the rows for which it holds are read."""
    sample: Annotated[_Share, NOT_IN_CACHE_KEY] = 1
    """Each epoch of a click model trains on this fraction of the rows, drawn afresh."""
    keep_negatives: Annotated[_Share, NOT_IN_CACHE_KEY] = 1
    """Each epoch of a click model keeps this fraction of the rows without a click. They then weigh more, so that
    scores stay calibrated."""

    @field_validator("valid")
    @classmethod
    def _check_holdout(cls, value: list[str] | None) -> list[str] | None:
        Holdout.of(value or [])
        return value

    @property
    def holdout(self) -> Holdout | None:
        return Holdout.of(self.valid or [])


class SourceConfig(InputsConfig):
    """An entry of `data.sources`."""

    ratio: Annotated[PositiveInt, Field(le=10**6)] = 1
    """This source's rows in each batch, relative to those of the other sources."""
    rename: dict[str, str] = {}
    """A mapping from the features' column names to this source's own, as in `{label: clicked}`."""
    constants: Constants = {}
    """Values for columns that this source lacks."""

    @field_validator("rename", mode="before")
    @classmethod
    def _pair_lists(cls, value: Any) -> Any:
        """Also accept `{names: I1..I3, stored: 'v[0..2]'}`, since a key cannot hold the dots of a range."""
        if not isinstance(value, dict) or value.keys() != {"names", "stored"}:
            return value
        names, stored = expand_ranges(value["names"]), expand_ranges(value["stored"])
        if len(names) != len(stored):
            raise ValueError(f"there are {len(names)} names for {len(stored)} stored ones")
        return dict(zip(names, stored, strict=True))


class JoinConfig(ReadingConfig):
    """An entry of `data.joins`."""

    path: Annotated[Inputs, INPUT_PATH]
    """The side table, given as `train` is. A trained model has a copy of it, and reads it again only if this
    key is set on it."""
    key: str
    """The column of the rows that names a row of the side table."""
    side_key: str | None = None
    """The name of that column in the side table, if it has another one there."""
    where: str | None = None
    """A filter on the rows of the side table, as in `is_current = true`."""

    @property
    def key_in_table(self) -> str:
        return self.side_key or self.key


class DataConfig(InputsConfig):
    """The `data` section."""

    sources: Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], SourceConfig], NOT_IN_CACHE_KEY] = {}
    """Several named sources for a click model, in place of `train`, which are mixed in every batch. Each takes the
    keys above, and those that follow."""
    main: Annotated[str | None, NOT_IN_CACHE_KEY] = None
    """The source with which an epoch ends, while the others start again. By default it is the first."""
    joins: Annotated[dict[Annotated[str, Field(pattern=r"^[\w-]+$")], JoinConfig], NOT_IN_CACHE_KEY] = {}
    """Side tables by name, such as those of users and of items. Their columns can be features of a model, and
    are stored with it. See [joins](joins.md)."""
    max_bad_rows: Annotated[NonNegativeInt, Field(le=100_000), FREE_ON_RESUME, NOT_IN_CACHE_KEY] = 0
    """How many unreadable rows are skipped, and listed in `rejected.jsonl`, before the run stops."""
    shuffle: Annotated[bool, NOT_IN_CACHE_KEY] = True
    """Whether training rows are shuffled. With false they come in file order."""
    order: Literal["even", "streamed"] = "even"
    """`even` trains on sorted input as well as on shuffled input, through a shuffled copy where that is needed.
    `streamed` reads nothing ahead of training: it mixes only within a block, and guesses sizes."""
    overlap: Annotated[Literal["exclude", "allow"], NOT_IN_CACHE_KEY] = "exclude"
    """`exclude` leaves validation and test files out of training, and reads a file once however often it is named.
    `allow` reads the inputs as they are given."""
    held_back: Annotated[Inputs | None, INPUT_PATH, NOT_IN_CACHE_KEY] = None
    """Files that are kept out of training as `test` files are, but are not scored."""
    block_mb: Annotated[float, Field(ge=0.01, le=1024)] = 32
    """How many MiB of input are shuffled together. A block is drawn from 16 random places."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_main_source(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("sources"), dict) and not given.get("main"):
            return given | {"main": next(iter(given["sources"]), None)}
        return given

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.main not in (self.sources or [None]):
            raise ValueError(f"main is {self.main}, which is not among the sources")
        if self.sources and (self.train or self.holdout or self.sample < 1 or self.keep_negatives < 1):
            raise ValueError("with sources, each has its own train, held-out part, sample and keep_negatives")
        if OWN_ROWS in self.joins:
            raise ValueError(f"joins.{OWN_ROWS} needs another name, since {OWN_ROWS}.COLUMN is a column of the rows")
        if lacking := [name for name, source in self.sources.items() if not source.train]:
            raise ValueError(f"sources.{lacking[0]}.train is not set")
        return self

    @property
    def inputs(self) -> dict[Role, list[str]]:
        """The names of the input files by role, for those of `train`, `valid` and `test` that name files."""
        valid = None if self.holdout else self.valid
        given: dict[Role, list[str] | None] = {"train": self.train, "valid": valid, "test": self.test}
        return {role: names for role, names in given.items() if names}

    @property
    def has_validation(self) -> bool:
        return any(part.valid for part in (self, *self.sources.values()))

    def of_source(self, name: str) -> "DataConfig":
        """The `data` section that the source `name` would have if it were the only one."""
        source_settings = {key: getattr(self.sources[name], key) for key in InputsConfig.model_fields}
        source_settings["where"] = all_of(self.where, self.sources[name].where)
        return self.model_copy(update=source_settings | {"sources": {}, "main": None})

    @property
    def block_bytes(self) -> int:
        return int(self.block_mb * 2**20)

    @property
    def chunk_bytes(self) -> int:
        """The size of the stretches of input that a block is drawn from."""
        return min(self.block_bytes // 16, 2 * 2**20)
