"""From the log of `data.train` to what a model knows, the queries that it trains on, and those that are held out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.config import Holdout
from rayrec.data.cutoff import TimeHistogram, cutoff_of
from rayrec.data.formats.base import fold
from rayrec.data.holdout import is_held_out
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, concat_rows, take_rows
from rayrec.errors import UserError
from rayrec.tasks.catalogue.vocabulary import Vocabulary, item_text, own_spellings
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.known import Items, Users, item_sets
from rayrec.tasks.retrieval.log import USER_KEY, Log, single_ids
from rayrec.tasks.retrieval.queries import queries_to_evaluate, with_targets
from rayrec.tasks.retrieval.towers import first_places

_INTEGER = r"^(0|-?[1-9]\d{0,17})$"


class Described(NamedTuple):
    """Distinct items with their features, as a log or a side table gives them."""

    ids: pa.Array
    features: Rows
    has_text_ids: bool
    spellings: dict[str, str]
    is_complete: bool = True
    """False if those features are missing that come from the rows of a log."""

    @classmethod
    def of(cls, items: Items) -> "Described":
        vocabulary = items.vocabulary
        has_text_ids = bool(len(items)) and not vocabulary.as_integers
        return cls(vocabulary.items, items.features, has_text_ids, dict(vocabulary.spellings))


class Split(NamedTuple):
    """A log, divided for training."""

    users: Users
    items: Items
    training: Rows
    held_out: Rows | None


def with_cutoff(holdout: Holdout | None, log: Log, name: str) -> Holdout | None:
    """A `last:` hold-out with its first time filled in as `after`, and any other as it is."""
    if holdout is None or not holdout.is_latest:
        return holdout
    assert log.times is not None
    return holdout._replace(after=cutoff_of(holdout, [TimeHistogram.of(log.times)], name))


def split_log(
    log: Log, holdout: Holdout | None, earlier_users: Users, earlier_items: Items, listed: list[Described]
) -> Split:
    """Number a log's users and items after the earlier ones of a warm start, and hold out a part of it.

    `listed` has the items of side tables.
    """
    keys = log.queries[USER_KEY]
    known_keys = earlier_users.index.extended(keys[first_places(keys)[0]])
    user_numbers = (known_keys.find(keys) - 1)[log.query_numbers]
    is_held = _held_out(log, user_numbers, holdout)
    if is_held.all():
        raise UserError(f"data.valid={holdout} leaves nothing to train on.")
    if holdout and not is_held.any():
        raise UserError(f"data.valid={holdout} holds out no row. Hold out more, or set data.valid=null.")

    is_trained_on = np.bincount(log.item_numbers[~is_held], minlength=len(log.item_ids)) > 0
    trained_ids = _distinct(
        [earlier_items.vocabulary.items[: earlier_items.num_trained], log.item_ids.filter(is_trained_on)]
    )
    of_log = Described(log.item_ids, _item_features(log, is_held), log.has_text_ids, log.spellings)
    items = catalogue_of(trained_ids, [Described.of(earlier_items), *listed, of_log], newcomers=[of_log, *listed])
    item_numbers = items.vocabulary.numbers(log.item_ids)[log.item_numbers]

    def items_by_user(among: np.ndarray, earlier: Ragged) -> Ragged:
        rows = np.concatenate([earlier.row_numbers(), user_numbers[among]])
        return item_sets(rows, np.concatenate([earlier.values, item_numbers[among]]), len(known_keys))

    # The earlier model's other items may have new numbers now.
    renumbered = items.vocabulary.numbers(earlier_items.vocabulary.items)[earlier_users.held_out.values]
    trained = items_by_user(~is_held, earlier_users.trained)
    users = Users(known_keys.ids, trained, items_by_user(is_held, Ragged(earlier_users.held_out.offsets, renumbered)))
    counts = np.bincount(trained.values, minlength=len(items))
    items = replace(items, vocabulary=replace(items.vocabulary, clicks=counts))

    targets = item_sets(log.query_numbers[~is_held], item_numbers[~is_held], len(keys))
    chosen = np.flatnonzero(targets.lengths)
    training = with_targets(log, chosen, users, targets.take(chosen))
    if holdout is None:
        return Split(users, items, training, None)
    held_out, _ = queries_to_evaluate(log, users, items, among=is_held)
    return Split(users, items, training, held_out)


def _item_features(log: Log, is_held: np.ndarray) -> Rows:
    """Each item's features, from its last row. A held-out row would leak, and so counts only if there is no other."""
    if log.feature_numbers is None:
        return {}
    count = len(is_held)
    lasts = np.zeros(len(log.item_ids), np.int64)
    np.maximum.at(lasts, log.item_numbers, np.arange(count) + count * ~is_held)
    return take_rows(log.item_features, log.feature_numbers[lasts % count])


def _held_out(log: Log, users: np.ndarray, holdout: Holdout | None) -> np.ndarray:
    """For each interaction, whether it validates. Unless time divides them, all those of one pair go together."""
    if holdout is None or holdout.after is not None:
        return is_held_out(holdout, len(users), log.times)
    firsts, pairs = first_places((users.astype(np.int64) << 32) + log.item_numbers)
    if not holdout.leaves_one_out:
        return is_held_out(holdout, len(firsts))[pairs]
    order = np.argsort(users, kind="stable") if log.times is None else np.lexsort((log.times, users))
    lasts = order[np.diff(users[order], append=-1) != 0]
    has_another_item = np.bincount(users[firsts])[users[lasts]] > 1
    return np.isin(pairs, pairs[lasts[has_another_item]])


def catalogue_of(first_ids: pa.Array, descriptions: list[Described], newcomers: list[Described]) -> Items:
    """The items `first_ids` and, if items have features, then the others among `newcomers`. No item is counted yet.

    An item has the features of the last of the `descriptions` that lists it, and of a complete one if any does.
    """
    descriptions = sorted((part for part in descriptions if len(part.ids)), key=lambda part: part.is_complete)
    has_features = bool(descriptions[-1].features)
    ids = _distinct([first_ids, *(part.ids for part in newcomers if has_features)])
    spellings = {item: own for part in reversed(descriptions) for item, own in part.spellings.items()}
    are_integers = pc.all(pc.match_substring_regex(ids, _INTEGER)).as_py()
    as_integers = are_integers and not any(part.has_text_ids for part in descriptions)
    vocabulary = Vocabulary(ids, np.zeros(len(ids), np.int64), as_integers, spellings)
    if not has_features:
        return Items(vocabulary, {})
    numbers = vocabulary.numbers(pa.concat_arrays([part.ids for part in descriptions]))
    places = np.flatnonzero(numbers >= 0)
    lasts = np.zeros(len(ids), np.int64)
    np.maximum.at(lasts, numbers[places], places)
    return Items(vocabulary, take_rows(concat_rows([part.features for part in descriptions]), lasts))


def relisted(items: Items, listed: list[Described]) -> Items:
    """A trained model's catalogue with the features and the further items of fresh side tables. No number changes."""
    fresh = catalogue_of(items.vocabulary.items, [Described.of(items), *listed], newcomers=listed)
    fresh.vocabulary.clicks[: len(items)] = items.vocabulary.clicks
    return fresh


def listed_items(features: RetrievalFeatures, encoder: ClickEncoder | None) -> list[Described]:
    """The items of the side tables that are joined by the item's id. Their features from the rows are missing."""
    if encoder is None or encoder.joins is None:
        return []
    listed = []
    for name in encoder.side_features:
        table = encoder.joins.tables[name]
        if fold(table.description.key) != fold(features.item):
            continue
        stored = single_ids(table.rows, table.description.side_key, [])
        ids = item_text(stored, table.description.side_key, features.spelling)
        has_id = pc.not_equal(ids, "")
        stored, ids = stored.filter(has_id), ids.filter(has_id)
        columns = {column: pa.nulls(len(ids)) for column in encoder.columns} | {table.description.key: stored}
        encoded, _ = encoder.encode(pa.table(columns))
        listed.append(Described(ids, encoded, False, own_spellings(stored, ids), is_complete=len(columns) == 1))
    return listed


def _distinct(ids: list[pa.Array]) -> pa.Array:
    """The distinct ids, as they first appear."""
    return pc.unique(pa.concat_arrays(ids))
