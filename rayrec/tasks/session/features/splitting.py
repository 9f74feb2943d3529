"""Filtering sessions, holding out the latest and numbering the items, as SR-GNN's authors did.

Unlike in their script, a session that falls exactly on the cut is kept: it validates.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.config import Holdout
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.preparation import RunWork
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.grouping import WHEN, Parts, as_lists, read_part, write_part
from rayrec.tasks.session.features.vocabulary import Vocabulary


def split_sessions(
    parts: Parts, features: SessionFeatures, holdout: Holdout | None, known: Vocabulary, folder: Location, run: RunWork
) -> tuple[Vocabulary, bool]:
    """Writes `train/` and perhaps `valid/`. Returns `known` with the new items, and whether any was held out."""
    name, rules = features.items, features.events
    shortest, frequent = (rules.min_session_clicks if parts.is_log else 2), None
    if parts.is_log:
        counts = _merged(run([partial(_count_items, file, name, shortest) for file in parts.files]))
        frequent = counts.filter(pc.field("clicks") >= rules.min_item_clicks)["item"].combine_chunks()
        frequent = pa.concat_arrays([frequent, known.items])
    whens = np.concatenate([[], *run([partial(_filter, file, name, frequent, shortest) for file in parts.files])])
    if not len(whens):
        hint = " Lower features.events.min_item_clicks." * parts.is_log
        raise UserError(f"No training session has {shortest} clicks or more.{hint}")
    cut = _find_cut(whens, holdout, parts.has_times)
    work = [partial(_write_training, file, name, cut, folder / "train" / file.name) for file in parts.files]
    counts = _merged(run(work)).sort_by([("when", "ascending"), ("place", "ascending"), ("item", "ascending")])
    fresh = counts["item"].combine_chunks()
    items = pa.concat_arrays([known.items, fresh.filter(pc.invert(pc.is_in(fresh, known.items)))])
    if len(items) > (features.max_items or len(items)):
        raise UserError(f"Training has {len(items):,} items, but features.max_items is {features.max_items:,}.")
    clicks = counts["clicks"].take(pc.index_in(items, fresh)).fill_null(0).to_numpy()
    as_integers = not parts.has_text_ids and _are_integers(items)
    work = [partial(_write_held_out, file, name, cut, items, folder / "valid" / file.name) for file in parts.files]
    if np.isfinite(cut) and not sum(run(work)):
        raise UserError(f"data.valid={holdout} leaves no session of known items to validate on. Hold out more.")
    spellings = _of_items(parts.spellings | dict(known.spellings), items)
    return Vocabulary(items, clicks, as_integers, spellings), bool(np.isfinite(cut))


def _of_items(spellings: dict[str, str], items: pa.Array) -> dict[str, str]:
    respelt = items.filter(pc.is_in(items, pa.array(list(spellings), pa.string())))
    return {item: spellings[item] for item in respelt.to_pylist()}


def _are_integers(items: pa.Array) -> bool:
    try:
        return items.cast(pa.int64()).cast(pa.string()) == items
    except pa.ArrowInvalid:
        return False


def _find_cut(whens: np.ndarray, holdout: Holdout | None, has_times: bool) -> float:
    """Sessions from this moment on are held out."""
    if holdout is None or (holdout.days and not has_times):
        return np.inf
    if holdout.days:
        cut = whens.max() - holdout.days * 86_400
    else:
        cut = np.sort(whens)[min(len(whens) - 1, round(len(whens) * (1 - holdout.percent / 100)))]
    if cut <= whens.min():
        span = f" The log spans {np.ptp(whens) / 86_400:.1f} days." * has_times
        raise UserError(f"data.valid={holdout} leaves nothing to train on.{span} Hold out less, as in last:10%.")
    return cut


def _keeping(sessions: pa.Table, name: str, wanted: pa.Array | None, shortest: int) -> pa.Table:
    """Only the `wanted` items, and then only sessions of at least `shortest` clicks."""
    if wanted is not None:
        lists = sessions[name].combine_chunks()
        kept = pc.is_in(lists.flatten(), wanted)
        rows_of = np.repeat(np.arange(len(lists)), lists.value_lengths())[kept.to_numpy(zero_copy_only=False)]
        sessions = sessions.set_column(0, name, as_lists(rows_of, lists.flatten().filter(kept), len(lists)))
    return sessions.filter(pc.greater_equal(pc.list_value_length(sessions[name]), shortest))


def _item_counts(sessions: pa.Table, name: str) -> pa.Table:
    """Each item's clicks, and the session time and place of its first one."""
    lists = sessions[name].combine_chunks()
    whens = np.repeat(sessions[WHEN].to_numpy(), lists.value_lengths())
    clicks = pa.table({"item": lists.flatten(), "clicks": np.ones(len(whens), np.int64), "when": whens})
    return _merged([clicks.append_column("place", pa.array(np.arange(len(whens))))])


def _merged(counts: Iterator[pa.Table] | list[pa.Table]) -> pa.Table:
    merged = None
    for table in counts:
        both = table if merged is None else pa.concat_tables([merged, table]).sort_by("when")
        how = [("clicks", "sum"), ("when", "first"), ("place", "first")]
        merged = both.group_by("item", use_threads=False).aggregate(how).rename_columns(table.column_names)
    if merged is None:
        raise UserError("The training input holds no sessions.")
    return merged


def _count_items(file: Location, name: str, shortest: int) -> Iterator[pa.Table]:
    yield _item_counts(_keeping(read_part(file), name, None, shortest), name)


def _filtered(file: Location) -> Location:
    return file.parent / f"filtered-{file.name}"


def _filter(file: Location, name: str, frequent: pa.Array | None, shortest: int) -> Iterator[np.ndarray]:
    sessions = _keeping(read_part(file), name, frequent, shortest).sort_by(WHEN)
    write_part(_filtered(file), sessions)
    yield sessions[WHEN].to_numpy()


def _write_training(file: Location, name: str, cut: float, target: Location) -> Iterator[pa.Table]:
    sessions = read_part(_filtered(file)).filter(pc.field(WHEN) < cut)
    write_part(target, sessions)
    yield _item_counts(sessions, name)


def _write_held_out(file: Location, name: str, cut: float, known: pa.Array, target: Location) -> Iterator[int]:
    sessions = read_part(_filtered(file)).filter(pc.field(WHEN) >= cut)
    lists = sessions[name].combine_chunks()
    lasts = lists.flatten().take(np.cumsum(lists.value_lengths().to_numpy()) - 1)
    # A single example whose target is unknown is dropped whole, or the click before would become its target.
    has_target = pc.or_(pc.invert(sessions[LAST_ONLY]), pc.is_in(lasts, known))
    sessions = _keeping(sessions.filter(has_target), name, known, 2)
    write_part(target, sessions)
    yield len(sessions)
