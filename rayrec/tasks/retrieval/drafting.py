"""Drafting a retrieval config from a sample of a log of interactions, for `rayrec init`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists
from rayrec.data.config import DataConfig
from rayrec.data.formats.base import find_columns, fold
from rayrec.data.joins.reading import SideFiles
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions, ReadingSettings, comment, data_lines, layout_of, setting_line
from rayrec.inspection.sampling import Heads
from rayrec.inspection.wording import listed, one_line
from rayrec.tasks.catalogue.drafting import ITEM_NAMES, USER_NAMES, named_like, sample_for_draft
from rayrec.tasks.retrieval.check import SampledPairs, most_distinct
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.log import InteractionEncoder
from rayrec.tasks.retrieval.towers import TOWERS

_NEGATIVES = 4096
_QUANTILES = 32
_VALIDATION_PAIRS = 50_000  # enough for an error of about 0.002 in recall


def draft_config(data: DataConfig, options: DraftOptions) -> Draft:
    """Draft a config for `data.train`. The keys that are set in `data` and `features` go into it as they are."""
    if options.labels:
        raise UserError("A retrieval model takes no --label. To keep only some rows, add --set data.where=CONDITION.")
    head = Heads.of(data).head
    names, reading = head.table.column_names, ReadingSettings()
    warnings: list[str] = []
    if not head.header and not data.columns and len(names) > 1 and options.features.keys().isdisjoint(TOWERS):
        names = [*TOWERS, *names[2:]]
        reading["columns"] = [name for name in names if name not in head.partitions]
        warnings.append("The file has no header. The draft takes its first columns for the user and the item.")
    elif not head.header and not data.columns:
        reading["columns"] = [name for name in names if name not in head.partitions]
    settings = _id_columns(names, options.features) | dict(options.features)
    features = RetrievalFeatures(**settings)
    encoder = InteractionEncoder(features, {}, with_time=True)
    sample = sample_for_draft(data.train or [], encoder, data.model_copy(update=reading), warnings)
    pairs, extent = SampledPairs.of(sample, features), sample.extent
    if extent.is_whole and not pairs.has_histories:
        raise UserError(
            one_line(
                f"In {extent}, no user has two items. If {features.user} does not name the user, add "
                "--set features.user=COLUMN."
            )
        )

    num_pairs = len(pairs.distinct) * extent.growth
    share = f"{np.clip(round(100 * _VALIDATION_PAIRS / num_pairs), 1, 10)}%"
    valid, valid_reason = f"random:{share}", "pairs of a user and an item; with features.time, last:7d is closer to use"
    if features.time:
        valid, valid_reason = f"last:{share}", "the latest rows, as in real use"
    if "valid" in data.model_fields_set:
        valid, valid_reason = ", ".join(data.valid or ["none"]), "as you set it"
    feature_lines = [setting_line(1, key, value) for key, value in settings.items()]
    for tower in TOWERS:
        if f"{tower}_features" not in settings and (fields := _side_fields(data, settings[tower], warnings)):
            feature_lines += [
                f"  {tower}_features:",
                "    fields:",
                *(setting_line(3, *pair) for pair in fields.items()),
            ]
    used = set(map(fold, encoder.columns))
    if others := [name for name in names if fold(name) not in used]:
        advice = "Name any that describe the user or the item under user_features or item_features."
        feature_lines.append(comment(f"Not used: {listed(others)}. {advice}", 1))
    lines = [
        comment(f"Drafted by `rayrec init` from {extent}, which give {pairs}."),
        "task: retrieval",
        *data_lines(data, layout_of(head), reading, [valid], valid_reason),
        "features:",
        *feature_lines,
        *_training_lines(*(most_distinct(keys, extent.growth) for keys in pairs)),
    ]
    summary = {
        "sampled": str(extent),
        "layout": layout_of(head),
        "pairs": str(pairs),
        "validation": f"{valid}: {valid_reason}",
    }
    return Draft("\n".join(lines) + "\n", summary, warnings)


def _id_columns(names: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """`features.user` and `features.item`, as they were given or else by the names of the columns."""
    found: dict[str, Any] = {}
    for tower, patterns in zip(TOWERS, (USER_NAMES, ITEM_NAMES), strict=True):
        found[tower] = given.get(tower) or named_like(names, patterns)
        if not found[tower]:
            raise UserError(
                one_line(
                    f"It is unclear which column holds the {tower}; the columns are {listed(names, 50)}. "
                    f"Add --set features.{tower}=COLUMN."
                )
            )
        find_columns([found[tower]], names, f"features.{tower}: the data")
    return found


def _side_fields(data: DataConfig, key: str, warnings: list[str]) -> dict[str, dict[str, Any]]:
    """A field for each useful column of the side tables that are joined by `key`."""
    fields = {}
    for name, config in data.joins.items():
        if fold(config.key) != fold(key):
            continue
        files = SideFiles(name, config)
        columns = [column for column in files.present() if fold(column) != fold(config.key_in_table)]
        table = files.read(files.open(dict.fromkeys([config.key_in_table, *columns], "extra")))
        for column in columns:
            if field := _field_for(cells.plain(table[column])):
                fields[re.sub(r"\W", "_", f"{name}_{column}")] = {"columns": f"{name}.{column}"} | field
            else:
                warnings.append(
                    f"The column {column} of the side table {name} is not used: it does not group its rows."
                )
    return fields


def _field_for(column: pa.Array) -> dict[str, Any] | None:
    """How a column of a side table becomes a field, unless its values are all alike or nearly all different."""
    if lists.is_list(column):
        return {"ids": "vocabulary", "holds": "bag"} if not pa.types.is_nested(column.type.value_type) else None
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        return None
    num_distinct = pc.count_distinct(column).as_py()
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or cells.is_text(column)
    if num_distinct > _QUANTILES and is_numeric and not cells.numbers(column, "")[1]:
        return {"ids": "buckets", "quantiles": _QUANTILES}
    return {"ids": "vocabulary"} if 1 < num_distinct <= len(column) / 2 else None


def _training_lines(most_users: float, most_items: float) -> list[str]:
    """The sections on the model and its training, to suit the size of the data."""
    batch_size = int(np.clip(2 ** round(np.log2(most_users / 30)), 32, 2048))
    epochs = 30 if most_users < 10**6 else 5
    model: dict[str, object] = {"name": "two_tower", "dim": 128 if most_items >= 2000 else 64}
    reason = "ranks a user's items among all items"
    if most_items > 2 * _NEGATIVES:
        model["negatives"] = _NEGATIVES
        reason = "training ranks a user's items against random ones, since there are many"
    return [
        setting_line(0, "model", model, reason),
        setting_line(0, "embeddings", {"optimizer": {"name": "rowwise_adagrad", "lr": 0.05}}),
        setting_line(0, "optimizer", {"name": "adam", "lr": 0.002}, "for the layers that features pass through"),
        setting_line(0, "schedule", {"decay_epochs": epochs, "power": 1}, "change it together with train.epochs"),
        setting_line(0, "train", {"batch_size": batch_size, "epochs": epochs}, "a row of a batch is a user"),
        setting_line(0, "eval", {"each_epoch": False, "at": [0.25, 0.5, 0.75]}),
        setting_line(0, "checkpoint", {"every_epochs": None}, "epochs are short; it still saves every ten minutes"),
    ]
