"""The `tune` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rayrec.settings import Settings, as_list

MAX_TRIALS = 100_000
KINDS = ("uniform", "log_uniform", "integer", "choice", "grid", "shape")
_Values = Annotated[list[Any], Field(min_length=1)]


class Shape(Settings):
    """A search over the widths of layers: `depth` of them, from `width` on, each `taper` times the one before."""

    depth: Annotated[list[Annotated[int, Field(ge=0, le=64)]], BeforeValidator(as_list), Field(min_length=1)]
    width: Annotated[list[PositiveInt], BeforeValidator(as_list), Field(min_length=1)]
    taper: Annotated[list[Annotated[PositiveFloat, Field(le=16)]], BeforeValidator(as_list), Field(min_length=1)] = [1]


class Dimension(Settings):
    """How one key is searched. Exactly one field is set."""

    uniform: tuple[float, float] | None = None
    log_uniform: tuple[PositiveFloat, PositiveFloat] | None = None
    integer: tuple[int, int] | None = None
    choice: _Values | None = None
    grid: _Values | None = None
    shape: Shape | None = None

    @property
    def real_bounds(self) -> tuple[float, float] | None:
        """The ends of a range of real numbers, or None for any other kind."""
        return self.uniform or self.log_uniform

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The ends of a range of real or whole numbers, or None for a list or a shape."""
        return self.real_bounds or self.integer

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(KINDS)}")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("a range should read [low, high]")
        return self


class TuneConfig(Settings):
    """The settings of a sweep."""

    space: Annotated[dict[str, Dimension], Field(min_length=1)]
    """The keys to search, each with its range or its choices. See [Sweeps](sweeps.md)."""
    search: Literal["random", "grid", "optuna"] = "random"
    """How the trials' values are chosen. `random` draws them, and `grid` tries every combination. `optuna` learns from
    the trials so far, and needs the `optuna` extra."""
    trials: Annotated[PositiveInt, Field(le=MAX_TRIALS)] | None = None
    """The number of trials, including one with the config's own values. By default it is the whole grid, or 20, or as
    many as `minutes` allows."""
    minutes: PositiveFloat | None = None
    """A time limit. After it no trial starts, and running ones stop at their next validation."""
    scheduler: Literal["asha", "none"] = "asha"
    """`asha` validates each trial part of the way through, and stops the weaker ones. `none` runs all to their end."""
    rungs: Annotated[PositiveInt, Field(le=6)] = 2
    """How many times ASHA compares the trials. With 2 rungs and a reduction of 2, it does so after a quarter and after
    half of each trial."""
    reduction: Annotated[int, Field(ge=2, le=10)] = 2
    """One trial in this many passes each rung."""
    concurrency: PositiveInt | None = None
    """The number of trials that run at once. By default it is as many as fit."""
    rerun_top: NonNegativeInt = 0
    """This many of the best trials are trained again with fresh seeds, to show whether the winner was just lucky."""
    rerun_seeds: Annotated[int, Field(ge=2, le=100)] = 3
    """The number of seeds for each trial that `rerun_top` trains again."""

    @field_validator("space", mode="before")
    @classmethod
    def _flatten(cls, space: Any) -> Any:
        """Give the space dotted keys. They may be nested as in the rest of a config, and null takes one out."""
        if not isinstance(space, Mapping):
            return space
        flat: dict[str, Any] = {}
        for key, value in space.items():
            nested = isinstance(value, Mapping) and value and all(isinstance(item, Mapping) for item in value.values())
            if nested and not value.keys() & KINDS:
                flat |= {f"{key}.{rest}": dimension for rest, dimension in cls._flatten(value).items()}
            elif value is not None:
                flat[key] = value
        return flat

    @property
    def rung_fractions(self) -> list[float]:
        """The fractions of a trial after which ASHA compares."""
        return [self.reduction**-rung for rung in range(self.rungs, 0, -1)] if self.scheduler == "asha" else []
