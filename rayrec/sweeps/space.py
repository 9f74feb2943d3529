"""Turning a search space into the settings of trials."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from rayrec.config.loading import flatten, merge, validate
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.sweeps.config import MAX_TRIALS, Dimension, TuneConfig
from rayrec.tasks.registry import TASKS

Draws = dict[str, float]
"""The raw numbers behind a trial: a value for each range, and an index for each list."""

_DEFAULT_TRIALS = 20
_ATTEMPTS = 50
# Scores are comparable only if every trial is judged the same way.
_FIXED_KEYS = re.compile(
    r"(run|tune|cache)(\..*)?|task|data|data\.(sources\.[^.]+\.)?(valid|test)"
    r"|eval|eval\.(metric|max_batches|at|weighted)|cluster(\.(?!workers$).*)?"
)


class Sampler(Protocol):
    """As Optuna's trials have it."""

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float: ...

    def suggest_int(self, name: str, low: int, high: int) -> int: ...

    def suggest_categorical(self, name: str, choices: Sequence[int]) -> Any: ...


class RandomSampler:
    def __init__(self, *seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float:
        return math.exp(self._random.uniform(math.log(low), math.log(high))) if log else self._random.uniform(low, high)

    def suggest_int(self, name: str, low: int, high: int) -> int:
        return int(self._random.integers(low, high, endpoint=True))

    def suggest_categorical(self, name: str, choices: Sequence[int]) -> int:
        return choices[int(self._random.integers(len(choices)))]


class Space:
    def __init__(self, tune: TuneConfig, settings: Mapping[str, Any]) -> None:
        """`settings` are the config's own, without `tune`. Raises if a key or a value could never be tried."""
        self.tune, self.settings, self.base = tune, settings, validate(settings)
        self._lists = {name: values for key in tune.space for name, values in _lists(key, tune.space[key]).items()}
        self._grid = {name: range(len(self._lists[name])) for name in self._lists if self._is_on_grid(name)}
        for key, dimension in tune.space.items():
            if _FIXED_KEYS.fullmatch(key):
                raise UserError(
                    f"tune.space: {key} cannot be searched, since all trials must be placed and judged alike."
                )
            if key == "features.weight" and self.base.eval.weighted:
                raise UserError(
                    "tune.space: each trial would be judged by its own features.weight. To search it, set "
                    "eval.weighted=false and validate on rows that need no weights."
                )
            if tune.search == "grid" and (dimension.uniform or dimension.log_uniform):
                raise UserError(f"tune.space.{key}: a grid search needs lists, not a range of real numbers.")
            if tune.search == "grid" and dimension.integer:
                self._grid[key] = range(dimension.integer[0], dimension.integer[1] + 1)
        self.num_trials = self._count_trials()
        for name, value in self._extremes():
            self._check_possible(name, value)

    def draw(self, number: int, sampler: Sampler) -> Draws:
        """Trials count from 1 here: trial 0 is the config itself. Grid values come in turn, the rest from `sampler`."""
        draws: Draws = {}
        turn = number - 1
        for name, values in self._grid.items():
            turn, at = divmod(turn, len(values))
            draws[name] = values[at]
        for key, dimension in self.tune.space.items():
            if bounds := dimension.uniform or dimension.log_uniform:
                draws[key] = sampler.suggest_float(key, *bounds, log=dimension.log_uniform is not None)
            elif dimension.integer and key not in draws:
                draws[key] = sampler.suggest_int(key, *dimension.integer)
        for name in [name for name in self._lists if name not in draws]:
            draws[name] = sampler.suggest_categorical(name, range(len(self._lists[name])))
        return draws

    def values(self, draws: Draws) -> dict[str, Any]:
        """The keys that a trial changes, linked ones included."""
        picked: dict[str, Any] = {
            name: self._lists[name][int(draw)] if name in self._lists else draw for name, draw in draws.items()
        }
        values: dict[str, Any] = {}
        for key, dimension in self.tune.space.items():
            if dimension.shape:
                depth, width, taper = (picked[f"{key}/{part}"] for part in ("depth", "width", "taper"))
                values[key] = [max(1, round(width * taper**layer)) for layer in range(depth)]
            else:
                values[key] = picked[key]
        generated = {key for key, dimension in self.tune.space.items() if dimension.shape}
        everything = dict(flatten(merge(self.base.as_dict(), values)))
        return values | TASKS[self.base.task].linked_values(everything, set(values), generated)

    def own_values(self) -> dict[str, Any]:
        settings = dict(flatten(self.base.as_dict()))
        return {key: settings.get(key) for key in self.tune.space}

    def config(self, values: Mapping[str, Any]) -> Config:
        return validate(merge(self.settings, values))

    def possible_configs(self) -> Iterator[Config]:
        """A sample that takes in the ends of every range and every value of every list."""
        yield self.base
        for name, value in self._extremes():
            yield self._check_possible(name, value)

    def _is_on_grid(self, name: str) -> bool:
        return self.tune.search == "grid" or self.tune.space[name.partition("/")[0]].grid is not None

    def _count_trials(self) -> int:
        tune, whole_grid = self.tune, 1 + math.prod(map(len, self._grid.values()))
        if tune.search == "grid":
            if min(whole_grid, tune.trials or whole_grid) > MAX_TRIALS and not tune.minutes:
                raise UserError(
                    f"tune.space has {whole_grid - 1:,} combinations; a sweep may have {MAX_TRIALS:,} trials."
                )
            return min(whole_grid, tune.trials or MAX_TRIALS)
        return tune.trials or (MAX_TRIALS if tune.minutes else min(max(_DEFAULT_TRIALS, whole_grid), MAX_TRIALS))

    def _extremes(self) -> Iterator[tuple[str, float]]:
        for key, dimension in self.tune.space.items():
            yield from ((key, bound) for bound in dimension.uniform or dimension.log_uniform or dimension.integer or ())
        yield from ((name, at) for name, values in self._lists.items() for at in range(len(values)))

    def _check_possible(self, name: str, draw: float) -> Config:
        """A value may be valid only beside certain others, so several draws of the rest are tried."""
        key, dimension = name.partition("/")[0], self.tune.space[name.partition("/")[0]]
        if bounds := dimension.uniform or dimension.log_uniform:
            draw += (sum(bounds) / 2 - draw) * 1e-9  # the ends themselves are never drawn
        for attempt in range(1, _ATTEMPTS):
            with suppress(UserError):
                return self.config(self.values(self.draw(attempt, RandomSampler(attempt)) | {name: draw}))
        try:
            return self.config(self.values(self.draw(_ATTEMPTS, RandomSampler(0)) | {name: draw}))
        except UserError as error:
            raise UserError(f"tune.space holds values that no trial could use. While checking {key}: {error}") from None


def _lists(key: str, dimension: Dimension) -> dict[str, list[Any]]:
    if dimension.shape:
        return {f"{key}/{part}": values for part, values in dimension.shape.model_dump().items()}
    values = dimension.choice or dimension.grid
    return {key: values} if values else {}
