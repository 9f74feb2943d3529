"""Whether the files that a click model is judged on have its weight column.

Training files must have it. Others may not: logs that were down-sampled for training are often validated on whole.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from rayrec.data.columns import cells
from rayrec.data.config import SYNTHETIC, DataConfig, absolute_inputs
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Reader
from rayrec.data.formats.registry import open_reader, without_skipped_partitions
from rayrec.errors import UserError
from rayrec.tasks.evaluation import EvaluationSetup
from rayrec.tasks.features.encoder import ClickEncoder

Presence = dict[str, bool]
"""For each file, by its name, whether it gives weights."""

_FIRST_LOOK_MB = 1  # as `data.block_mb`, which makes chunks of a few hundred rows
_REMOTE_THREADS = 16


def evaluation_setup(
    encoder: ClickEncoder,
    inputs: Sequence[str],
    data: DataConfig,
    group: str | None,
    weight: str | None,
    weighted: bool,
) -> EvaluationSetup:
    """Settings with which a trained model asks `inputs` only for the groups and weights that will be used.

    `group` and `weight` replace the model's own columns. `weighted` is the config's `eval.weighted`.
    """
    features = encoder.features
    overrides: dict[str, object] = {}
    if not group and features.spelling == "verbatim" and features.group in encoder.columns:
        group = features.group  # with ids taken as they are written, every `NULL` would fall into one group
    if group and group != features.group:
        overrides |= {"features.group": None, "eval.metric": None}
        encoder = replace(encoder, features=features.model_copy(update={"group": None}))
    data = data.expecting(encoder.usual_columns)  # without a header, the weights keep their place even if unread
    if weight in features.constants:
        raise UserError(f"--weight {weight}: features.constants gives that column one value in every row.")
    if not weight and weighted and reads_weights(encoder):
        presence = find_weights(absolute_inputs(inputs), encoder, data)
        weight = features.weight if all_have_weights([presence], features.weight) else None
    if weight or features.weight:
        overrides |= {"features.weight": weight, "eval.weighted": True}
    return EvaluationSetup(data, group, weight or None, overrides)


def without_weights(encoder: ClickEncoder) -> ClickEncoder:
    return replace(encoder, features=encoder.features.model_copy(update={"weight": None}))


def reads_weights(encoder: ClickEncoder) -> bool:
    """Whether its weights come from the files, and not from a constant."""
    return bool(encoder.features.weight) and encoder.features.weight not in encoder.features.constants


def find_weights(inputs: Sequence[str], encoder: ClickEncoder, data: DataConfig) -> Presence:
    """Look into each file of `inputs`. Those without rows are left out, as they fit with any others."""
    data = data.model_copy(update={"block_mb": min(data.block_mb, _FIRST_LOOK_MB)})
    generated = [name for name in inputs if name.startswith(SYNTHETIC)]
    files = [file for name in inputs if name not in generated for file in find_files(name)]
    files = without_skipped_partitions(files, data)
    remote = any(not file.location.is_local for file in files)
    with ThreadPoolExecutor(_REMOTE_THREADS if remote else 1) as pool:
        answers = list(pool.map(lambda file: _gives_weights(file, encoder, data), files))
    presence = {str(file): gives for file, gives in zip(files, answers, strict=True) if gives is not None}
    return presence | dict.fromkeys(generated, False)


def all_have_weights(presences: Sequence[Presence], column: str | None) -> bool:
    """Whether rows that are judged together have weights. Refuses them if only some have.

    A file without the column may be a whole log, whose rows weigh 1, or a sampled one that lost its weights.
    """
    files = [file for presence in presences for file in presence.items()]
    having = [name for name, gives in files if gives]
    lacking = [name for name, gives in files if not gives]
    if having and lacking:
        raise UserError(
            f"{having[0]} has weights in column {column}, but {lacking[0]} has none, so it is unclear how much its "
            "rows count in the metrics. Give every file the column, or set eval.weighted=false to count each row once."
        )
    return bool(having)


def _gives_weights(file: InputFile, encoder: ClickEncoder, data: DataConfig) -> bool | None:
    """Whether a file has weights. None if it has no rows or cannot be read: whoever opens it next says why."""
    try:
        return _has_a_weight(open_reader(file, encoder.columns, data), encoder)
    except UserError as error:
        is_absent = " has no column " in str(error)
    try:
        reader = open_reader(file, without_weights(encoder).columns, data)
    except UserError:
        return None
    # A column that is there but unusable, as when two have its name, must not pass for an absent one.
    return not is_absent if any(reader.split_sizes()) else None


def _has_a_weight(reader: Reader, encoder: ClickEncoder) -> bool | None:
    """Whether any cell of the column is filled. Padded lines and optional columns give one that is wholly empty."""
    column = str(encoder.features.weight)
    has_rows = False
    for split in range(len(reader.split_sizes())):
        for chunk in reader.chunks(split):
            table = chunk.table()
            if table is None:
                table = chunk.inspect().table
            if len(table):
                weights, problems = cells.numbers(encoder.column_map.apply(table)[0][column], column)
                if problems or not np.isnan(weights).all():
                    return True
                has_rows = True
    return False if has_rows else None
