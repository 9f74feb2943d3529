"""Opening the inputs of a sequence-to-sequence model, and fitting its vocabulary."""

from collections.abc import Mapping, Sequence

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose
from rayrec.data.source import Source
from rayrec.models.seq2seq.tokens import TOKEN, UNKNOWN
from rayrec.storage import Location
from rayrec.tasks.inputs import TaskInputs
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.encoder import TextEncoder
from rayrec.tasks.seq2seq.features.layouts import open_text
from rayrec.tasks.seq2seq.features.survey import survey
from rayrec.tasks.seq2seq.features.vocabulary import known_vocabulary
from rayrec.tasks.seq2seq.metrics import TextScorer
from rayrec.tasks.watched import Watched


class TextInputs(TaskInputs):
    """Parallel text, plain text to pre-train on, or examples that are token ids already."""

    def __init__(self, features: TextFeatures, fitted_state: FittedState) -> None:
        self.features = features
        self.needs_preparing = not fitted_state
        self.vocabulary = known_vocabulary(features.vocabulary, fitted_state)

    def encoder(self, purpose: Purpose = "train") -> TextEncoder:
        return TextEncoder(self.features, self.vocabulary, purpose)

    def watched(self, purpose: Purpose = "predict") -> list[Watched]:
        assert self.vocabulary
        name = "src" if self.features.vocabulary.kind == "ids" else self.features.source
        size = len(self.vocabulary)
        return [
            Watched(name, "id", "source", TOKEN, role="source", unknown=UNKNOWN, num_ids=size, end_marks=1),
            Watched(f"{name} (length)", "length", "source", role="length", end_marks=1),
        ]

    def _open_files(
        self, inputs: Sequence[str], encoder: Encoder, data: DataConfig, columns: Columns | None = None
    ) -> Source:
        if self.features.vocabulary.kind == "ids":
            return Source(inputs, encoder, data, columns=columns)
        data = data.expecting([self.features.source, self.features.target])
        opened = open_text(inputs, self.features, columns or encoder.columns, data)
        return Source(opened, encoder, data, columns=columns)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        if len(inputs) > 1 and not self.features.pretrain:
            TextScorer(self.features.bleu_tokenizer)  # a missing library should not cost an epoch
        return survey(inputs["train"], self.encoder(), rejects, run)
