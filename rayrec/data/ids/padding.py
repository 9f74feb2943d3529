"""Telling that lists of ids were padded to one length, which would make the filler their commonest id."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.ids.canonical import canonical_spelling
from rayrec.data.ids.config import AUTO
from rayrec.data.ragged import Ragged
from rayrec.errors import UserError

_USUAL_FILLERS = (b"0", b"-1", b"pad", b"<pad>", b"[pad]")
_EXAMINED_ROWS = 256
_SHORTEST_RUN = 3  # a user may well click one item twice


def padding_id(padding: str | None) -> str | None:
    """The canonical text of the id that the setting `padding` names, if it names one."""
    return None if padding is None or padding == AUTO else canonical_spelling(padding.encode()).decode()


def refuse_padding(lengths: np.ndarray, ids: pa.Array, name: str) -> None:
    """Raise UserError if the lists look padded. The filler may be a real id, so only the user can say it is none."""
    lengths = lengths[:_EXAMINED_ROWS]
    if np.count_nonzero(lengths > _SHORTEST_RUN) < 2:
        return
    coded = pc.dictionary_encode(ids[: lengths.sum()])
    lists = Ragged.of_lengths(lengths[lengths > 0], coded.indices.to_numpy())
    reversed_lists = Ragged.of_lengths(lists.lengths[::-1], lists.values[::-1])
    for side, from_side in (("end", reversed_lists), ("start", lists)):
        code, runs = _leading_runs(from_side)
        filler = coded.dictionary[code].as_py()
        if filler and _is_padding(from_side, code, runs, is_usual=filler.lower() in _USUAL_FILLERS):
            shown = filler.decode(errors="replace")[:60]
            raise UserError(
                f"The lists of column {name} {side} with runs of {shown}, which looks like padding. Set "
                f"features.padding={shown} to leave it out, or features.padding=null if it is a real id."
            )


def _leading_runs(lists: Ragged) -> tuple[int, np.ndarray]:
    """The value that most often starts a list, and how many times in a row it does so in each."""
    starts = lists.offsets[:-1]
    code = int(np.bincount(lists.values[starts]).argmax())
    others = np.append(np.flatnonzero(lists.values != code), len(lists.values))
    return code, np.minimum(others[others.searchsorted(starts)] - starts, lists.lengths)


def _is_padding(lists: Ragged, code: int, runs: np.ndarray, is_usual: bool) -> bool:
    """Whether the leading `runs` of the value `code` look like padding. A usual filler needs less evidence."""
    if runs.sum() < 0.9 * np.count_nonzero(lists.values == code):  # a real id stands in the middle of lists too
        return False
    num_padded = np.count_nonzero((runs >= _SHORTEST_RUN) & (runs < lists.lengths))
    has_one_length = np.ptp(lists.lengths) == 0
    if is_usual:
        return bool(num_padded >= 2 and (has_one_length or num_padded >= 0.1 * len(lists)))
    return bool(has_one_length and num_padded >= 8 and np.ptp(runs) > 0)
