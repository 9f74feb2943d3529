"""Every private or undocumented name of numba that rayrec uses.

They are checked when this module is imported. A compiler option that this release of numba lacks is left out, which
costs only speed. The kernels cannot be built without the methods of the code generator, so a missing one is an error.
tests/kernels/test_numba_compat.py states what is expected of each name.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pkgutil import resolve_name
from typing import Any

import numba
from numba.core import event

from rayrec.errors import UserError

_REQUIRED_NAMES = (
    "numba.core.config:BOUNDSCHECK",
    "numba.core.registry:cpu_target.target_context.refresh",
    "numba.core.cpu:CPUContext.make_array",
    "numba.core.cpu:CPUContext.get_abi_sizeof",
    "numba.core.cpu:CPUContext.call_conv",
    "numba.core.callconv:CPUCallConv.return_user_exc",
)
# What `parallel=True` rewrites besides the explicit prange loops.
_AUTOMATIC_PARALLELISM = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil")


def check_required_names() -> None:
    """Raise UserError if the installed numba lacks a name without which the kernels cannot be compiled."""
    missing = [name.replace(":", ".") for name in _REQUIRED_NAMES if not _exists(name)]
    if missing:
        raise UserError(
            f"rayrec cannot compile its kernels with numba {numba.__version__}, which lacks {', '.join(missing)}. "
            "Install a release that it is tested with: pip install 'numba==0.68.*'"
        )


def checks_bounds() -> bool:
    """Whether NUMBA_BOUNDSCHECK was set when numba was imported."""
    return bool(numba.config.BOUNDSCHECK)


def load_registries() -> None:
    """Do now what numba does before it loads its first kernel, which takes a third of a second."""
    resolve_name("numba.core.registry:cpu_target").target_context.refresh()


def watching_compilation(on_start: Callable[[str], None], on_end: Callable[[], None]) -> AbstractContextManager[None]:
    """Within the block, call `on_start` with the module of each function that numba begins to compile, and `on_end`
    when it has finished them all."""
    return event.install_listener("numba:compile", _CompilationListener(on_start, on_end))


class _CompilationListener(event.Listener):
    def __init__(self, on_start: Callable[[str], None], on_end: Callable[[], None]) -> None:
        self._on_start = on_start
        self._on_end = on_end
        self._depth = 0  # a kernel's helpers are compiled within its own compilation

    def on_start(self, started: event.Event) -> None:
        self._depth += 1
        self._on_start(started.data["dispatcher"].py_func.__module__)

    def on_end(self, ended: event.Event) -> None:
        self._depth -= 1
        if not self._depth:
            self._on_end()


def kernel_options() -> dict[str, bool]:
    """Options of `njit` for a function that Python calls. It needs no wrapper for C callers."""
    return _supported(no_cfunc_wrapper=True)


def helper_options() -> dict[str, bool]:
    """Options of `njit` for a function that only kernels call: no wrappers, and no counting of references."""
    return _supported(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)


def prange_only() -> Any:
    """The `parallel` option of `njit` under which only explicit prange loops run in parallel.

    The public spelling is a dict, but numba empties that dict when it first compiles with it.
    """
    try:
        return resolve_name("numba.core.cpu:ParallelOptions")(dict.fromkeys(_AUTOMATIC_PARALLELISM, False))
    except (AttributeError, ImportError, NameError, TypeError, ValueError):
        _warn_of_missing("ParallelOptions")
        return True


# For the `build` functions of intrinsics, to which numba passes its `context` and llvmlite's `builder`.


def array_struct(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """The fields of an array argument as LLVM values: `data`, `nitems` and `itemsize`."""
    return context.make_array(array_type)(context, builder, array)


def size_in_bytes(context: Any, llvm_type: Any) -> int:
    """The size of a value of an LLVM type on the target machine."""
    return context.get_abi_sizeof(llvm_type)


def emit_index_error(context: Any, builder: Any, message: str) -> None:
    """Emit code that leaves the kernel by raising IndexError."""
    context.call_conv.return_user_exc(builder, IndexError, (message,))


def _supported(**options: bool) -> dict[str, bool]:
    """Those of the `njit` options that this numba knows."""
    supported = {}
    for name, value in options.items():
        if _exists(f"numba.core.cpu:CPUTargetOptions.{name}"):
            supported[name] = value
        else:
            _warn_of_missing(f"option {name}")
    return supported


def _exists(name: str) -> bool:
    """Whether anything is named `module:attribute`."""
    try:
        resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def _warn_of_missing(what: str) -> None:
    message = f"rayrec cannot use the {what} of numba {numba.__version__}, so its kernels may be slower."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


check_required_names()
