"""Kernels that go out of bounds on purpose. Prints, as JSON, the indices at which each of them was stopped.

The array is a view of the middle of a larger one, so that an access which is not stopped harms nothing.
"""

import json

import numpy as np

from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import copy16, match64, read8, read16, read32, read64, write64

SIZE = 100
WIDTHS = {
    "index read": 1,
    "index write": 1,
    "read8": 1,
    "read16": 2,
    "read32": 4,
    "read64": 8,
    "match64": 64,
    "write64": 8,
    "copy16 from": 16,
    "copy16 to": 16,
}
INDICES = range(-2, SIZE + 2)


@inlined
def _access(number, data, at):
    """Makes the access that has this number in WIDTHS."""
    found = np.uint64(0)
    if number == 0:
        found += data[np.uint64(at)]
    elif number == 1:
        data[np.uint64(at)] = 1
    elif number == 2:
        found += read8(data, at)
    elif number == 3:
        found += read16(data, at)
    elif number == 4:
        found += read32(data, at)
    elif number == 5:
        found += read64(data, at)
    elif number == 6:
        found += match64(data, at, 0)
    elif number == 7:
        write64(data, at, found)
    elif number == 8:
        copy16(data, at, data, 0)
    else:
        copy16(data, 0, data, at)
    return found


@serial
def kernel(number, data, at):
    return _access(number, data, at)


def is_stopped(number, at):
    try:
        kernel(number, np.zeros(3 * SIZE, np.uint8)[SIZE : 2 * SIZE], at)
    except IndexError:
        return True
    return False


if __name__ == "__main__":
    print(json.dumps({name: [at for at in INDICES if is_stopped(number, at)] for number, name in enumerate(WIDTHS)}))
