"""Writing rows as a click model sees them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rayrec.data.blocks import Encoded
from rayrec.data.rejects import Rejects
from rayrec.errors import UserError
from rayrec.inference.files import Runner, in_this_process, open_files
from rayrec.inference.output import Output
from rayrec.training.config import Config


def encode_files(config: Config, inputs: Sequence[str], out: str, run: Runner = in_this_process) -> tuple[int, str]:
    if (task := config.build_task()).needs_preparing:
        raise UserError("encode is for click configs: a session model's numbers depend on all of its training data.")
    with open_files(task, "train", inputs, config.data) as opened:
        output = Output(out, opened.files, [".parquet"])
        tables = opened.results(_as_table, Rejects([opened.source], config.data.max_bad_rows), run)
        return output.write(tables), str(output.location)


def _as_table(encoded: Encoded) -> pa.Table:
    return pa.table({name: _as_column(array) for name, array in encoded.rows.items()})


def _as_column(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    return pa.ListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int32) * array.shape[1], array.ravel())
