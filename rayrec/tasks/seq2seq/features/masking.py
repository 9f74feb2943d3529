"""Hiding tokens from the encoder, as in MASS (Song et al., 2019).

Every draw is a hash of a seed and of the sentence itself, so it is the same whichever worker has the sentence.
"""

from itertools import count

import numpy as np

from rayrec.data.ragged import Ragged
from rayrec.kernels.jit import mix64
from rayrec.models.seq2seq.tokens import MASK, POSITION, TOKEN, as_columns, only, visible
from rayrec.tasks.seq2seq.features.config import MaskingConfig

_mix = mix64.py_func  # on whole arrays


class _Draws:
    """Uniform random numbers in [0, 1), for each sentence or each token. Every call gives fresh ones."""

    def __init__(self, source: Ragged, seed: tuple[int, int]) -> None:
        tokens, self._positions = source.values.astype(np.uint64).T
        self._rows = source.row_numbers()
        self._calls = count(1)
        self._keys = np.repeat(np.random.SeedSequence(seed).generate_state(1, np.uint64), len(source))
        np.add.at(self._keys, self._rows, _mix(tokens << np.uint64(32) | self._positions))

    def for_sentences(self) -> np.ndarray:
        return self._uniform(self._keys)

    def for_tokens(self) -> np.ndarray:
        return self._uniform(_mix(self._keys)[self._rows] + self._positions)

    def _uniform(self, keys: np.ndarray) -> np.ndarray:
        return (_mix(_mix(keys) + np.uint64(next(self._calls))) >> np.uint64(11)) / 2**53


def mask_tokens(source: Ragged, probability: float, seed: tuple[int, int]) -> Ragged:
    """The sentences with each token hidden from the encoder with this probability."""
    return visible(source, _Draws(source, seed).for_tokens() >= probability)


def mask_spans(source: Ragged, config: MaskingConfig, num_tokens: int, seed: tuple[int, int]) -> dict[str, Ragged]:
    """Sentences as examples: the `source` lacks a span, which the `decoder` writes at its own positions."""
    draws = _Draws(source, seed)
    lengths = source.lengths
    rows = source.row_numbers()
    tokens = source.values[:, TOKEN]
    positions = source.values[:, POSITION]
    span_lengths = np.clip(config.length or np.round(config.ratio * lengths), 1, lengths).astype(np.int64)
    span_lengths = np.where(draws.for_sentences() < config.whole_sentence, lengths, span_lengths)
    starts = (draws.for_sentences() * (lengths - span_lengths + 1)).astype(np.int64)
    hidden = (positions >= starts[rows]) & (positions < (starts + span_lengths)[rows])
    decoder_starts = np.maximum(starts - 1, 0) if config.style == "loose" else starts
    first = decoder_starts[rows]
    encoder_tokens = np.where(hidden, MASK, tokens)
    decoder_tokens = np.where(positions == first, MASK, np.roll(tokens, 1))
    if config.style == "mass":
        # On each side, a tenth of the span is replaced by `instead`, and another tenth by random tokens.
        tenth = (span_lengths // 10)[rows]
        for side, instead in ((encoder_tokens, tokens), (decoder_tokens, MASK)):
            ranks = np.empty(len(rows), np.int64)  # a random order of each span, ahead of the rest of its sentence
            ranks[np.lexsort((draws.for_tokens(), ~hidden, rows))] = positions
            random = MASK + 1 + (draws.for_tokens() * (num_tokens - MASK - 1)).astype(np.int64)
            side[:] = np.select([ranks < tenth, ranks < 2 * tenth], [instead, random], side)
    return {
        "source": visible(as_columns(source, encoder_tokens, positions), encoder_tokens != MASK),
        "decoder": only(as_columns(source, decoder_tokens, positions, tokens), hidden | (positions == first)),
    }
