"""Beam search over many sequences at once. It knows nothing of the model."""

from collections.abc import Callable

import numpy as np

from rayrec.models.seq2seq.tokens import END, PAD, START

Extend = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Takes hypotheses, each as its parent (a row of the call before; at first, a sequence) and its newest token.

Returns [hypotheses, k] log-probabilities of each one's likeliest next tokens, and those tokens.
"""


def beam_search(extend: Extend, count: int, width: int, length_penalty: float, max_length: int) -> list[list[int]]:
    """The best tokens for each of `count` sequences, without `</s>`.

    Beams compete on summed log-probability, and a finished one keeps its place and score. Only the last choice weighs
    length. Only live beams are extended, and a sequence stops as soon as more steps could not change its result.
    """

    def weighed(scores: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return scores / ((5 + lengths) / 6) ** length_penalty

    sequences = np.arange(count)[:, None]
    scores = np.where(np.arange(width) == 0, np.zeros((count, 1)), -np.inf)
    tokens, lengths = np.full((count, width, 1), START, np.int32), np.zeros((count, width), np.int64)
    live, finished, parents = scores == 0, np.zeros((count, width), bool), np.arange(count)
    while live.any() and tokens.shape[2] <= max_length:
        gains, proposed = extend(parents, tokens[live, -1])
        shape = count, width, gains.shape[1]
        offers, offered = np.full(shape, -np.inf), np.full(shape, PAD, np.int32)
        offers[live], offered[live], offers[finished, 0] = scores[live, None] + gains, proposed, scores[finished]
        origins, choices = np.divmod(np.argsort(-offers.reshape(count, -1), kind="stable")[:, :width], shape[2])
        scores, newest = offers[sequences, origins, choices], offered[sequences, origins, choices]
        tokens = np.concatenate([tokens[sequences, origins], newest[:, :, None]], axis=2)
        lengths = (lengths + live)[sequences, origins]
        rows = (live.cumsum().reshape(live.shape) - 1)[sequences, origins]
        finished = finished[sequences, origins] | (newest == END)
        live = ~finished & (scores > -np.inf)

        # Scores only fall. So a finished beam ahead of all live ones keeps its place, and may be past beating.
        best_live = np.where(live, scores, -np.inf).max(1, keepdims=True)
        safe = finished & (scores > best_live) & (weighed(scores, lengths) > weighed(best_live, max_length))
        live &= ~safe.any(1, keepdims=True)
        parents = rows[live]
    best = weighed(scores, lengths).argmax(1)
    return [[token for token in row if token > END] for row in tokens[sequences[:, 0], best].tolist()]
