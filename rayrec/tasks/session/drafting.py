"""Drafting a session config from a sample of an event log or of a file of sessions, for `rayrec init`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import find_columns
from rayrec.data.formats.sample import Sample
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions, ReadingSettings, comment, data_lines, setting_line
from rayrec.inspection.inputs import InputSample
from rayrec.inspection.sampling import Extent, Heads
from rayrec.inspection.wording import counted, listed, one_line, percent, words_of
from rayrec.tasks.catalogue.drafting import ITEM_NAMES, USER_NAMES, named_like, sample_for_draft
from rayrec.tasks.catalogue.vocabulary import item_text, session_items
from rayrec.tasks.session.features.config import EventColumns, SessionFeatures
from rayrec.tasks.session.features.layouts import EventRows, SessionRows, open_input
from rayrec.tasks.session.features.timing import columns_of_times, usual_time_column

# Names are tried in this order. A user's events make one long session where nothing finer is logged.
_SESSION_NAMES = (
    "session|sess|sid",
    r"\w+ session",
    "visit|basket|order|cart|playlist",
    *USER_NAMES,
)
_LIST_NAMES = r"items|(item|product|movie|video|track)s? (ids|list)|products|clicks|history|hist|sequence|seq|events"
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "when", "created", "day"}
_DAY = 86_400
_HELD_OUT_SHARE = 0.1
_NEGATIVES = 4096


@dataclass(frozen=True)
class _Clicks:
    """The sampled clicks, with sessions and items numbered from 0."""

    sessions: np.ndarray
    items: np.ndarray
    times: np.ndarray | None

    def kept(self, min_item_clicks: float, min_session_clicks: float) -> np.ndarray:
        """Which clicks outlast the filters of training."""
        kept = np.bincount(self.sessions)[self.sessions] >= min_session_clicks
        kept &= np.bincount(self.items, kept)[self.items] >= min_item_clicks
        return kept & (np.bincount(self.sessions, kept)[self.sessions] >= min_session_clicks)


def draft_config(data: DataConfig, options: DraftOptions) -> Draft:
    """Draft a config for `data.train`. The keys that are set in `data` and `features` go into it as they are."""
    if options.labels:
        raise UserError("A session model predicts the next item, so it takes no --label.")
    if data.joins:
        raise UserError(
            "init drafts no side tables for sessions. Add data.joins and features.item_features to its draft."
        )
    warnings: list[str] = []
    settings, reading = _find_layout(data, options.features, warnings)
    features = SessionFeatures(**settings)
    opened = open_input(data.train or [], features, data.model_copy(update=reading))
    encoder = opened.encoder
    assert isinstance(encoder, EventRows | SessionRows)
    sample = sample_for_draft(data.train or [], encoder, opened.config, warnings)
    extent = sample.extent
    clicks = _sampled_clicks(sample, encoder)

    if isinstance(encoder, EventRows):
        layout = "a log with one event in a row"
        least = features.events.min_item_clicks
        if "min_item_clicks" not in features.events.model_fields_set:
            least = _min_item_clicks(clicks, extent, features.events)
        kept = clicks.kept(least, features.events.min_session_clicks) if extent.is_whole else clicks.kept(1, 1)
        feature_lines = _event_lines(encoder, settings, least)
    else:
        layout = "one session in a row"
        kept = clicks.kept(1, 2)
        feature_lines = [setting_line(1, key, value) for key, value in (settings | {"layout": "sessions"}).items()]
    num_sessions, num_items = (len(np.unique(ids[kept])) for ids in (clicks.sessions, clicks.items))
    if num_sessions < 2:
        advice = ""
        if isinstance(encoder, EventRows):
            advice = f" If {encoder.session} does not name the session, set features.events.session."
        raise UserError(one_line(f"In {extent}, fewer than two sessions have two clicks or more.{advice}"))
    valid, valid_reason = _validation(clicks, kept, extent)
    if "valid" in data.model_fields_set:
        valid, valid_reason = ", ".join(data.valid or ["none"]), "as you set it"
    found = f"{counted(num_sessions, 'session')} with {counted(kept.sum(), 'click')} on {counted(num_items, 'item')}"
    lines = [
        comment(f"Drafted by `rayrec init` from {extent}, which give {found}."),
        "task: session",
        *data_lines(data, layout, reading, [valid], valid_reason),
        "features:",
        *feature_lines,
        *_training_lines(kept.sum() * extent.growth, num_items * extent.growth),
    ]
    summary = {"sampled": str(extent), "layout": layout, "sessions": found, "validation": f"{valid}: {valid_reason}"}
    return Draft("\n".join(lines) + "\n", summary, warnings)


def _find_layout(
    data: DataConfig, given: Mapping[str, Any], warnings: list[str]
) -> tuple[dict[str, Any], ReadingSettings]:
    """The keys of `features` and of `data` by which training will find the sessions. It may add to `warnings`."""
    settings, reading = dict(given), ReadingSettings()
    if given.get("layout") == "sessions" or "items" in given:
        return settings, reading
    head = None
    with suppress(UserError):  # lines of items are no table, and opening the input reports any other cause
        head = Heads.of(data).head
    if head is None:
        return settings, reading
    events = dict(given.get("events", {}))
    table = head.table
    if not head.header and not data.columns:
        with suppress(UserError):
            open_input(data.train or [], SessionFeatures(**settings), data)
            return settings, reading
        reading["columns"] = _columns_by_position(head, events, warnings)
        table = table.rename_columns([*reading["columns"], *head.partitions])
    named = [events[key] for key in ("session", "item", "time", "order") if events.get(key)]
    find_columns(named, table.column_names, "features.events: the data")

    single = [column.name for column in table.schema if not lists.is_list(table[column.name])]
    session = events.get("session") or named_like(single, _SESSION_NAMES)
    item = events.get("item") or named_like(single, ITEM_NAMES)
    is_declared = bool(events) or given.get("layout") == "events"
    if not is_declared and not (session and item and _repeats(table, session)) and (items := _column_of_lists(table)):
        return settings | {"layout": "sessions", "items": items}, reading
    if not session or not item:
        if head.separator in (None, " ") or table.num_columns == 1:  # perhaps lines of items that are words
            with suppress(UserError):
                open_input(data.train or [], SessionFeatures(**settings), data)
                return settings, reading
        raise UserError(
            one_line(
                f"It is unclear which column holds the {'item' if session else 'session'}; the columns are "
                f"{listed(table.column_names, 50)}. Add --set features.events.session=COLUMN and "
                "--set features.events.item=COLUMN, or --set features.items=COLUMN if a row is a whole session."
            )
        )
    events |= {"session": session, "item": item}
    others = table.select([name for name in single if name not in (session, item)])
    if "time" not in events and not usual_time_column(others.column_names) and (time := _time_column(others)):
        events["time"] = time
    return settings | {"layout": "events", "events": events}, reading


def _columns_by_position(head: Sample, events: Mapping[str, Any], warnings: list[str]) -> list[str]:
    """Names for the columns of a log without a header. The session usually comes first, and then the item."""
    names = [name for name in head.table.column_names if name not in head.partitions]
    if events.get("session") or events.get("item"):
        return names
    times = columns_of_times(head.table.select(names))
    ids = [name for name in names if name not in times]
    if len(ids) < 2:
        return names
    guessed = {ids[0]: "session", ids[1]: "item"} | ({times[0]: "time"} if len(times) == 1 else {})
    guesses = ", ".join(f"{name} for the {role}" for name, role in guessed.items())
    warnings.append(f"The file has no header. The draft takes {guesses}: correct data.columns if that is wrong.")
    return [guessed.get(name, name) for name in names]


def _repeats(table: pa.Table, name: str) -> bool:
    return bool(pc.count_distinct(table[name]).as_py() < len(table))


def _column_of_lists(table: pa.Table) -> str | None:
    """The column that holds a session in each cell, by its name or else as the only one of lists."""
    stored = [name for name in table.column_names if lists.is_list(table[name])]
    texts = [name for name in table.column_names if cells.is_text(cells.plain(table[name]))]
    named = [name for name in stored + texts if re.fullmatch(_LIST_NAMES, " ".join(words_of(name)))]
    members = [name for name in stored if named_like([name.rpartition(".")[2]], ITEM_NAMES)]
    return next(iter(named or members or (stored if len(stored) == 1 else [])), None)


def _time_column(table: pa.Table) -> str | None:
    """The column of the events' times, where none has a usual name. Raises UserError if several could be it."""
    found = columns_of_times(table)
    named = [name for name in found if _TIME_WORDS & set(words_of(name))]
    if len(named) > 1 or (found and not named):
        raise UserError(
            one_line(
                f"It is unclear whether {' or '.join(named or found)} holds the time of an event. Name that column "
                "with --set features.events.time=COLUMN, or keep the order of the file with "
                "--set features.events.time=null --set features.events.finest_time=false."
            )
        )
    return next(iter(named), None)


def _sampled_clicks(sample: InputSample, encoder: EventRows | SessionRows) -> _Clicks:
    chunks = [chunk for _, chunk in sorted(sample.chunks, key=lambda placed: placed[0]) if len(chunk.table)]
    if not chunks:
        raise UserError(f"{sample.source.name} holds no rows.")
    if isinstance(encoder, SessionRows):
        parts = [session_items(chunk.table[encoder.items], encoder.items, encoder.features) for chunk in chunks]
        starts = np.cumsum([0, *(len(chunk.table) for chunk in chunks[:-1])])
        sessions = np.concatenate([start + part.rows for start, part in zip(starts, parts, strict=True)])
        return _Clicks(sessions, _numbered([part.items for part in parts]), None)
    sessions, items = (
        _numbered([item_text(chunk.table[name], name, encoder.features.spelling) for chunk in chunks])
        for name in (encoder.session, encoder.item)
    )
    times = np.concatenate([chunk.rows["time"] for chunk in chunks]) if encoder.time else None
    return _Clicks(sessions, items, times)


def _numbered(ids: list[pa.Array]) -> np.ndarray:
    return pa.concat_arrays(ids).dictionary_encode().indices.to_numpy()


def _min_item_clicks(clicks: _Clicks, extent: Extent, events: EventColumns) -> int:
    """The usual floor on an item's clicks, or a lower one if that would remove most of a small log."""
    if not extent.is_whole:
        return events.min_item_clicks
    usable = clicks.kept(1, events.min_session_clicks).sum()
    for least in (events.min_item_clicks, 2):
        if 2 * clicks.kept(least, events.min_session_clicks).sum() >= usable:
            return least
    return 1


def _event_lines(log: EventRows, settings: Mapping[str, Any], min_item_clicks: int) -> list[str]:
    """The keys of `features` for a log. Training settles the time as it did here, so a usual one need not be named."""
    events = {"session": log.session, "item": log.item} | settings.get("events", {})
    events["min_item_clicks"] = min_item_clicks
    timing = [log.time, *(part.name for part in log.timing.clock)] if log.time else []
    order = log.order or " and ".join(timing) or "the order of the file"
    reasons = {
        "session": f"its events are put in order by {order}",
        "min_item_clicks": "rarer items are removed from training",
    }
    return [
        *(setting_line(1, key, value) for key, value in settings.items() if key != "events"),
        "  events:",
        *(setting_line(2, key, value, reasons.get(key, "")) for key, value in events.items()),
    ]


def _validation(clicks: _Clicks, kept: np.ndarray, extent: Extent) -> tuple[str, str]:
    """The setting of `data.valid` and its reason: the last week or day if that is a fair part, or else a tenth."""
    by_share = f"last:{_HELD_OUT_SHARE:.0%}"
    if clicks.times is None:
        return by_share, "the last sessions of the input, since it has no times"
    ends = np.full(clicks.sessions.max() + 1, -np.inf)
    np.maximum.at(ends, clicks.sessions[kept], clicks.times[kept])
    ends = np.sort(ends[np.isfinite(ends)])
    if extent.is_whole or extent.places >= 8:
        for days in (7, 1):
            share = float((ends >= ends[-1] - days * _DAY).mean())
            if _HELD_OUT_SHARE / 3 <= share <= 2 * _HELD_OUT_SHARE:
                return f"last:{days}d", f"the latest {percent(share)} of the sessions, as in real use"
    return by_share, "the latest sessions, as in real use"


def _training_lines(num_clicks: float, most_items: float) -> list[str]:
    """The sections on the model and its training, to suit the size of the data."""
    batch_size = int(np.clip(2 ** round(np.log2(num_clicks / 400)), 32, 512))
    epochs = 9 if num_clicks < 10**7 else 3
    model = {"name": "causal_attention", "dim": 128 if num_clicks >= 10**5 else 64, "scale": 13, "dropout": 0.25}
    reason = "ranks the next item among all items"
    if most_items > 2 * _NEGATIVES:
        model["negatives"] = _NEGATIVES
        reason = "training ranks the next item against random ones, since there are many"
    return [
        setting_line(0, "model", model, reason),
        setting_line(0, "optimizer", {"name": "adam", "lr": 0.008}),
        setting_line(0, "schedule", {"decay_epochs": epochs, "power": 1}, "change it together with train.epochs"),
        setting_line(0, "train", {"batch_size": batch_size, "epochs": epochs}),
    ]
