"""Random valid rows, and the ways in which their bytes are then damaged."""

import re
import struct

from tests.writers import varint

KINDS = {"v": "numbers", "h": "ids", "x": "number", "name": "id", "y": "label"}

_LENGTHS = [0, 1, 2, 7, 8, 127, 128, 255, 2**15, 2**16 - 1, 2**26, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]
_WORDS = [
    *(bytes([byte]) for byte in b'"\\{}[]:,.-+eE0 \t\r\n'),
    *rb"\u \ud83d \ude00 \u0000 \u00e9 null true false NaN Infinity -Infinity 999999999 1e999".split(),
    *(b"\r\n", b"\xef\xbb\xbf", b"[" * 40, b'{"a":' * 40, b"\x91" * 40, b"\x80" * 11),
]


def integer(rng, bits=63):
    return rng.getrandbits(rng.randint(1, bits))


def word(rng):
    return "".join(rng.choices('abcxyz0189_é€😀"\\', k=rng.choice([1, 2, 7, 8, 9, 15, 16, 17, 33, 130])))


def rows(rng, bits=63):
    """Rows with the columns of KINDS, which every writer accepts."""
    return [
        {
            "v": [rng.randrange(-99, 99) / 8 for _ in range(3)],
            "h": [integer(rng, bits) for _ in range(rng.choice([1, 2, 5, 20]))],
            "x": rng.randrange(999) / 4,
            "name": word(rng),
            "y": rng.randrange(2),
        }
        for _ in range(rng.choice([1, 1, 2, 3, 12, 40]))
    ]


def json_value(rng, depth):
    """Any value, nested up to `depth` levels."""
    shape = rng.randrange(4) if depth else 0
    if shape == 1:
        return [json_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if shape == 2:
        return json_object(rng, depth - 1)
    scalars = [None, True, False, float("nan"), float("-inf"), "", word(rng), -integer(rng), rng.random() ** 30]
    return rng.choice(scalars)


def json_object(rng, depth):
    names = rng.sample(["a", "b", "\0a", "", "a.b", word(rng)], rng.randrange(5))
    return {name: json_value(rng, depth) for name in names}


def damaged(rng, content):
    """`content` after a few random faults, or sometimes none."""
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 3, 8])):
        content = _with_one_fault(rng, content)
    return content


def _with_one_fault(rng, content):
    # Scanners go wrong at the ends of their input, so those are chosen more often than by chance.
    at = rng.choice([rng.randint(0, len(content))] * 4 + [rng.randrange(16), max(0, len(content) - rng.randrange(16))])
    before, after = content[:at], content[at:]
    fault = rng.choice(["cut", "drop", "flip", "step", "overwrite", "overwrite", "insert", "repeat", "number"])
    if fault == "cut":
        return before
    if fault == "drop":
        return before + after[rng.choice([1, 1, 2, 8, 50]) :]
    if fault == "flip" and after:
        return before + bytes([after[0] ^ 1 << rng.randrange(8)]) + after[1:]
    if fault == "step" and after:
        return before + bytes([(after[0] + rng.choice([-4, -1, 1, 4])) % 256]) + after[1:]
    if fault == "repeat":
        return before + after[: rng.randint(1, 30)] * rng.choice([1, 2, 50]) + after
    if fault == "number":
        return before + re.sub(rb"\d+", b"%d" % rng.choice(_LENGTHS), after, count=1)
    piece = _piece(rng, len(after))
    return before + piece + (after if fault == "insert" else after[len(piece) :])


def _piece(rng, bytes_left):
    """A length in any format's encoding, a token of the text formats, or noise."""
    length = rng.choice([*_LENGTHS, *[max(0, bytes_left + rng.randint(-9, 2))] * 6])
    code, size = rng.choice([("H", 2), ("I", 4), ("Q", 8)])
    fixed = struct.pack(rng.choice("<>") + code, length % 256**size)
    return rng.choice([varint(length), fixed, rng.choice(_WORDS), rng.choice(_WORDS), rng.randbytes(rng.randint(1, 3))])
