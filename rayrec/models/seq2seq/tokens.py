"""The token arrays of a sequence-to-sequence example, and conversions between them and Python's lists and text.

Nothing is padded, and a token that the model may not see is simply absent.

- `source` has a TOKEN and its POSITION for each token that the encoder reads.
- `decoder` has the TOKEN before, the POSITION and the TARGET for each token to write.
- `reference`, for evaluation, has the code points of the target text, so that a word outside the vocabulary is a miss.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from rayrec.data.ragged import Ragged

SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>", "<mask>")
PAD, START, END, UNKNOWN, MASK = range(len(SPECIAL_TOKENS))
TOKEN, POSITION, TARGET = range(3)
NO_TARGET = -1


def as_columns(like: Ragged, *columns: np.ndarray) -> Ragged:
    """Rows of the lengths of `like`, whose tokens have these columns."""
    return Ragged(like.offsets, np.stack(columns, axis=1).astype(np.int32))


def only(tokens: Ragged, kept: np.ndarray) -> Ragged:
    """The same rows, with just the tokens for which the mask `kept` is true."""
    return Ragged(np.concatenate([[0], np.cumsum(kept)])[tokens.offsets], tokens.values[kept])


def visible(source: Ragged, kept: np.ndarray) -> Ragged:
    """The `kept` tokens of a source. One that is hidden whole becomes a `<mask>`, so there is something to attend
    to.
    """
    source = only(source, kept)
    hidden = source.lengths == 0
    values = np.insert(source.values, source.offsets[:-1][hidden], [MASK, 0], axis=0)
    return Ragged.of_lengths(source.lengths + hidden, values)


def is_empty(side: Ragged) -> np.ndarray:
    """For each row of a source or decoder array, whether there is nothing to read or write but `</s>`."""
    tokens = side.values[:, TARGET if side.values.shape[1] > TARGET else TOKEN]
    return only(side, (tokens != END) & (tokens != NO_TARGET)).lengths == 0


def ends(side: Ragged) -> np.ndarray:
    """One more than each row's last position, or 0 for an empty row."""
    positions = np.append(side.values[:, POSITION], 0)  # the extra one is read for empty rows at the start
    return np.where(side.lengths > 0, positions[side.offsets[1:] - 1] + 1, 0)


def as_ragged(lists: Sequence[Sequence[int]]) -> Ragged:
    return Ragged.of_lengths(np.fromiter(map(len, lists), int), np.fromiter(chain.from_iterable(lists), np.int32))


def as_lists(ids: Ragged) -> list[list[int]]:
    return [part.tolist() for part in np.split(ids.values, ids.offsets[1:])[:-1]]


def as_code_points(texts: Sequence[str]) -> Ragged:
    """Texts as rows of Unicode code points, so that they travel in a batch like any other array."""
    return Ragged.of_lengths(
        np.fromiter(map(len, texts), int), np.frombuffer("".join(texts).encode("utf-32-le"), "<i4")
    )


def as_text(code_points: Ragged) -> list[str]:
    """The inverse of `as_code_points`."""
    return ["".join(map(chr, row)) for row in as_lists(code_points)]
