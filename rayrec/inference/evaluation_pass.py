"""One pass of a model over labelled files, which keeps a few bytes of each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import load_config
from rayrec.data.config import DataConfig, absolute_inputs
from rayrec.data.rejects import Rejects
from rayrec.data.rows import ORIGIN, Rows, concat_rows, count_rows
from rayrec.errors import UserError
from rayrec.inference.files import EncodedChunk, Scorer, open_files
from rayrec.inference.runner import Runner
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fields import keys_of
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.click.weights import all_have_weights, find_weights, reads_weights
from rayrec.tasks.session.features.vocabulary import item_text

MAX_VALUES = 10_000
GROUP = "group"
_NO_GROUPS = {"features.group": None, "eval.metric": None}


@dataclass
class Observed:
    """Arrays have an entry for each example. A row of clicks is one; a session, one for each click but its first."""

    rows: Rows
    """What the task observed, and with a group column its key as GROUP."""
    origins: np.ndarray
    """The number of its row in the input, where bad rows count too."""
    values: dict[str, tuple[list[str], np.ndarray]]
    """For each column to report by: its distinct values, and the number of each example's."""
    rejected: np.ndarray
    """The numbers of the bad rows."""
    snapshot: Snapshot
    """The model, with the columns of groups and weights that it read."""

    @property
    def weight_column(self) -> str | None:
        return getattr(self.snapshot.config.features, "weight", None)


def observe_files(
    snapshot: Snapshot,
    inputs: Sequence[str],
    data: DataConfig,
    run: Runner,
    group: str | None = None,
    by: Sequence[str] = (),
    see: Callable[[pa.Table], None] | None = None,
    weight: str | None = None,
) -> Observed:
    """`group` and `weight` replace the model's own columns. `see` is shown the good rows as they were read."""
    if snapshot.config.task == "click":
        group = group or _verbatim_group(snapshot)
        snapshot, data = _for_these_files(snapshot, inputs, data, group, weight)
    elif weight:
        raise UserError("--weight is for click models.")
    parts, origins, rejected, num_read = [], [], [], 0
    numbers: dict[str, dict[str, int]] = {name: {} for name in by}
    codes: dict[str, list[np.ndarray]] = {name: [] for name in by}
    with open_files(snapshot.build_task(), "evaluate", inputs, data, [*by, *filter(None, [group])]) as opened:
        named = opened.columns
        observe = partial(_observe, Scorer(snapshot), named.get(group or ""), {n: named[n] for n in by}, bool(see))
        for part in opened.results(observe, Rejects([opened.source], data.max_bad_rows), run):
            parts.append(part.rows)
            own, bad = num_read + np.flatnonzero(part.usable), num_read + np.flatnonzero(~part.usable)
            num_read += len(part.usable)
            origins.append(own[part.origins].astype(np.min_scalar_type(num_read)))
            rejected.append(bad)
            for name, coded in part.values.items():
                codes[name].append(_numbered(coded, numbers[name], name)[part.origins])
            if see:
                see(part.table)
    if not sum(map(count_rows, parts)):
        raise UserError(f"{', '.join(inputs)} holds no usable rows.")
    values = {name: (list(numbers[name]), np.concatenate(codes[name])) for name in by}
    return Observed(concat_rows(parts), np.concatenate(origins), values, np.concatenate(rejected), snapshot)


def _verbatim_group(snapshot: Snapshot) -> str | None:
    """The group column of a model that takes ids as they are written, and so would make one group of every `NULL`."""
    features = snapshot.config.features
    assert isinstance(features, ClickFeatures)
    if features.spelling == "verbatim" and features.group in ClickEncoder(features, "evaluate").columns:
        return features.group
    return None


def _for_these_files(
    snapshot: Snapshot, inputs: Sequence[str], data: DataConfig, group: str | None, weight: str | None
) -> tuple[Snapshot, DataConfig]:
    """A click model that asks the files only for the groups and weights that will be used, and how to read them."""
    if group and group != getattr(snapshot.config.features, "group", None):
        snapshot = snapshot.with_config(load_config(snapshot.config, _NO_GROUPS))
    task = snapshot.build_task()
    assert isinstance(task, ClickTask)
    encoder, own = task.inputs.encoder("evaluate"), task.features.weight
    data = data.expecting(task.inputs.usual_columns())  # without a header, the weights keep their place even if unread
    if weight in task.features.constants:
        raise UserError(f"--weight {weight}: features.constants gives that column one value in every row.")
    if not weight and snapshot.config.eval.weighted and reads_weights(encoder):
        weight = own if all_have_weights([find_weights(absolute_inputs(inputs), encoder, data)], own) else None
    if weight or own:
        changes = {"features.weight": weight, "eval.weighted": True}
        snapshot = snapshot.with_config(load_config(snapshot.config, changes))
    return snapshot, data


@dataclass
class _Part:
    rows: Rows
    origins: np.ndarray | slice  # in the table
    usable: np.ndarray
    values: dict[str, pa.DictionaryArray]
    table: pa.Table | None


def _observe(scorer: Scorer, group: str | None, by: dict[str, str], with_table: bool, encoded: EncodedChunk) -> _Part:
    table, origins = encoded.table, encoded.rows.get(ORIGIN, slice(None))
    rows = scorer.model.evaluate_rows(encoded.rows)
    if group:
        rows[GROUP] = keys_of(table[group], group, 0)[origins]
    values = {name: item_text(table[column], name).dictionary_encode() for name, column in by.items()}
    return _Part(rows, origins, encoded.usable(), values, table if with_table else None)


def _numbered(coded: pa.DictionaryArray, numbers: dict[str, int], name: str) -> np.ndarray:
    own = [numbers.setdefault(value, len(numbers)) for value in coded.dictionary.to_pylist()]
    if len(numbers) > MAX_VALUES:
        raise UserError(f"--by {name}: the column has more than {MAX_VALUES:,} values. For users, try --group.")
    return np.array(own, np.int16)[coded.indices.to_numpy()]
