"""Turning a search space into the settings of trials."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from rayrec.config.keys import may_be_searched
from rayrec.config.loading import flatten, merge, validate
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.sweeps.config import MAX_TRIALS, Dimension, TuneConfig
from rayrec.tasks.registry import TASKS

Draws = dict[str, float]
"""The raw numbers behind a trial: a value for each range, and an index for each list."""

_DEFAULT_TRIALS = 20
_ATTEMPTS = 50


class Sampler(Protocol):
    """A source of draws. An Optuna trial is one."""

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float: ...

    def suggest_int(self, name: str, low: int, high: int) -> int: ...

    def suggest_categorical(self, name: str, choices: Sequence[int]) -> Any: ...


class RandomSampler:
    """Draws uniformly from a seeded generator."""

    def __init__(self, *seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float:
        if log:
            return math.exp(self._random.uniform(math.log(low), math.log(high)))
        return self._random.uniform(low, high)

    def suggest_int(self, name: str, low: int, high: int) -> int:
        return int(self._random.integers(low, high, endpoint=True))

    def suggest_categorical(self, name: str, choices: Sequence[int]) -> int:
        return choices[int(self._random.integers(len(choices)))]


class Space:
    """A checked search space over a base config: it makes draws, and turns them into values and configs."""

    def __init__(self, tune: TuneConfig, settings: Mapping[str, Any]) -> None:
        """Raises if a key or a value could never be tried. `settings` are the base config's, without `tune`."""
        self.tune = tune
        self.settings = settings
        self.base = validate(settings)
        # Both are by the name of a draw: a key, or for a shape KEY/depth, KEY/width and KEY/taper.
        self._lists = {name: values for key in tune.space for name, values in _lists(key, tune.space[key]).items()}
        self._grid = {name: range(len(self._lists[name])) for name in self._lists if self._is_on_grid(name)}
        for key, dimension in tune.space.items():
            _check_searchable(key, self.base)
            if tune.search == "grid" and dimension.real_bounds:
                raise UserError(f"tune.space.{key}: a grid search needs lists, not a range of real numbers.")
            if tune.search == "grid" and dimension.integer:
                self._grid[key] = range(dimension.integer[0], dimension.integer[1] + 1)
        self.num_trials = self._count_trials()
        for name, value in self._extremes():
            self._check_possible(name, value)

    def draw(self, number: int, sampler: Sampler) -> Draws:
        """The draws of a trial. Those on the grid come in turn, and the others from `sampler`.

        `number` is at least 1, since trial 0 is the base config itself.
        """
        draws: Draws = {}
        turn = number - 1
        for name, values in self._grid.items():
            turn, index = divmod(turn, len(values))
            draws[name] = values[index]
        for key, dimension in self.tune.space.items():
            if bounds := dimension.real_bounds:
                draws[key] = sampler.suggest_float(key, *bounds, log=dimension.log_uniform is not None)
            elif dimension.integer and key not in draws:
                draws[key] = sampler.suggest_int(key, *dimension.integer)
        for name in [name for name in self._lists if name not in draws]:
            draws[name] = sampler.suggest_categorical(name, range(len(self._lists[name])))
        return draws

    def values(self, draws: Draws) -> dict[str, Any]:
        """The config keys that a trial with these draws changes, and those that must change with them."""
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

    def base_values(self) -> dict[str, Any]:
        """The base config's value for each searched key."""
        settings = dict(flatten(self.base.as_dict()))
        return {key: settings.get(key) for key in self.tune.space}

    def config(self, values: Mapping[str, Any]) -> Config:
        """The base config with `values` put in."""
        return validate(merge(self.settings, values))

    def possible_configs(self) -> Iterator[Config]:
        """A sample of the trials' configs that takes in the ends of every range and every value of every list."""
        yield self.base
        for name, value in self._extremes():
            yield self._check_possible(name, value)

    def _is_on_grid(self, name: str) -> bool:
        return self.tune.search == "grid" or self.tune.space[name.partition("/")[0]].grid is not None

    def _count_trials(self) -> int:
        tune = self.tune
        whole_grid = 1 + math.prod(map(len, self._grid.values()))  # with trial 0
        if tune.search == "grid":
            if min(whole_grid, tune.trials or whole_grid) > MAX_TRIALS and not tune.minutes:
                raise UserError(
                    f"tune.space has {whole_grid - 1:,} combinations; a sweep may have {MAX_TRIALS:,} trials."
                )
            return min(whole_grid, tune.trials or MAX_TRIALS)
        if tune.trials:
            return tune.trials
        if tune.minutes:
            return MAX_TRIALS
        return min(max(_DEFAULT_TRIALS, whole_grid), MAX_TRIALS)

    def _extremes(self) -> Iterator[tuple[str, float]]:
        """The ends of every range and every index of every list, each with the name of its draw."""
        for key, dimension in self.tune.space.items():
            yield from ((key, bound) for bound in dimension.bounds or ())
        yield from ((name, index) for name, values in self._lists.items() for index in range(len(values)))

    def _check_possible(self, name: str, draw: float) -> Config:
        """A valid config with this draw, or a refusal if there seems to be none.

        A value may be valid only beside certain others, so several draws of the rest are tried.
        """
        key = name.partition("/")[0]
        dimension = self.tune.space[key]
        if bounds := dimension.real_bounds:
            draw += (sum(bounds) / 2 - draw) * 1e-9  # the ends themselves are never drawn
        for attempt in range(1, _ATTEMPTS):
            with suppress(UserError):
                return self.config(self.values(self.draw(attempt, RandomSampler(attempt)) | {name: draw}))
        try:
            return self.config(self.values(self.draw(_ATTEMPTS, RandomSampler(0)) | {name: draw}))
        except UserError as error:
            raise UserError(f"tune.space holds values that no trial could use. While checking {key}: {error}") from None


def _check_searchable(key: str, base: Config) -> None:
    """Refuse a key whose search would leave the trials' scores incomparable."""
    if not may_be_searched(base, key):
        raise UserError(f"tune.space: {key} cannot be searched, since all trials must be placed and judged alike.")
    if key == "features.weight" and base.eval.weighted:
        raise UserError(
            "tune.space: each trial would be judged by its own features.weight. To search it, set "
            "eval.weighted=false and validate on rows that need no weights."
        )


def _lists(key: str, dimension: Dimension) -> dict[str, list[Any]]:
    """The lists that a dimension draws from, by the name of the draw."""
    if dimension.shape:
        return {f"{key}/{part}": values for part, values in dimension.shape.model_dump().items()}
    values = dimension.choice or dimension.grid
    return {key: values} if values else {}
