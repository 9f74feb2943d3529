"""Examples as the Transformer takes them: a row for each token in each stream, and who attends to whom.

Stream 0 is the main one, which reads the tokens. Predicting stream n is stream n + 1 here. A sequence's rows are its
main stream, then each predicting stream. A few idle rows at the end bring their number to a usual one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.models.seq2seq.tokens import NO_TARGET, POSITION, START, TARGET, TOKEN
from rayrec.ops.attention import AttentionLayout
from rayrec.ops.matmul import usual_rows

ToDevice = Callable[[np.ndarray], torch.Tensor]


class EncoderInput(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    pattern: AttentionLayout


class Patterns(NamedTuple):
    own: AttentionLayout
    source: AttentionLayout


class DecoderInput(NamedTuple):
    tokens: torch.Tensor
    positions: torch.Tensor
    streams: torch.Tensor
    patterns: Patterns
    wanted: torch.Tensor  # the rows that predict. The last layer computes no others
    wanted_patterns: Patterns


class _Places(NamedTuple):
    """For each row of the decoder."""

    sequences: np.ndarray
    streams: np.ndarray
    steps: np.ndarray  # from 0 in each sequence
    first_keys: np.ndarray  # where the main stream of its sequence starts among the keys
    own_keys: np.ndarray


def encoder_input(source: Ragged, to_device: ToDevice) -> EncoderInput:
    tokens, positions = (to_device(_filled(source.values[:, column])) for column in (TOKEN, POSITION))
    rows = source.row_numbers()
    return EncoderInput(tokens, positions, _pattern(rows, _whole(source, rows), to_device))


def forced_input(source: Ragged, decoder: Ragged, streams: int, to_device: ToDevice) -> tuple[DecoderInput, np.ndarray]:
    """All steps at once, with the right tokens given. Also the target of each wanted row, or NO_TARGET."""
    rows = Ragged.of_lengths(decoder.lengths * (1 + streams), np.empty(len(decoder.values) * (1 + streams), bool))
    sequences = rows.row_numbers()
    own_streams, steps = np.divmod(rows.positions(), decoder.lengths[sequences])
    starts = decoder.offsets[sequences]
    values = decoder.values[starts + steps]
    # At the start of a masked span, a stream that sees fewer tokens would only repeat the work of the one before.
    repeats = (decoder.values[starts, TOKEN] != START) & (steps < own_streams - 1)
    targets = np.where(repeats, NO_TARGET, values[:, TARGET])[own_streams >= min(streams, 1)]
    places = _Places(sequences, own_streams, steps, rows.offsets[sequences], np.arange(len(steps)))
    packed = _decoder_input(values[:, TOKEN], values[:, POSITION], places, _whole(source, sequences), to_device)
    return packed, _filled(targets, NO_TARGET)


def next_input(
    source: Ragged, owners: np.ndarray, tokens: np.ndarray, step: int, streams: int, to_device: ToDevice
) -> DecoderInput:
    """One step of hypotheses for the sources `owners`. Each one's keys are its earlier steps, then these rows."""
    sequences, own_streams = np.divmod(np.arange(len(tokens) * (1 + streams)), 1 + streams)
    steps, first_keys = np.full(len(sequences), step), sequences * (step + 1 + streams)
    places = _Places(sequences, own_streams, steps, first_keys, first_keys + step + own_streams)
    return _decoder_input(tokens[sequences], steps, places, _whole(source, owners[sequences]), to_device)


def _decoder_input(
    tokens: np.ndarray, positions: np.ndarray, places: _Places, source_keys: np.ndarray, to_device: ToDevice
) -> DecoderInput:
    sequences, streams, steps, first_keys, own_keys = places
    predicts = streams > 0
    seen = np.maximum(steps - np.maximum(streams - 1, 0), 0) + 1
    own = np.stack([first_keys, seen, np.where(predicts, own_keys, -1), steps + predicts], axis=1)
    wanted = np.flatnonzero(predicts) if predicts.any() else np.arange(len(streams))
    every, last = (
        Patterns(*(_pattern(sequences[rows], keys[rows], to_device) for keys in (own, source_keys)))
        for rows in (slice(None), wanted)
    )
    tensors = [to_device(_filled(each)) for each in (tokens, positions + predicts, streams, wanted)]
    return DecoderInput(tensors[0], tensors[1], tensors[2], every, tensors[3], last)


def _whole(source: Ragged, owners: np.ndarray) -> np.ndarray:
    """Rows of a pattern that see all of their source."""
    return np.stack(np.broadcast_arrays(source.offsets[owners], source.lengths[owners], -1, 0), axis=1)


def _pattern(sequences: np.ndarray, queries: np.ndarray, to_device: ToDevice) -> AttentionLayout:
    offsets = np.append(np.flatnonzero(np.diff(sequences, prepend=-1)), len(sequences))
    first, seen, own, _ = queries.T
    most_queries, most_keys = np.diff(offsets).max(initial=0), np.maximum(seen, own - first + 1).max(initial=0)
    return AttentionLayout(to_device(queries), to_device(offsets), int(most_queries), int(most_keys))


def _filled(values: np.ndarray, idle: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full(usual_rows(len(values)) - len(values), idle)], dtype=np.int64)
