"""Encoding sessions as the arrays that a model trains on, is evaluated on, or scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.ids.config import AUTO, IdSettings
from rayrec.data.ragged import Ragged
from rayrec.data.rows import ORIGIN, Columns, Problem, Purpose, Rows
from rayrec.kernels.jit import serial
from rayrec.tasks.catalogue.vocabulary import Vocabulary, session_items
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import TIMES, TYPES, detail_columns, gap_buckets, read_details

NO_TARGET = -1
UNKNOWN_CLICKS = "unknown_clicks"


class _Sessions(NamedTuple):
    """The sessions of a table, as item numbers. A model sees only the clicks on items that it knows."""

    clicks: Ragged
    """All clicks, with -1 for an unknown item."""
    last_only: np.ndarray
    """For each session, whether it is a single example, whose only target is its last click."""
    known: np.ndarray
    """The clicks on known items, of all sessions one after another."""
    known_before: np.ndarray
    """For each index into `clicks.values`, and for its end, the corresponding index into `known`."""
    details: dict[str, np.ndarray]
    """The `gaps` and `types` of `known`, as far as the model takes them."""

    def windows(self, starts: np.ndarray, stops: np.ndarray) -> Rows:
        """A row for each range of `known`, with its `clicks` and their details."""
        arrays = {"clicks": self.known} | self.details
        return {name: Ragged.of_ranges(values, starts, stops) for name, values in arrays.items()}

    @property
    def known_starts(self) -> np.ndarray:
        """Where each session begins in `known`."""
        return self.known_before[self.clicks.offsets[:-1]]


@dataclass(frozen=True)
class SessionEncoder:
    """Encodes sessions as examples.

    Each has `clicks`, its latest known items. It may have their `gaps` and `types`, and for a graph model `nodes` and
    `edge_weights`. The rest depends on the purpose:

    - evaluate, or train a model that is not causal: a row for each prefix, with its `target` (-1 if unknown).
      Under `features.exclude_seen`, one to evaluate also has all its known items as `seen`;
    - train a causal model: a row for each session or window of one, with `targets`, one for each click;
    - predict: a row for each session, with all its known items as `seen` and the number of its UNKNOWN_CLICKS.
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
        items: Columns = {self.features.items: "list"}
        return items | detail_columns(self.features)

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        problems: list[Problem] = []
        sessions = self._read_sessions(table, problems)
        if self.purpose == "predict":
            rows = _whole_sessions(sessions, self.features.max_length)
        elif self.purpose == "train" and self.causal:
            rows = _causal_windows(sessions, self.features.max_length)
        else:
            rows = _prefixes(sessions, self.features, to_evaluate=self.purpose == "evaluate")
        if self.graphs:
            offsets = rows["clicks"].offsets
            nodes, weights = session_graphs(offsets, rows["clicks"].values)
            rows |= {"nodes": Ragged(offsets, nodes), "edge_weights": Ragged(offsets, weights)}
        return rows, problems

    def _read_sessions(self, table: pa.Table, problems: list[Problem]) -> _Sessions:
        name = self.features.items
        row_numbers, items, _, is_real = session_items(table[name], name, self._id_settings, problems)
        clicks = Ragged.of_lengths(np.bincount(row_numbers, minlength=len(table)), self.vocabulary.numbers(items))
        last_only = table[LAST_ONLY].to_numpy() if LAST_ONLY in table.column_names else np.zeros(len(table), bool)
        is_known = clicks.values >= 0
        known_before = np.concatenate([[0], np.cumsum(is_known)])
        given = read_details(table, is_real, self.features, problems)
        details = {}
        if TIMES in given:
            details["gaps"] = gap_buckets(given[TIMES][is_known], known_before[clicks.offsets[:-1]])
        if TYPES in given:
            details["types"] = given[TYPES][is_known]
        return _Sessions(clicks, last_only, clicks.values[is_known], known_before, details)

    @property
    def _id_settings(self) -> IdSettings:
        """How items are read.

        Training skips the check for padding, which its sessions passed when they were prepared.
        """
        if self.purpose == "train" and self.features.padding == AUTO:
            return IdSettings(spelling=self.features.spelling, padding=None)
        return self.features


def _whole_sessions(sessions: _Sessions, max_length: int) -> Rows:
    """A row for each session, without the last click if that is a target."""
    has_target = sessions.last_only & (sessions.clicks.lengths > 0)
    starts = sessions.known_starts
    stops = sessions.known_before[sessions.clicks.offsets[1:] - has_target]
    seen = Ragged.of_ranges(sessions.known, starts, stops)
    rows: Rows = {"seen": seen, UNKNOWN_CLICKS: sessions.clicks.lengths - has_target - (stops - starts)}
    return rows | sessions.windows(np.maximum(starts, stops - max_length), stops)


def _prefixes(sessions: _Sessions, features: SessionFeatures, to_evaluate: bool) -> Rows:
    """A row for each click that is a target, with the clicks before it."""
    positions = sessions.clicks.positions()
    session_of = sessions.clicks.row_numbers()
    is_last = positions == sessions.clicks.lengths[session_of] - 1
    last_only = sessions.last_only | (to_evaluate and features.evaluate_on == "last")
    targets = np.flatnonzero((positions > 0) & (is_last | ~last_only[session_of]))
    stops = sessions.known_before[targets]
    starts = sessions.known_starts[session_of[targets]]
    rows: Rows = {"target": sessions.clicks.values[targets]}
    if to_evaluate:
        rows[ORIGIN] = session_of[targets]
        if features.exclude_seen:
            rows["seen"] = Ragged.of_ranges(sessions.known, starts, stops)
    return rows | sessions.windows(np.maximum(starts, stops - features.max_length), stops)


def _causal_windows(sessions: _Sessions, max_length: int) -> Rows:
    """Rows of at most `max_length` clicks that cover each session but its last click, cut from the end backwards."""
    firsts = sessions.known_starts
    lasts = sessions.known_before[sessions.clicks.offsets[1:]] - 1
    counts = np.maximum(0, -(-(lasts - firsts) // max_length))
    windows = Ragged.of_lengths(np.where(sessions.last_only, np.minimum(counts, 1), counts), np.empty(0))
    session_of = windows.row_numbers()
    stops = lasts[session_of] - max_length * (np.arange(len(session_of)) - windows.offsets[session_of])
    starts = np.maximum(firsts[session_of], stops - max_length)
    targets = Ragged.of_ranges(sessions.known, starts + 1, stops + 1)
    is_before_last = targets.positions() < np.repeat(targets.lengths - 1, targets.lengths)
    targets.values[is_before_last & np.repeat(sessions.last_only[session_of], targets.lengths)] = NO_TARGET
    return {"targets": targets} | sessions.windows(starts, stops)


@serial
def session_graphs(offsets: np.ndarray, clicks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's graph, click by click.

    A click's node is the place in its row where the item first occurs. Its edge leads to the next click's node, and
    weighs 1 / in-degree of that node and 1 / out-degree of its own; an edge that came before weighs nothing.
    """
    nodes = np.empty(len(clicks), np.int32)
    weights = np.zeros((len(clicks), 2), np.float32)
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
