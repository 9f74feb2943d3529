"""Opening, grouping and splitting the inputs of a session model."""

from collections.abc import Mapping, Sequence
from uuid import uuid4

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig, Holdout
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.preparation import FittedState, Prepared, RunWork, run_here
from rayrec.data.rejects import Rejects, check_first_rows
from rayrec.data.rows import Columns, Purpose
from rayrec.data.source import Source
from rayrec.storage import Location
from rayrec.tasks.inputs import TaskInputs, order_seed
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.encoder import SessionEncoder
from rayrec.tasks.session.features.grouping import SESSION, write_sessions
from rayrec.tasks.session.features.layouts import EventRows, open_input
from rayrec.tasks.session.features.splitting import split_sessions
from rayrec.tasks.session.features.vocabulary import Vocabulary

# Encoded bytes for a byte of input. The prefixes of long sessions take far more, so their blocks shrink.
_MOST_GROWTH = 4


class SessionInputs(TaskInputs):
    """Event logs and files of sessions, which are rewritten as Parquet before training."""

    def __init__(self, features: SessionFeatures, fitted_state: FittedState, causal: bool, graphs: bool) -> None:
        """`causal` and `graphs` say which examples the model takes. See SessionEncoder."""
        self.features, self._causal, self._graphs = features, causal, graphs
        self.needs_preparing = not fitted_state
        nothing = Vocabulary(pa.array([], pa.string()), np.zeros(0, np.int64), False)
        self.vocabulary = Vocabulary.from_arrays(fitted_state) if fitted_state else nothing

    def encoder(self, purpose: Purpose = "train") -> SessionEncoder:
        return SessionEncoder(self.features, self.vocabulary, purpose, self._causal, self._graphs)

    def can_hold_out(self, holdout: Holdout) -> bool:
        return holdout.is_latest

    def open(self, inputs: Sequence[str], data: DataConfig, name: str, seed: int | None) -> Source:
        return open_input(inputs, self.features, data)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        scratch, items = folder / f".parts-{uuid4().hex[:8]}", self.features.items
        try:
            parts = write_sessions(inputs["train"], items, scratch / "train", rejects, run)
            vocabulary, held_out = split_sessions(parts, self.features, data.holdout, self.vocabulary, folder, run)
            logs = [name for name in inputs if name != "train" and isinstance(inputs[name].encoder, EventRows)]
            for name in logs:
                for file in write_sessions(inputs[name], items, scratch / name, rejects, run).files:
                    (folder / name / file.name).write(file.read())
        finally:
            scratch.delete()
        return Prepared(vocabulary.to_arrays(), ["train", *["valid"] * held_out, *logs])

    def open_prepared(self, data: DataConfig, seed: int, folders: Mapping[str, Location]) -> dict[str, Source]:
        def open_in_blocks(name: str, block_mb: float) -> Source:
            encoder = self.encoder("train" if name == "train" else "evaluate")
            columns: Columns = encoder.columns | ({LAST_ONLY: "extra"} if name in folders else {})
            inputs = [str(folders[name])] if name in folders else given[name]
            own = data.model_copy(update={"format": None, "block_mb": block_mb})
            return Source(inputs, encoder, own, order_seed(data, name, seed), columns)

        given, sources = data.inputs, {}
        for name in {**given, **folders}:
            sources[name] = open_in_blocks(name, data.block_mb)
            if (growth := check_first_rows(sources[name])) > _MOST_GROWTH:
                sources[name] = open_in_blocks(name, max(0.01, data.block_mb * _MOST_GROWTH / growth))
        return sources

    def regroup(
        self, inputs: Sequence[str], data: DataConfig, scratch: Location, limit: int | None
    ) -> tuple[list[str], list[str]]:
        source = open_input(inputs, self.features, data)
        if not isinstance(source.encoder, EventRows):
            return list(inputs), []
        parts = write_sessions(source, self.features.items, scratch, Rejects([source], limit), run_here)
        return list(map(str, parts.files)), [SESSION]
