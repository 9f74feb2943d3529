"""Beam search over many sequences at once. It knows nothing of the model."""

from collections.abc import Callable

import numpy as np

from rayrec.models.seq2seq.tokens import END, PAD, START

Extend = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""One step of the model. It takes hypotheses, each as its parent and its newest token.

A parent is a row of the call before or, at first, a sequence.
It returns [hypotheses, k] log-probabilities of each one's likeliest next tokens, and those tokens.
"""


def beam_search(extend: Extend, count: int, width: int, length_penalty: float, max_length: int) -> list[list[int]]:
    """The best tokens for each of `count` sequences, without `</s>`.

    Beams compete on summed log-probability, and a finished one keeps its place and score. Only the last choice weighs
    length. Only live beams are extended, and a sequence stops as soon as more steps could not change its result.
    """

    def penalized(scores: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        return scores / ((5 + lengths) / 6) ** length_penalty

    # The state of the beams, each [count, width]. At first a sequence has one beam, which holds `<s>`.
    scores = np.full((count, width), -np.inf)
    scores[:, 0] = 0
    lengths = np.zeros((count, width), np.int64)
    live = scores == 0
    finished = np.zeros((count, width), bool)
    tokens = np.full((count, width, 1), START, np.int32)

    sequences = np.arange(count)[:, None]
    parents = np.arange(count)
    while live.any() and tokens.shape[2] <= max_length:
        log_probabilities, next_tokens = extend(parents, tokens[live, -1])
        origins, scores, newest = _best_candidates(scores, live, finished, log_probabilities, next_tokens)
        tokens = np.concatenate([tokens[sequences, origins], newest[:, :, None]], axis=2)
        lengths = (lengths + live)[sequences, origins]
        rows_in_last_call = (live.cumsum().reshape(live.shape) - 1)[sequences, origins]
        finished = finished[sequences, origins] | (newest == END)
        live = ~finished & (scores > -np.inf)

        # Scores only fall. So a finished beam ahead of all live ones keeps its place, and may be past beating.
        best_live = np.where(live, scores, -np.inf).max(1, keepdims=True)
        unbeatable = finished & (scores > best_live) & (penalized(scores, lengths) > penalized(best_live, max_length))
        live &= ~unbeatable.any(1, keepdims=True)
        parents = rows_in_last_call[live]
    best = penalized(scores, lengths).argmax(1)
    return [[token for token in row if token > END] for row in tokens[sequences[:, 0], best].tolist()]


def _best_candidates(
    scores: np.ndarray, live: np.ndarray, finished: np.ndarray, log_probabilities: np.ndarray, next_tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The next beams of each sequence, best first: the beam that each continues, its score and its newest token.

    A live beam has a candidate for each of its next tokens. A finished one has a single candidate, which adds `<pad>`.
    """
    count, width = scores.shape
    per_beam = log_probabilities.shape[1]
    candidate_scores = np.full((count, width, per_beam), -np.inf)
    candidate_scores[live] = scores[live, None] + log_probabilities
    candidate_scores[finished, 0] = scores[finished]
    candidate_tokens = np.full((count, width, per_beam), PAD, np.int32)
    candidate_tokens[live] = next_tokens
    best = np.argsort(-candidate_scores.reshape(count, -1), kind="stable")[:, :width]
    origins, choices = np.divmod(best, per_beam)
    chosen = (np.arange(count)[:, None], origins, choices)
    return origins, candidate_scores[chosen], candidate_tokens[chosen]
