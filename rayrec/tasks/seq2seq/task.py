"""Writing one sequence from another, and pre-training for that on plain text."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.ragged import Ragged
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose, Rows, count_rows
from rayrec.data.source import Source
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.errors import UserError
from rayrec.models.seq2seq.config import TransformerConfig
from rayrec.models.seq2seq.packing import encoder_input, forced_input
from rayrec.models.seq2seq.tokens import NO_TARGET, TARGET, as_text, is_empty, only
from rayrec.models.seq2seq.transformer import Transformer
from rayrec.ops.softmax import full_softmax_loss, score_blocks
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.tasks.base import Metrics, Network, PredictOptions, Task
from rayrec.tasks.seq2seq.decoding import in_parts, write
from rayrec.tasks.seq2seq.features.config import TextFeatures
from rayrec.tasks.seq2seq.features.encoder import TextEncoder
from rayrec.tasks.seq2seq.features.layouts import open_text
from rayrec.tasks.seq2seq.features.masking import mask_spans, mask_tokens
from rayrec.tasks.seq2seq.features.survey import survey
from rayrec.tasks.seq2seq.features.vocabulary import known_vocabulary
from rayrec.tasks.seq2seq.metrics import ROUGES, TextScorer

_SCORING_SEED = (0, 0)  # validation hides the same spans every time


class Seq2SeqTask(Task):
    features_type = TextFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {"transformer": TransformerConfig}
    keys_for_scoring = (
        *(f"features.{key}" for key in ("source", "target", "read_masks", "bleu_tokenizer")),
        *(f"model.{key}" for key in ("beam_width", "length_penalty", "max_decode_length")),
    )
    keys_beside_weights = (
        *keys_for_scoring,
        *(f"features.{key}" for key in ("max_length", "pretrain", "masking.")),
        *(f"model.{key}dropout" for key in ("", "attention_", "activation_")),
        *(f"model.{key}" for key in ("ngram_loss", "init_range", "label_smoothing")),
    )

    def __init__(
        self, features: TextFeatures, model: TransformerConfig, embeddings: EmbeddingsConfig, fitted_state: FittedState
    ) -> None:
        if embeddings != EmbeddingsConfig():
            raise ValueError("a Transformer's tokens are dense weights: set model.dim and optimizer, not embeddings")
        if model.ngram and model.max_positions < features.max_length:
            raise ValueError(f"model.max_positions must be at least features.max_length, {features.max_length}")
        self.features, self.model, self.fitted_state, self.needs_preparing = (
            features,
            model,
            fitted_state,
            not fitted_state,
        )
        self.vocabulary = known_vocabulary(features.vocabulary, fitted_state)
        of_text = () if features.pretrain else ("bleu", *ROUGES)
        self.higher_is_better = dict.fromkeys(of_text, True) | {"perplexity": False}

    def encoder(self, purpose: Purpose = "train") -> TextEncoder:
        return TextEncoder(self.features, self.vocabulary, purpose)

    def source(
        self,
        inputs: Sequence[str],
        encoder: Encoder,
        data: DataConfig,
        seed: int | None = None,
        columns: Columns | None = None,
    ) -> Source:
        if self.features.vocabulary.kind == "ids":
            return Source(inputs, encoder, data, seed, columns)
        data = data.expecting([self.features.source, self.features.target])
        return Source(open_text(inputs, self.features, columns or encoder.columns, data), encoder, data, seed, columns)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        if len(inputs) > 1 and not self.features.pretrain:
            self._scorer()  # a missing library should not cost an epoch
        return survey(inputs["train"], self.encoder(), rejects, run)

    def build_model(self) -> nn.Module:
        return Transformer(self.model, self._num_tokens)

    def table_rows(self) -> dict[str, list[int] | None]:
        return {}

    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        """A target is a token in a stream."""
        vectors, config = _model_of(network).tokens.weight, self.model
        if not count_rows(rows):
            return vectors[:0].sum(), 0
        source, decoder = self._masked(rows, network.step_seed)
        if self.features.masking.source_tokens and not self.features.pretrain:
            source = mask_tokens(source, self.features.masking.source_tokens, network.step_seed)
        states, numbers = _forced(network, source, decoder, config.trained_streams)
        targets = network.group.to_device(numbers)
        with network.autocast():
            loss = full_softmax_loss(states, vectors, targets)
        if config.label_smoothing:
            # Each token gets this share. The sum of a row's logits is one more product, so no logits are needed.
            share = config.label_smoothing / (len(vectors) - (config.ngram == 0))
            gaps = len(vectors) * vectors.index_select(0, targets.clamp(min=0)) - vectors.sum(0)
            loss = loss + share * (states * gaps).sum(1).where(targets != NO_TARGET, 0).sum()
        return loss, int((numbers != NO_TARGET).sum())

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """Perplexity is that of the stream that decodes, without smoothing."""
        source, decoder = self._masked(rows, _SCORING_SEED)
        surprise = np.zeros(len(source))
        for part in in_parts(np.maximum(source.lengths, decoder.lengths), network.group.device):
            if decoder.lengths[part].any():
                surprise[part] = _surprise(network, source.take(part), decoder.take(part))
        observed = {"surprise": surprise, "tokens": only(decoder, decoder.values[:, TARGET] != NO_TARGET).lengths}
        if self.features.pretrain:
            return observed
        return observed | self._scorer().observe(self._write(network, source), as_text(rows["reference"]))

    def metrics(self, observed: Rows) -> Metrics:
        tokens = int(observed["tokens"].sum())
        perplexity = math.exp(min(observed["surprise"].sum() / tokens, 700)) if tokens else None
        return ({} if self.features.pretrain else self._scorer().metrics(observed)) | {"perplexity": perplexity}

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        if self.features.pretrain:
            raise UserError("This model is only pre-trained. Fine-tune it on pairs, with train.init_from, to use it.")
        return {"text": pa.array(self._write(network, rows["source"]), pa.string())}

    @property
    def _num_tokens(self) -> int:
        return len(self.vocabulary) if self.vocabulary else self.features.vocabulary.size

    def _scorer(self) -> TextScorer:
        return TextScorer(self.features.bleu_tokenizer)

    def _masked(self, rows: Rows, seed: tuple[int, int]) -> tuple[Ragged, Ragged]:
        if self.features.pretrain:
            rows = mask_spans(rows["source"], self.features.masking, self._num_tokens, seed)
        return rows["source"], rows["decoder"]

    def _write(self, network: Network, source: Ragged) -> list[str]:
        """An empty source gets an empty text."""
        assert self.vocabulary
        texts, rows = [""] * len(source), np.flatnonzero(~is_empty(source))
        max_length = self.model.max_decode_length or self.features.max_length
        with network.autocast():
            written = write(_model_of(network), source.take(rows), max_length, network.group.to_device)
        for row, tokens in zip(rows, written, strict=True):
            texts[row] = self.vocabulary.decode(tokens)
        return texts


def _forced(network: Network, source: Ragged, decoder: Ragged, streams: int) -> tuple[torch.Tensor, np.ndarray]:
    """The decoder's states when it is given the right tokens, and the target of each."""
    target, numbers = forced_input(source, decoder, streams, network.group.to_device)
    return network.forward(encoder_input(source, network.group.to_device), target), numbers


def _surprise(network: Network, source: Ragged, decoder: Ragged) -> np.ndarray:
    """Each row's negative log-likelihood."""
    model = _model_of(network)
    states, numbers = _forced(network, source, decoder, model.config.decoding_streams)
    targets = network.group.to_device(numbers)
    losses = [
        nn.functional.cross_entropy(logits, targets[block], ignore_index=NO_TARGET, reduction="none")
        for block, logits in score_blocks(states, model.tokens.weight)
    ]
    return np.bincount(decoder.row_numbers(), torch.cat(losses)[: len(decoder.values)].cpu().numpy(), len(decoder))


def _model_of(network: Network) -> Transformer:
    assert isinstance(network.model, Transformer)
    return network.model
