"""The decorators that compile kernels with numba: `serial`, `parallel` and `inlined`.

Kernels are cached on disk, run without the GIL, and do not check for division by zero.

Kernels check no bounds unless NUMBA_BOUNDSCHECK=1 is set when Python starts. In that checked mode, an index past the
end of an array raises IndexError, and so does any access through `rayrec.kernels.words` that leaves its array.
"""

import numba
import numpy as np

from rayrec.kernels import numba_compat

# OpenMP shares torch's thread pool. A second pool would spin against it.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

CHECKED = numba_compat.checks_bounds()
# numba's cache does not record whether code has checks, so the checked mode neither reads nor writes it.
_CACHED = not CHECKED

serial = numba.njit(cache=_CACHED, nogil=True, error_model="numpy", **numba_compat.kernel_options())
"""For a kernel that runs on the calling thread."""

parallel = numba.njit(cache=_CACHED, nogil=True, error_model="numpy", parallel=numba_compat.prange_only())
"""For a kernel with prange loops. Making its array expressions parallel too would double the time to compile."""

inlined = numba.njit(error_model="numpy", forceinline=True, **numba_compat.helper_options())
"""For a helper of inner loops. Python cannot call it, and it may not allocate, as it counts no references."""


@inlined
def mix64(value: np.uint64) -> np.uint64:
    """Hash 64 bits with SplitMix64's finaliser. It is one-to-one, and every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
