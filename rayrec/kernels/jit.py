"""How kernels are compiled: cached on disk, without the GIL, and without checks for division by zero.

Kernels check no bounds unless NUMBA_BOUNDSCHECK=1 is set when Python starts. In that checked mode, an index past the
end of an array raises IndexError, and so does any access through `rayrec.kernels.words` that leaves its array.
"""

import numba
import numpy as np

# OpenMP shares torch's thread pool. A second pool would spin against it.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

CHECKED = bool(numba.config.BOUNDSCHECK)
# numba's cache does not record whether code has checks, so the checked mode neither reads nor writes it.
_CACHED = not CHECKED

serial = numba.njit(cache=_CACHED, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
# For helpers of inner loops. They may not allocate, and so need not count references to their arguments.
inlined = numba.njit(error_model="numpy", forceinline=True, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)
# Only explicit prange loops: turning array expressions into parallel loops too would double the time to compile.
_PRANGE_ONLY = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"), False)
parallel = numba.njit(
    cache=_CACHED, nogil=True, error_model="numpy", parallel=numba.core.cpu.ParallelOptions(_PRANGE_ONLY)
)


@inlined
def mix64(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: one-to-one, and every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))
