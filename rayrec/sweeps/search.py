"""Choosing the next point of the space."""

from typing import Any

from rayrec.errors import import_extra
from rayrec.sweeps.space import Draws, RandomSampler, Space
from rayrec.sweeps.trial import Trial


class RandomSearch:
    """The random search and the grid search. A trial's values depend on the seed and its number alone."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def ask(self, number: int) -> Draws:
        """The draws for the trial of this number."""
        return self.space.draw(number, RandomSampler(self.space.base.seed, number))

    def tell(self, trial: Trial, signed_score: float | None) -> None:
        """Learn from a finished trial, of which a higher `signed_score` is better. This search learns nothing."""


class OptunaSearch(RandomSearch):
    """A search by Optuna's TPE sampler. Its study is in memory, and a resumed sweep tells it the earlier trials."""

    def __init__(self, space: Space, trials_so_far: int) -> None:
        super().__init__(space)
        optuna = import_extra("optuna", "optuna")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._states = optuna.trial.TrialState
        # A resumed sweep must not draw its first random points again.
        seed = (space.base.seed + trials_so_far) % 2**32
        self._study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
        self._asked: dict[int, Any] = {}

    def ask(self, number: int) -> Draws:
        self._asked[number] = self._study.ask()
        return self.space.draw(number, self._asked[number])

    def tell(self, trial: Trial, signed_score: float | None) -> None:
        if not trial.draws:
            return
        if trial.number not in self._asked:  # from an earlier start
            self._study.enqueue_trial(trial.draws)
            self.ask(trial.number)
        asked = self._asked.pop(trial.number)
        if trial.status == "completed":
            self._study.tell(asked, signed_score)
            return
        # Pruned trials rank by how far they came. One that diverged came nowhere, so its region is avoided.
        if signed_score is not None and trial.status == "stopped":
            asked.report(signed_score, len(trial.curve))
        self._study.tell(asked, state=self._states.PRUNED)
