"""Raw Criteo text on standard input to MultiSlot lines, a row at a time, by the rules of PaddleRec's reader."""

import sys

import xxhash

LOWS = [0, -3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
RANGES = [20, 603, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]
PREFIXES = [str(column) for column in range(14, 40)]


def convert(line: str) -> str:
    cells = line.rstrip("\n").split("\t")
    dense = [(float(cell) - low) / span if cell else 0.0 for cell, low, span in zip(cells[1:], LOWS, RANGES)]  # noqa: B905
    ids = [xxhash.xxh32_intdigest((prefix + cell).encode()) % 1_000_001 for prefix, cell in zip(PREFIXES, cells[14:])]  # noqa: B905
    return f"1 {int(cells[0])} 1 {' 1 '.join(map(str, ids))} 13 {' '.join(map(str, dense))}\n"


if __name__ == "__main__":
    sys.stdout.writelines(map(convert, sys.stdin))
