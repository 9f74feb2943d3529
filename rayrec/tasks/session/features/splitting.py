"""Filtering sessions, holding out the latest and numbering the items, as SR-GNN's authors did.

Unlike in their script, a session that falls exactly on the cutoff is kept: it validates. With
`leave-one-out`, every session trains without its last click, and validates on that click alone.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.config import Holdout
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.holdout import is_held_out, with_cutoff
from rayrec.data.ids.vocabulary import COUNT, ID, Accumulator, IdVocabulary, count_ids, merge_counts
from rayrec.data.preparation import RunWork
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.grouping import WHEN, Parts, as_lists, read_part, write_part
from rayrec.tasks.watched import rarest_share

_SHORTEST_SESSION = 2  # one click to see, and one to predict
_PLACE = "place"


class SplitSessions(NamedTuple):
    """What splitting has found."""

    vocabulary: Vocabulary
    """The known items, with the new ones added."""
    has_holdout: bool
    rare_share: float
    """The share of a fresh log's clicks that would be on items too rare to be kept. It is 0 for files of sessions."""


def split_sessions(
    parts: Parts, features: SessionFeatures, holdout: Holdout | None, known: Vocabulary, folder: Location, run: RunWork
) -> SplitSessions:
    """Write `train/`, and perhaps `valid/`, into `folder`."""
    column = features.items
    times, rare_share = _filter_parts(parts, features, known, run)
    if not (holdout and holdout.leaves_one_out):
        holdout = with_cutoff(holdout, times, are_seconds=parts.has_times)
    work = [partial(_write_training, file, column, holdout, folder / "train" / file.name) for file in parts.files]
    vocabulary = _grown_vocabulary(known, _total_counts(run(work)), parts)
    if holdout and holdout.leaves_one_out and vocabulary.clicks.sum() == len(times):
        raise UserError(f"data.valid={holdout} leaves nothing to train on, as no session has more than 2 clicks.")
    if features.max_items and len(vocabulary) > features.max_items:
        raise UserError(f"Training has {len(vocabulary):,} items, but features.max_items is {features.max_items:,}.")
    if holdout is not None:
        items = IdVocabulary(vocabulary.items)
        work = [
            partial(_write_held_out, file, column, holdout, items, folder / "valid" / file.name) for file in parts.files
        ]
        if not sum(run(work)):
            raise UserError(f"data.valid={holdout} leaves no session of known items to validate on. Hold out more.")
    return SplitSessions(vocabulary, holdout is not None, rare_share)


def _filter_parts(parts: Parts, features: SessionFeatures, known: Vocabulary, run: RunWork) -> tuple[np.ndarray, float]:
    """Write a copy of each part without short sessions and, in a log, rare items.

    Returns the times of what is left, and the `rare_share`.
    """
    column = features.items
    shortest = features.events.min_session_clicks if parts.is_log else _SHORTEST_SESSION
    wanted, rare_share = None, 0.0
    if parts.is_log:
        counts = _total_counts(run([partial(_count_items, file, column, shortest) for file in parts.files]))
        frequent = counts.filter(pc.field(COUNT) >= features.events.min_item_clicks)[ID].combine_chunks()
        wanted = known.index.extended(frequent)
        rare_share = rarest_share(counts[COUNT].to_numpy(), features.events.min_item_clicks)
    work = [partial(_write_filtered, file, column, wanted, shortest) for file in parts.files]
    times = np.concatenate([[], *run(work)])
    if not len(times):
        hint = " Lower features.events.min_item_clicks." if parts.is_log else ""
        raise UserError(f"No training session has {shortest} clicks or more.{hint}")
    return times, rare_share


def _grown_vocabulary(known: Vocabulary, counts: pa.Table, parts: Parts) -> Vocabulary:
    """The `known` items, and then the new ones in the order of their first clicks. Clicks are counted afresh."""
    counts = counts.sort_by([(WHEN, "ascending"), (_PLACE, "ascending"), (ID, "ascending")])
    clicked = counts[ID].combine_chunks()
    index = known.index.extended(clicked)
    clicks = np.zeros(len(index), np.int64)
    clicks[index.find(clicked) - 1] = counts[COUNT].to_numpy()
    spellings = parts.spellings | dict(known.spellings)
    respelt = pa.array(list(spellings), pa.string())
    kept_spellings = {item: spellings[item] for item in respelt.filter(index.contains(respelt)).to_pylist()}
    return Vocabulary(index.ids, clicks, not parts.has_text_ids and _are_integers(index.ids), kept_spellings)


def _are_integers(items: pa.Array) -> bool:
    """Whether every item is an int64 as a program would print it."""
    try:
        return items.cast(pa.int64()).cast(pa.string()) == items
    except pa.ArrowInvalid:
        return False


def _keeping(sessions: pa.Table, column: str, wanted: IdVocabulary | None, shortest: int) -> pa.Table:
    """The sessions with only the `wanted` items, and then only those that have at least `shortest` clicks."""
    if wanted is not None:
        sessions = _with_clicks(sessions, wanted.contains(sessions[column].combine_chunks().flatten()))
    return sessions.filter(pc.greater_equal(pc.list_value_length(sessions[column]), shortest))


def _with_clicks(sessions: pa.Table, is_kept: np.ndarray) -> pa.Table:
    """The sessions with only some of their clicks, in the column of items and in those of details."""
    for place, field in enumerate(sessions.schema):
        if pa.types.is_list(field.type):
            lists = sessions[place].combine_chunks()
            session_numbers = np.repeat(np.arange(len(lists)), lists.value_lengths())
            kept = as_lists(session_numbers[is_kept], lists.flatten().filter(is_kept), len(lists))
            sessions = sessions.set_column(place, field.name, kept)
    return sessions


def _item_counts(sessions: pa.Table, column: str) -> pa.Table:
    """Each item's clicks, with the time of the session that has its first click, and that click's place in the part."""
    lists = sessions[column].combine_chunks()
    times = np.repeat(sessions[WHEN].to_numpy(), lists.value_lengths())
    return count_ids(lists.flatten(), first_seen={WHEN: times, _PLACE: np.arange(len(times))})


def _total_counts(counts_of_parts: Iterable[pa.Table]) -> pa.Table:
    total = Accumulator(merge_counts)
    for counts in counts_of_parts:
        total.add(counts)
    return total.total()


def _count_items(file: Location, column: str, shortest: int) -> Iterator[pa.Table]:
    yield _item_counts(_keeping(read_part(file), column, None, shortest), column)


def _filtered_copy(file: Location) -> Location:
    return file.parent / f"filtered-{file.name}"


def _write_filtered(file: Location, column: str, wanted: IdVocabulary | None, shortest: int) -> Iterator[np.ndarray]:
    sessions = _keeping(read_part(file), column, wanted, shortest).sort_by(WHEN)
    write_part(_filtered_copy(file), sessions)
    yield sessions[WHEN].to_numpy()


def _read_side(file: Location, holdout: Holdout | None, held_out: bool) -> pa.Table:
    """The filtered sessions of a part that are held out, or those that are not."""
    sessions = read_part(_filtered_copy(file))
    if holdout and holdout.leaves_one_out:
        if held_out:
            return sessions.drop_columns(LAST_ONLY).append_column(LAST_ONLY, pa.array(np.ones(len(sessions), bool)))
        lengths = pc.list_value_length(sessions[0]).to_numpy()
        is_kept = np.ones(lengths.sum(), bool)
        is_kept[np.cumsum(lengths) - 1] = False
        return _with_clicks(sessions, is_kept)
    return sessions.filter(is_held_out(holdout, len(sessions), sessions[WHEN].to_numpy()) == held_out)


def _write_training(file: Location, column: str, holdout: Holdout | None, target: Location) -> Iterator[pa.Table]:
    """Write a part's training sessions, and yield the counts of their items."""
    sessions = _read_side(file, holdout, held_out=False)
    write_part(target, sessions)
    yield _item_counts(sessions, column)


def _write_held_out(
    file: Location, column: str, holdout: Holdout, known: IdVocabulary, target: Location
) -> Iterator[int]:
    """Write a part's validation sessions without the items that training lacks, and yield how many there are.

    Under `leave-one-out` they keep those items, so that every session counts and an unknown target is a miss.
    """
    sessions = _read_side(file, holdout, held_out=True)
    if not holdout.leaves_one_out:
        lists = sessions[column].combine_chunks()
        last_items = lists.flatten().take(np.cumsum(lists.value_lengths().to_numpy()) - 1)
        # A single example whose target is unknown is dropped whole, or the click before would become its target.
        has_target = ~sessions[LAST_ONLY].to_numpy() | known.contains(last_items)
        sessions = _keeping(sessions.filter(has_target), column, known, _SHORTEST_SESSION)
    write_part(target, sessions)
    yield len(sessions)
