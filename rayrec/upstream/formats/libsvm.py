"""libsvm lines, as in `1 7:0.5 12:1`, and libffm lines, whose tokens start with a field: `1 0:7:0.5 3:12:1`.

There may be millions of features, so they are not columns. A row has a list of its features' indices and a list of
their values, which a bag takes as its ids and weights.
"""

import re

import numpy as np

from rayrec.data.formats.lines import KeyedLinesReader
from rayrec.data.formats.spans import BYTES, CELL, FAULT, ZERO, Spans, add
from rayrec.kernels.jit import serial
from rayrec.kernels.words import read8, read32
from rayrec.upstream.formats.slots import next_token

_COLON, _HASH = b":#"
_QID = int.from_bytes(b"qid:", "little")
_LABEL = b"label"
_TOKEN = re.compile(rb"(?:[^:]+:){1,2}[^:]+")


class LibsvmReader(KeyedLinesReader):
    """Reads the columns `label`, `qid`, `features` and `features_values`; of libffm, `field3` and `field3_values`."""

    described_as = "libsvm or libffm"

    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        # A key is a range of the text, so the label's name is put at its end.
        return _FeatureSpans.scan(_scan, b"%b\n%b" % (text, _LABEL), starts, stops, [len(text) + 1, len(_LABEL)])

    def holds_no_row(self, line: bytes) -> bool:
        return line.lstrip()[:1] in (b"", b"#")

    def fault(self, line: bytes) -> str:
        label, *tokens = line.split()
        if b":" in label:
            return f"the line should start with a label, not {label[:60].decode(errors='replace')!r}"
        token = next((token for token in tokens if not _TOKEN.fullmatch(token)), line)
        return f"{token[:60].decode(errors='replace')!r} should read index:value or field:index:value"


class _FeatureSpans(Spans):
    """Spans whose keys are a token's field for its index, and the field with the space before it for its value."""

    def number_keys(self) -> list[str]:
        names = []
        for key in super().number_keys():
            is_value = bool(key) and key[0] <= " "
            field = key[1:] if is_value else key
            name = f"field{field}" if field.isdigit() else field or "features"
            names.append(f"{name}_values" if is_value else name)
        return names


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of these lines. `settings` are the start and the length of the label's key."""
    count = ZERO
    for row in range(len(starts)):
        new_count = count
        start, stop = next_token(data, starts[row], stops[row])
        while start < stop and read8(data, start) != _HASH and new_count >= 0:
            num_colons = 0
            first = last = start
            for at in range(start, stop):
                if read8(data, at) == _COLON:
                    first = first if num_colons else at
                    last = at
                    num_colons += 1
            field_stop, index = (first, first + 1) if num_colons == 2 else (start, start)
            is_label = new_count == count
            if is_label and not num_colons:
                new_count = add(spans, new_count, row, settings[0], settings[0] + settings[1], CELL, start, stop)
            elif is_label or num_colons > 2 or not (start < first and index < last < stop - 1):
                new_count = FAULT
            elif num_colons == 1 and read32(data, start) == _QID:
                new_count = add(spans, new_count, row, start, first, CELL, first + 1, stop)
            else:
                new_count = add(spans, new_count, row, start, field_stop, BYTES, index, last)
                new_count = add(spans, new_count, row, start - 1, field_stop, BYTES, last + 1, stop)
            start, stop = next_token(data, stop, stops[row])
        faults[row] = new_count <= count
        count = max(count, new_count)
    return count
