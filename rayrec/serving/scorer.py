"""One model scoring the rows of several requests in one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.raw_rows import RawRows
from rayrec.data.rows import concat_rows
from rayrec.inference.frames import list_as_arrow
from rayrec.inference.model import Model
from rayrec.profiles.window import DriftWindow
from rayrec.serving.encoding import RequestEncoder
from rayrec.serving.limits import Limits
from rayrec.serving.parsing import RequestRows
from rayrec.serving.requests import Answer, OutputColumn, RequestError
from rayrec.tasks.base import PredictOptions


class Scorer:
    """Gives each request the columns of `predict` for its own rows."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model = model
        self.window: DriftWindow | None = None
        """What is told of each batch, if anything is."""
        self._encoder = RequestEncoder(model, limits)
        no_rows, _ = model.encode_raw(RawRows(0, {}, {}, list_as_arrow))
        schema = model.predict_rows(no_rows, PredictOptions()).schema
        self.outputs = [OutputColumn(field.name, field.type) for field in schema]

    def score(self, requests: Sequence[RequestRows], options: PredictOptions) -> list[Answer | RequestError]:
        parts, order, errors = self._encoder.encode(requests)
        outcomes: list[Any] = [None] * len(requests)
        for place, error in errors.items():
            outcomes[place] = error
        if not parts:
            return outcomes
        rows = parts[0] if len(parts) == 1 else concat_rows(parts)
        batches = self.model.predict_batches(rows, options)
        predictions = {name: _joined([batch[name] for batch in batches]) for name in batches[0]}
        if self.window:
            is_filtered = options.exclude_seen or options.offered is not None
            self.window.observe(rows, None if is_filtered else predictions)
        columns = [(name, _as_answer(values)) for name, values in predictions.items()]
        start = 0
        for place in order:
            stop = start + requests[place].num_rows
            outcomes[place] = {name: values[start:stop] for name, values in columns}
            start = stop
        return outcomes


def _joined(parts: list[Any]) -> pa.Array | np.ndarray:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def _as_answer(values: pa.Array | np.ndarray) -> np.ndarray | list[Any]:
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values)
    return values.to_numpy(zero_copy_only=False) if pa.types.is_floating(values.type) else values.to_pylist()
