"""The decorators that compile kernels with numba: `serial`, `parallel` and `inlined`.

Kernels are cached on disk, run without the GIL, and do not check for division by zero.

Kernels check no bounds unless NUMBA_BOUNDSCHECK=1 is set when Python starts. In that checked mode, an index past the
end of an array raises IndexError, and so does any access through `rayrec.kernels.words` that leaves its array.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

from rayrec.kernels import numba_compat

# OpenMP shares torch's thread pool. A second pool would spin against it.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

CHECKED = numba_compat.checks_bounds()
# numba's cache does not record whether code has checks, so the checked mode neither reads nor writes it.
_CACHED = not CHECKED


def _kernel_decorator(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that compiles with `options`, and caches the code if there is a folder that can be written."""
    compiled = partial(numba.njit, nogil=True, error_model="numpy", **options)

    def decorate(function: Callable[..., Any]) -> Any:
        with suppress(RuntimeError):  # numba can write neither beside the source nor in the home folder
            return compiled(cache=_CACHED)(function)
        if _cache_in_temporary_folder():
            with suppress(RuntimeError):
                return compiled(cache=_CACHED)(function)
        return compiled(cache=False)(function)

    return decorate


def _cache_in_temporary_folder() -> bool:
    """Have numba cache in a temporary folder of this user's. Returns False if there is none that serves."""
    try:
        folder = Path(tempfile.gettempdir(), f"rayrec-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    # The cache holds code, so a folder that somebody else made or may write to is not to be trusted.
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        return False
    numba.config.CACHE_DIR = os.environ["NUMBA_CACHE_DIR"] = str(folder)  # numba reads its variables again later
    return True


serial = _kernel_decorator(**numba_compat.kernel_options())
"""For a kernel that runs on the calling thread."""

parallel = _kernel_decorator(parallel=numba_compat.prange_only())
"""For a kernel with prange loops. Making its array expressions parallel too would double the time to compile."""

inlined = numba.njit(error_model="numpy", forceinline=True, **numba_compat.helper_options())
"""For a helper of inner loops. Python cannot call it, and it may not allocate, as it counts no references."""


@inlined
def mix64(value: np.uint64) -> np.uint64:
    """Hash 64 bits with SplitMix64's finaliser. It is one-to-one, and every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
