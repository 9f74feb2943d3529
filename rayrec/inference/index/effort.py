"""Measuring an index against exact search, and finding the least effort at which it finds enough."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rayrec.inference.index.quantized import Effort, QuantizedIndex, num_cells
from rayrec.tasks.catalogue.approximate import MEASURED_DEPTH, ApproximateSearch
from rayrec.tasks.catalogue.search import Catalogue

PROMISED_RECALL = 0.95
_MARGIN = 0.01
_STANDARD_ERRORS = 2
_GROWTH = 1.6
_FINE_GROWTH = 1.25
_FINE_FROM = 0.9  # of recall
_FIRST_EFFORT = Effort(cells=8, shortlist=2 * MEASURED_DEPTH)
_CODES_PER_VECTOR = 150  # scanning so many codes takes as long as ranking one item by its vector
_LONGEST_SHARE = 1 / 12  # of the items, for a shortlist. Beyond it, little is gained over exact search
_LONGEST = 20_000
_ROUNDING = 1e-5  # of a logit, relative to the best one


class Measured(NamedTuple):
    """How an index does with one effort."""

    effort: Effort
    recall: float
    """The share of the exact top 100 that it finds, as a mean over the queries."""
    standard_error: float

    @property
    def is_enough(self) -> bool:
        return self.recall - _STANDARD_ERRORS * self.standard_error >= PROMISED_RECALL + _MARGIN


class Trial:
    """Some queries with their exact answers, to try an index on."""

    def __init__(self, catalogue: Catalogue, index: QuantizedIndex, queries: torch.Tensor) -> None:
        self._catalogue = catalogue
        self._index = index
        self._queries = queries
        self._exact = catalogue.search(queries, MEASURED_DEPTH, log_totals=True)
        # An item that ties with the last of the exact ones is as good as that.
        logits = self._exact.logits
        self._thresholds = logits[:, -1] - _ROUNDING * np.abs(logits[:, 0])

    def measure(self, effort: Effort) -> Measured:
        index = replace(self._index, effort=effort)
        recalls = np.zeros(len(self._queries))
        for row, query in enumerate(self._queries):
            items = index.shortlist(query.cpu().numpy(), MEASURED_DEPTH, None)
            assert items is not None
            logits = (self._catalogue.vectors_of(items) @ query).cpu().numpy()
            recalls[row] = min(1, np.count_nonzero(logits >= self._thresholds[row]) / MEASURED_DEPTH)
        return Measured(effort, float(recalls.mean()), float(recalls.std() / math.sqrt(len(recalls))))

    def score_error(self, effort: Effort) -> float:
        """The median relative error of probabilities, which comes from estimating the softmax's total."""
        search = ApproximateSearch(replace(self._index, effort=effort))
        estimates = search.search(self._catalogue, self._queries, MEASURED_DEPTH, log_totals=True).log_totals
        assert estimates is not None and self._exact.log_totals is not None
        return float(np.median(np.abs(np.expm1((self._exact.log_totals - estimates).clip(max=50)))))

    def raised_until_enough(self, effort: Effort = _FIRST_EFFORT) -> Measured:
        """Raise whichever part of the effort gains more for its cost. The result falls short if neither can grow."""
        measured = self.measure(effort)
        while not measured.is_enough and (steps := self._next_efforts(measured)):
            tried = list(map(self.measure, steps))
            gains = [(one.recall - measured.recall) / (self._cost(one) - self._cost(measured)) for one in tried]
            if enough := [one for one in tried if one.is_enough]:
                return min(enough, key=self._cost)
            measured = tried[int(np.argmax(gains))]
        return measured

    def _next_efforts(self, measured: Measured) -> list[Effort]:
        effort, num_items = measured.effort, self._catalogue.num_items
        growth = _GROWTH if measured.recall < _FINE_FROM else _FINE_GROWTH
        cells = min(math.ceil(growth * effort.cells), num_cells(num_items))
        shortlist = min(math.ceil(growth * effort.shortlist), int(_LONGEST_SHARE * num_items), _LONGEST)
        steps = [effort._replace(cells=cells), effort._replace(shortlist=shortlist)]
        return [step for step in steps if step > effort]

    def _cost(self, measured: Measured) -> float:
        num_items = self._catalogue.num_items
        num_codes = measured.effort.cells * num_items / num_cells(num_items)
        return num_codes / _CODES_PER_VECTOR + measured.effort.shortlist
