"""Generating one sequence from another, and pre-training for that on plain text."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, count_rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.errors import UserError
from rayrec.models.seq2seq.config import TransformerConfig
from rayrec.models.seq2seq.packing import DecoderInput, EncoderInput, encoder_input, forced_input
from rayrec.models.seq2seq.tokens import NO_TARGET, TARGET, as_text, is_empty, only
from rayrec.models.seq2seq.transformer import Transformer
from rayrec.ops.softmax import full_softmax_loss, score_blocks
from rayrec.settings import Settings
from rayrec.tasks.base import Metrics, PredictOptions, StepSeed, Task
from rayrec.tasks.comparison import BlockComparison
from rayrec.tasks.network import Network
from rayrec.tasks.seq2seq.decoding import generate, in_parts
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.masking import mask_spans, mask_tokens
from rayrec.tasks.seq2seq.inputs import TextInputs
from rayrec.tasks.seq2seq.metrics import ROUGES, TextScorer

if TYPE_CHECKING:  # training does not need it
    from rayrec.tasks.seq2seq.check import TextChecks

_SCORING_SEED = (0, 0)  # validation hides the same spans every time


class TeacherForced(NamedTuple):
    """Examples whose decoder is given the right tokens."""

    encoder: EncoderInput
    decoder: DecoderInput
    targets: torch.Tensor
    """For each state that the decoder gives, its token or NO_TARGET."""


class TextBatch(NamedTuple):
    """A rank's examples of one step."""

    forced: TeacherForced | None
    """None if the rank has no rows."""
    num_targets: int


class Seq2SeqTask(Task[TextBatch]):
    """A target text from a source text, or a hidden span from the rest of its sentence."""

    gives_scores = False
    features_type = TextFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {"transformer": TransformerConfig}

    features: TextFeatures
    model: TransformerConfig
    inputs: TextInputs

    def __init__(
        self,
        features: TextFeatures,
        model: TransformerConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        if embeddings != EmbeddingsConfig():
            raise ValueError("a Transformer's tokens are dense weights: set model.dim and optimizer, not embeddings")
        if model.ngram and model.max_positions < features.max_length:
            raise ValueError(f"model.max_positions must be at least features.max_length, {features.max_length}")
        super().__init__(features, model, embeddings, fitted_state, weighted_metrics)
        self.inputs = TextInputs(features, fitted_state)
        self.vocabulary = self.inputs.vocabulary
        text_metrics = () if features.pretrain else ("bleu", *ROUGES)
        self.higher_is_better = dict.fromkeys(text_metrics, True) | {"perplexity": False}

    def build_model(self) -> nn.Module:
        return Transformer(self.model, self._num_tokens)

    def collate(self, rows: Rows, seed: StepSeed) -> TextBatch:
        """Mask and pack the examples. Each token counts as a target once in every stream that predicts it."""
        if not count_rows(rows):
            return TextBatch(None, 0)
        source, decoder = self._masked(rows, seed)
        if self.features.masking.source_tokens and not self.features.pretrain:
            source = mask_tokens(source, self.features.masking.source_tokens, seed)
        forced = _teacher_forced(source, decoder, self.model.trained_streams)
        return TextBatch(forced, int((forced.targets != NO_TARGET).sum()))

    def loss(self, network: Network, batch: TextBatch) -> torch.Tensor:
        vectors = _model_of(network).tokens.weight
        config = self.model
        if batch.forced is None:
            return vectors[:0].sum()
        states = network.forward(batch.forced.encoder, batch.forced.decoder)
        targets = batch.forced.targets
        with network.autocast():
            loss = full_softmax_loss(states, vectors, targets)
        if config.label_smoothing:
            # Each token gets this share. The sum of a row's logits is one more product, so no logits are needed.
            num_sharing = len(vectors) if config.ngram else len(vectors) - 1
            share = config.label_smoothing / num_sharing
            gaps = len(vectors) * vectors.index_select(0, targets.clamp(min=0)) - vectors.sum(0)
            loss = loss + share * (states * gaps).sum(1).where(targets != NO_TARGET, 0).sum()
        return loss

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """Each row's terms of perplexity, BLEU and ROUGE. Perplexity is the decoding stream's, without smoothing."""
        source, decoder = self._masked(rows, _SCORING_SEED)
        nll = np.zeros(len(source))
        for part in in_parts(np.maximum(source.lengths, decoder.lengths), network.group.device):
            if decoder.lengths[part].any():
                nll[part] = _negative_log_likelihoods(network, source.take(part), decoder.take(part))
        observed = {"nll": nll, "tokens": only(decoder, decoder.values[:, TARGET] != NO_TARGET).lengths}
        if self.features.pretrain:
            return observed
        return observed | self._scorer().observe(self._generate(network, source), as_text(rows["reference"]))

    def metrics(self, observed: Rows) -> Metrics:
        tokens = int(observed["tokens"].sum())
        perplexity = math.exp(min(observed["nll"].sum() / tokens, 700)) if tokens else None
        return ({} if self.features.pretrain else self._scorer().metrics(observed)) | {"perplexity": perplexity}

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        if self.features.pretrain:
            raise UserError("This model is only pre-trained. Fine-tune it on pairs, with train.init_from, to use it.")
        return {"text": pa.array(self._generate(network, rows["source"]), pa.string())}

    def comparison(self, other: Self) -> BlockComparison:
        """Compares the metrics that mean the same for both models."""
        shared = {name: higher for name, higher in self.higher_is_better.items() if name in other.higher_is_better}
        if self.features.bleu_tokenizer != other.features.bleu_tokenizer:
            shared.pop("bleu", None)
        if not self._predicts_same_tokens(other):
            del shared["perplexity"]
        return BlockComparison(self.metrics, other.metrics, shared)

    def checks(self) -> "TextChecks":
        from rayrec.tasks.seq2seq.check import TextChecks

        return TextChecks(self.inputs)

    def _predicts_same_tokens(self, other: Self) -> bool:
        """Whether both models cut a text into the same targets, without which their perplexities do not compare."""
        keys = ["vocabulary", "max_length", "pretrain"]
        if self.features.pretrain:
            keys.append("masking")
        return (
            all(getattr(self.features, key) == getattr(other.features, key) for key in keys)
            and self.fitted_state.keys() == other.fitted_state.keys()
            and all(np.array_equal(array, other.fitted_state[name]) for name, array in self.fitted_state.items())
        )

    @property
    def _num_tokens(self) -> int:
        return len(self.vocabulary) if self.vocabulary else self.features.vocabulary.size

    def _scorer(self) -> TextScorer:
        return TextScorer(self.features.bleu_tokenizer)

    def _masked(self, rows: Rows, seed: StepSeed) -> tuple[Ragged, Ragged]:
        """The encoder's and the decoder's tokens. Pre-training makes both by hiding spans of the source."""
        if self.features.pretrain:
            rows = mask_spans(rows["source"], self.features.masking, self._num_tokens, seed)
        return rows["source"], rows["decoder"]

    def _generate(self, network: Network, source: Ragged) -> list[str]:
        """The text that beam search finds for each source. An empty source gets an empty text."""
        assert self.vocabulary
        texts = [""] * len(source)
        rows = np.flatnonzero(~is_empty(source))
        max_length = self.model.max_decode_length or self.features.max_length
        with network.autocast():
            generated = generate(_model_of(network), source.take(rows), max_length, network.group.to_device)
        for row, tokens in zip(rows, generated, strict=True):
            texts[row] = self.vocabulary.decode(tokens)
        return texts


def _teacher_forced(source: Ragged, decoder: Ragged, streams: int) -> TeacherForced:
    decoder_input, targets = forced_input(source, decoder, streams, torch.from_numpy)
    return TeacherForced(encoder_input(source, torch.from_numpy), decoder_input, torch.from_numpy(targets))


def _negative_log_likelihoods(network: Network, source: Ragged, decoder: Ragged) -> np.ndarray:
    """For each row, the sum over its target tokens."""
    model = _model_of(network)
    forced = network.to_device(_teacher_forced(source, decoder, model.config.decoding_streams))
    states = network.forward(forced.encoder, forced.decoder)
    losses = [
        nn.functional.cross_entropy(logits, forced.targets[block], ignore_index=NO_TARGET, reduction="none")
        for block, logits in score_blocks(states, model.tokens.weight)
    ]
    return np.bincount(decoder.row_numbers(), torch.cat(losses)[: len(decoder.values)].cpu().numpy(), len(decoder))


def _model_of(network: Network) -> Transformer:
    assert isinstance(network.model, Transformer)
    return network.model
