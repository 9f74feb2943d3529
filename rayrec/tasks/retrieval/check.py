"""What `rayrec check` reports on a retrieval model: its users and items, and the tables that they need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rayrec.inspection.inputs import InputSample
from rayrec.inspection.report import Report
from rayrec.inspection.wording import counted, percent
from rayrec.tasks.checks import TaskChecks
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.log import id_keys

if TYPE_CHECKING:
    from rayrec.tasks.retrieval.task import RetrievalTask

_SECTION = "Users and items"


class SampledPairs(NamedTuple):
    """The keys of the user and of the item in each sampled row."""

    users: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, sample: InputSample, features: RetrievalFeatures) -> SampledPairs:
        def keys(name: str) -> np.ndarray:
            parts = [id_keys(chunk.table, name, features.spelling, []) for _, chunk in sample.chunks]
            return np.concatenate([np.zeros(0, np.int64), *parts])

        return cls(keys(features.user), keys(features.item))

    @property
    def distinct(self) -> np.ndarray:
        """A key for each distinct pair."""
        return np.unique(self.users * 31 + self.items)

    @property
    def has_histories(self) -> bool:
        """Whether some user has two items."""
        return len(self.distinct) > len(np.unique(self.users))

    def __str__(self) -> str:
        users, items = (len(np.unique(keys)) for keys in self)
        return f"{counted(len(self.distinct), 'pair')} of {counted(users, 'user')} and {counted(items, 'item')}"


def most_distinct(keys: np.ndarray, growth: float) -> float:
    """About how many distinct keys the whole input has at most: those that a sample has once may go on appearing."""
    _, counts = np.unique(keys, return_counts=True)
    return len(counts) + int((counts == 1).sum()) * max(0, growth - 1)


class RetrievalChecks(TaskChecks):
    def __init__(self, task: RetrievalTask) -> None:
        super().__init__(task.inputs)
        self._task = task

    def report_samples(self, samples: Mapping[str, InputSample], report: Report) -> dict[str, float]:
        task = self._task
        pairs = {role: SampledPairs.of(sample, task.features) for role, sample in samples.items()}
        for role, sampled in pairs.items():
            report.add(_SECTION, role, str(sampled))
        training = pairs.pop("train", None)
        if training is None or not len(training.users):
            return {}
        extent = samples["train"].extent
        if extent.is_whole and not training.has_histories and not task.user_tables.encoder:
            report.warnings.append(
                f"No user has two items, so there is no history to learn from. Is {task.features.user} the user?"
            )
        for role, sampled in pairs.items():
            if not extent.is_whole or not len(sampled.users):
                continue
            shares = {
                "users are new": 1 - np.isin(np.unique(sampled.users), training.users).mean(),
                "pairs have a new item": 1 - np.isin(sampled.items, training.items).mean(),
                "pairs are in training too, and so are misses": np.isin(sampled.distinct, training.distinct).mean(),
            }
            for text, share in shares.items():
                report.add(_SECTION, role, f"{percent(share)} of its {text}")
                if share > 0.5:
                    report.warnings.append(f"{role}: {percent(share)} of its {text}.")
        keys_by_table = {task.user_tables.id_table: training.users, task.item_tables.id_table: training.items}
        return {table: most_distinct(keys, extent.growth) for table, keys in keys_by_table.items() if table}
