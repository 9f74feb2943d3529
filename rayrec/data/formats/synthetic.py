"""Generated clicks, or sessions, with a planted signal: `synthetic:ROWS[:SEED]`.

Ids follow a power law over the field sizes of the Kaggle Criteo log. Every seed shares one signal, so one can
train and another validate.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.formats.base import NOMINAL_ROW_BYTES, Chunk, Reader, TableChunk
from rayrec.data.rows import Columns
from rayrec.errors import UserError

FIELD_SIZES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
_SKEW = 1.075  # gives a batch about as many distinct ids as the real log does
_TOPICS = 80
_MAX_ROWS = 10**10


class SyntheticReader(Reader):
    """Generates each split from the seed and the split's number, so any worker gives the same rows."""

    def __init__(self, name: str, columns: Columns, config: DataConfig) -> None:
        spec = re.fullmatch(rf"{SYNTHETIC}(\d[\d_]*)(?::(\d+))?", name)
        if not spec or int(spec[1].replace("_", "")) > _MAX_ROWS:
            raise UserError(f"{name} should read {SYNTHETIC}ROWS[:SEED], with at most {_MAX_ROWS:,} rows.")
        if "extra" in columns.values():
            raise UserError(f"{name} has only the columns that the model uses.")
        if other := next((column for column, kind in columns.items() if kind in ("ids", "numbers", "text")), None):
            raise UserError(f"{name} has single numbers and ids, or sessions, so it cannot give the column {other}.")
        self.name = name
        self.columns = columns
        self.num_rows = int(spec[1].replace("_", ""))
        self.seed = int(spec[2] or 0)
        self.chunk_rows = max(1, config.chunk_bytes // NOMINAL_ROW_BYTES)

    def split_sizes(self) -> list[int]:
        starts = range(0, self.num_rows, self.chunk_rows)
        return [min(self.chunk_rows, self.num_rows - start) * NOMINAL_ROW_BYTES for start in starts]

    def chunks(self, split: int) -> Iterator[Chunk]:
        first = split * self.chunk_rows
        yield TableChunk(generate(self.columns, min(self.chunk_rows, self.num_rows - first), (self.seed, split)), first)


def generate(columns: Columns, num_rows: int, seed: tuple[int, ...]) -> pa.Table:
    """Rows with these columns: sessions if one is a list, and otherwise clicks whose label depends on every feature."""
    random = np.random.default_rng(seed)
    if "list" in columns.values():
        return pa.table(dict.fromkeys(columns, _sessions(num_rows, random)))
    arrays: dict[str, pa.Array] = {}
    effects = []
    for kind, generate_column in (("number", _number_column), ("id", _id_column)):
        for field, name in enumerate(name for name in columns if columns[name] == kind):
            arrays[name], effect = generate_column(field, num_rows, random)
            effects.append(effect)
    logits = -1.4 + 1.6 * np.sum(effects, axis=0) / np.sqrt(len(effects))
    label = pa.array((random.logistic(size=num_rows) < logits).astype(np.int8))
    return pa.table({name: label if kind == "label" else arrays[name] for name, kind in columns.items()})


def _number_column(field: int, num_rows: int, random: np.random.Generator) -> tuple[pa.Array, np.ndarray]:
    """Log-normal counts, some of them missing, and the effect of each on the logit."""
    level = random.standard_normal(num_rows)
    missing = random.random(num_rows) < 0.15
    counts = pa.array(np.floor(np.exp(2 + 1.2 * level)), mask=missing)
    return counts, np.where(missing, 0, level) * (0.6 if field % 2 else -0.6)


def _id_column(field: int, num_rows: int, random: np.random.Generator) -> tuple[pa.Array, np.ndarray]:
    """Ids of eight hexadecimal digits that follow a power law, and the effect of each on the logit."""
    span = (FIELD_SIZES[field % len(FIELD_SIZES)] + 1) ** (1 - _SKEW) - 1
    ranks = ((1 + random.random(num_rows) * span) ** (1 / (1 - _SKEW))).astype(np.uint32)
    ids = (ranks + np.uint32(field << 24 & 0xFFFFFFFF)) * np.uint32(0x9E3779B1)
    digits = pa.py_buffer(ids.astype(">u4").tobytes().hex().encode())
    cells = pa.Array.from_buffers(pa.binary(8), num_rows, [None, digits]).cast(pa.string())
    return cells, np.sin(ids.astype(np.float64)) * 1.4


def _sessions(count: int, random: np.random.Generator) -> pa.Array:
    """Sessions that each stay within one topic of 25 items, and often go on to the topic's next item."""
    lengths = 1 + random.geometric(0.25, count)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    moves = np.where(random.random(offsets[-1]) < 0.5, 1, random.integers(25, size=offsets[-1]))
    topics = np.repeat((_TOPICS * random.random(count) ** 2).astype(np.int64), lengths)
    return pa.ListArray.from_arrays(offsets, 1 + 25 * topics + np.cumsum(moves) % 25)
