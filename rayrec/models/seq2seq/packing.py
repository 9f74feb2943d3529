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
from rayrec.ops.matmul import padded_row_count

ToDevice = Callable[[np.ndarray], torch.Tensor]


class EncoderInput(NamedTuple):
    """The source tokens of a batch, laid end to end."""

    tokens: torch.Tensor
    positions: torch.Tensor
    layout: AttentionLayout


class DecoderLayouts(NamedTuple):
    """Which keys the decoder's rows attend to, in its two kinds of attention."""

    own: AttentionLayout
    """For self-attention."""
    source: AttentionLayout


class DecoderInput(NamedTuple):
    """The decoder's rows of a batch, laid end to end."""

    tokens: torch.Tensor
    positions: torch.Tensor
    streams: torch.Tensor
    layouts: DecoderLayouts
    wanted: torch.Tensor
    """The rows that predict a token. The last layer computes no others."""
    wanted_layouts: DecoderLayouts


class _DecoderRows(NamedTuple):
    """Where each row of the decoder belongs."""

    sequences: np.ndarray
    streams: np.ndarray
    steps: np.ndarray  # from 0 in each sequence
    first_keys: np.ndarray  # where the main stream of its sequence starts among the keys
    self_keys: np.ndarray  # where the row itself is among the keys


def encoder_input(source: Ragged, to_device: ToDevice) -> EncoderInput:
    """The encoder's input, in which every token attends to its whole sequence."""
    sequences = source.row_numbers()
    return EncoderInput(
        tokens=to_device(_with_idle_rows(source.values[:, TOKEN])),
        positions=to_device(_with_idle_rows(source.values[:, POSITION])),
        layout=_layout(sequences, _whole_source(source, sequences), to_device),
    )


def forced_input(source: Ragged, decoder: Ragged, streams: int, to_device: ToDevice) -> tuple[DecoderInput, np.ndarray]:
    """The decoder's input for teacher forcing, and the target of each wanted row, or NO_TARGET.

    It holds all steps at once, in the main stream and in `streams` predicting ones.
    """
    layout = Ragged.of_lengths(decoder.lengths * (1 + streams), np.empty(len(decoder.values) * (1 + streams), bool))
    sequences = layout.row_numbers()
    row_streams, steps = np.divmod(layout.positions(), decoder.lengths[sequences])
    starts = decoder.offsets[sequences]
    values = decoder.values[starts + steps]
    # At the start of a masked span, a stream that sees fewer tokens would only repeat the work of the one before.
    repeats = (decoder.values[starts, TOKEN] != START) & (steps < row_streams - 1)
    targets = np.where(repeats, NO_TARGET, values[:, TARGET])[row_streams >= min(streams, 1)]
    rows = _DecoderRows(sequences, row_streams, steps, layout.offsets[sequences], np.arange(len(steps)))
    packed = _decoder_input(values[:, TOKEN], values[:, POSITION], rows, _whole_source(source, sequences), to_device)
    return packed, _with_idle_rows(targets, NO_TARGET)


def next_input(
    source: Ragged, owners: np.ndarray, tokens: np.ndarray, step: int, streams: int, to_device: ToDevice
) -> DecoderInput:
    """The decoder's input for one step of decoding.

    Each hypothesis has its newest token in `tokens` and the index of its source in `owners`. Its keys are its earlier
    steps, then these rows.
    """
    sequences, row_streams = np.divmod(np.arange(len(tokens) * (1 + streams)), 1 + streams)
    steps = np.full(len(sequences), step)
    first_keys = sequences * (step + 1 + streams)
    rows = _DecoderRows(sequences, row_streams, steps, first_keys, first_keys + step + row_streams)
    return _decoder_input(tokens[sequences], steps, rows, _whole_source(source, owners[sequences]), to_device)


def _decoder_input(
    tokens: np.ndarray, positions: np.ndarray, rows: _DecoderRows, source_queries: np.ndarray, to_device: ToDevice
) -> DecoderInput:
    predicts = rows.streams > 0
    num_hidden = np.maximum(rows.streams - 1, 0)
    num_seen = np.maximum(rows.steps - num_hidden, 0) + 1
    self_keys = np.where(predicts, rows.self_keys, -1)
    self_queries = np.stack([rows.first_keys, num_seen, self_keys, rows.steps + predicts], axis=1)
    wanted = np.flatnonzero(predicts) if predicts.any() else np.arange(len(predicts))

    def layouts(asking: slice | np.ndarray) -> DecoderLayouts:
        sequences = rows.sequences[asking]
        return DecoderLayouts(
            _layout(sequences, self_queries[asking], to_device), _layout(sequences, source_queries[asking], to_device)
        )

    return DecoderInput(
        tokens=to_device(_with_idle_rows(tokens)),
        positions=to_device(_with_idle_rows(positions + predicts)),
        streams=to_device(_with_idle_rows(rows.streams)),
        layouts=layouts(slice(None)),
        wanted=to_device(_with_idle_rows(wanted)),
        wanted_layouts=layouts(wanted),
    )


def _whole_source(source: Ragged, sequences: np.ndarray) -> np.ndarray:
    """Rows of `AttentionLayout.queries` that each see all the source of their sequence."""
    return np.stack(np.broadcast_arrays(source.offsets[sequences], source.lengths[sequences], -1, 0), axis=1)


def _layout(sequences: np.ndarray, queries: np.ndarray, to_device: ToDevice) -> AttentionLayout:
    """The layout of `queries`, given the sequence of each in ascending order."""
    offsets = np.append(np.flatnonzero(np.diff(sequences, prepend=-1)), len(sequences))
    first_keys, num_seen, self_keys, _ = queries.T
    max_queries = np.diff(offsets).max(initial=0)
    max_keys = np.maximum(num_seen, self_keys - first_keys + 1).max(initial=0)
    return AttentionLayout(to_device(queries), to_device(offsets), int(max_queries), int(max_keys))


def _with_idle_rows(values: np.ndarray, idle: int = 0) -> np.ndarray:
    """`values`, padded with `idle` to one of a few lengths, so that matrix products meet few different shapes."""
    return np.concatenate([values, np.full(padded_row_count(len(values)) - len(values), idle)], dtype=np.int64)
