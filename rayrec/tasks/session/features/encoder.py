"""Sessions into the arrays that a model trains on, is judged on, or scores."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.ids.config import AUTO, IdSettings
from rayrec.data.ragged import Ragged
from rayrec.data.rows import ORIGIN, Columns, Problem, Purpose, Rows
from rayrec.kernels.jit import serial
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.vocabulary import Vocabulary, session_items

NO_TARGET = -1


@dataclass(frozen=True)
class SessionEncoder:
    """Gives `clicks`, the latest known items, and for a graph model `nodes` and `edge_weights`. Then, by purpose:

    - evaluate, or train a model that is not causal: a row for each prefix, with its `target` (-1 if unknown);
    - train a causal model: a row for each session or window of one, with `targets`, one for each click;
    - predict: a row for each session, with all its known items as `seen`.
    """

    features: SessionFeatures
    vocabulary: Vocabulary
    purpose: Purpose
    causal: bool
    graphs: bool

    def cache_key(self) -> str:
        return digest(self)

    @property
    def columns(self) -> Columns:
        return {self.features.items: "list"}

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        name, problems = self.features.items, list[Problem]()
        rows_of, items, _ = session_items(table[name], name, self._id_settings, problems)
        sessions = Ragged.of_lengths(np.bincount(rows_of, minlength=len(table)), self.vocabulary.numbers(items))
        last_only = table[LAST_ONLY].to_numpy() if LAST_ONLY in table.column_names else np.zeros(len(table), bool)
        known = sessions.values[sessions.values >= 0]
        known_before = np.concatenate([[0], np.cumsum(sessions.values >= 0)])
        firsts, longest = known_before[sessions.offsets[:-1]], self.features.max_length

        rows: Rows
        if self.purpose == "predict":
            stops = known_before[sessions.offsets[1:] - (last_only & (sessions.lengths > 0))]
            rows = {"seen": Ragged.of_ranges(known, firsts, stops)}
            starts = np.maximum(firsts, stops - longest)
        elif self.purpose == "train" and self.causal:
            starts, stops, session = _windows(firsts, known_before[sessions.offsets[1:]] - 1, last_only, longest)
            targets = Ragged.of_ranges(known, starts + 1, stops + 1)
            before_the_last = targets.positions() < np.repeat(targets.lengths - 1, targets.lengths)
            targets.values[before_the_last & np.repeat(last_only[session], targets.lengths)] = NO_TARGET
            rows = {"targets": targets}
        else:
            positions, session = sessions.positions(), rows_of
            is_last = positions == sessions.lengths[session] - 1
            at = np.flatnonzero((positions > 0) & (is_last | ~last_only[session]))
            stops, rows = known_before[at], {"target": sessions.values[at]}
            starts = np.maximum(firsts[session[at]], stops - longest)
            if self.purpose == "evaluate":
                rows[ORIGIN] = session[at]
        rows["clicks"] = clicks = Ragged.of_ranges(known, starts, stops)
        if self.graphs:
            nodes, weights = _graphs(clicks.offsets, clicks.values)
            rows |= {"nodes": Ragged(clicks.offsets, nodes), "edge_weights": Ragged(clicks.offsets, weights)}
        return rows, problems

    @property
    def _id_settings(self) -> IdSettings:
        """Training reads sessions that were prepared, and looked over for padding then."""
        if self.purpose == "train" and self.features.padding == AUTO:
            return IdSettings(spelling=self.features.spelling, padding=None)
        return self.features


def _windows(firsts: np.ndarray, lasts: np.ndarray, last_only: np.ndarray, longest: int) -> tuple[np.ndarray, ...]:
    """Ranges of at most `longest` that cover each session's clicks but its last, and the session of each."""
    counts = np.maximum(0, -(-(lasts - firsts) // longest))
    windows = Ragged.of_lengths(np.where(last_only, np.minimum(counts, 1), counts), np.empty(0))
    session = windows.row_numbers()
    stops = lasts[session] - longest * (np.arange(len(session)) - windows.offsets[session])
    return np.maximum(firsts[session], stops - longest), stops, session


@serial
def _graphs(offsets: np.ndarray, clicks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's graph, click by click.

    A click's node is the place in its row where the item first occurs. Its edge leads to the next click's node, and
    weighs 1 / in-degree of that node and 1 / out-degree of its own; an edge that came before weighs nothing.
    """
    nodes, weights = np.empty(len(clicks), np.int32), np.zeros((len(clicks), 2), np.float32)
    degrees = np.zeros((len(clicks), 2), np.float32)
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for at in range(start, stop):
            first = start
            while clicks[first] != clicks[at]:
                first += 1
            nodes[at] = first - start
        for at in range(start, stop - 1):
            first = start
            while nodes[first] != nodes[at] or nodes[first + 1] != nodes[at + 1]:
                first += 1
            if first == at:
                weights[at, 0] = weights[at, 1] = 1
                degrees[start + nodes[at + 1], 0] += 1
                degrees[start + nodes[at], 1] += 1
        for at in range(start, stop - 1):
            weights[at, 0] /= degrees[start + nodes[at + 1], 0]
            weights[at, 1] /= degrees[start + nodes[at], 1]
    return nodes, weights
