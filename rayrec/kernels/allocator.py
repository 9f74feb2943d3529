"""Tuning the C allocator for loops that make and drop large arrays."""

import ctypes
import platform
from functools import cache

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse: blocks of up to 32 MiB, and 256 MiB at the top of the heap.

    Otherwise it hands each step's or chunk's arrays back to the system, and faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def return_freed_memory() -> None:
    """Hand back to the system what glibc has kept of freed memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
