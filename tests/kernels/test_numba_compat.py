"""What rayrec expects of each private name of numba, and what happens when a release of numba drops one."""

import os
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import prange, types
from numba.core import cpu
from numba.extending import intrinsic

from rayrec.errors import UserError
from rayrec.kernels import numba_compat
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error:rayrec cannot use")


def first_element(values):
    return values[0]


def symbols(options):
    """The names of the functions that numba emits for `first_element`."""
    compiled = numba.njit("f8(f8[::1])", **options)(first_element)
    return re.findall(r"^define .*?@\"?([\w.]+)", compiled.inspect_llvm(compiled.signatures[0]), re.MULTILINE)


def test_no_cfunc_wrapper_and_no_cpython_wrapper_leave_out_the_wrappers():
    def wrappers(options):
        return {kind for kind in ("cfunc", "cpython") if any(kind in name for name in symbols(options))}

    assert wrappers({}) == {"cfunc", "cpython"}
    assert wrappers(numba_compat.kernel_options()) == {"cpython"}
    assert wrappers(numba_compat.helper_options()) == set()


def test_nrt_off_means_that_a_helper_cannot_allocate():
    with pytest.raises(Exception, match="NRT required but not enabled"):
        numba.njit("f8[::1]()", **numba_compat.helper_options())(lambda: np.empty(3))


def add_one_then_double(values):
    result = values + 1
    for at in prange(len(result)):
        result[at] *= 2
    return result


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")  # for the array expression, which stays serial
def test_parallel_options_leave_only_prange_parallel_in_every_compilation():
    kernel = numba.njit(parallel=numba_compat.prange_only())(add_one_then_double)
    for dtype in (np.float32, np.int64):
        assert kernel(np.arange(3, dtype=dtype)).tolist() == [2, 4, 6]
        loops = kernel.get_metadata(kernel.signatures[-1])["parfor_diagnostics"].initial_parfors
        assert [loop.patterns[0][0] for loop in loops] == ["prange"]


@intrinsic
def checked_summary(typing, array):
    """Bytes in the array, plus its first element, plus the size of an i16. An empty array raises."""

    def build(context, builder, signature, arguments):
        fields = numba_compat.array_struct(context, builder, array, arguments[0])
        with builder.if_then(builder.icmp_signed("==", fields.nitems, fields.nitems.type(0))):
            numba_compat.emit_index_error(context, builder, "it is empty")
        result = builder.add(builder.mul(fields.nitems, fields.itemsize), builder.load(fields.data))
        return builder.add(result, result.type(numba_compat.size_in_bytes(context, ir.IntType(16))))

    return types.int64(array), build


def test_make_array_get_abi_sizeof_and_return_user_exc():
    kernel = numba.njit(lambda array: checked_summary(array))
    assert kernel(np.array([1000, 0, 0])) == 24 + 1000 + 2
    with pytest.raises(IndexError, match="it is empty"):
        kernel(np.zeros(0, np.int64))


@pytest.mark.parametrize(("setting", "expected"), [("1", "True"), ("0", "False")])
def test_boundscheck_follows_the_environment(setting, expected):
    program = "from rayrec.kernels.jit import CHECKED; print(CHECKED)"
    environment = os.environ | {"NUMBA_BOUNDSCHECK": setting}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == expected


def remove(monkeypatch, owner, name):
    """Take an attribute from whichever of a class and its bases defines it."""
    monkeypatch.delattr(next(base for base in owner.__mro__ if name in vars(base)), name)


def test_a_missing_option_is_left_out_with_a_warning(monkeypatch):
    remove(monkeypatch, cpu.CPUTargetOptions, "_nrt")
    monkeypatch.delattr(cpu, "ParallelOptions")
    with pytest.warns(RuntimeWarning, match="option _nrt"):
        assert numba_compat.helper_options() == {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
    with pytest.warns(RuntimeWarning, match="ParallelOptions"):
        assert numba_compat.prange_only() is True


def test_a_missing_method_of_the_code_generator_is_refused_by_name(monkeypatch):
    remove(monkeypatch, cpu.CPUContext, "make_array")
    with pytest.raises(UserError, match=f"numba {numba.__version__}, which lacks numba.core.cpu.CPUContext.make_array"):
        numba_compat.check_required_names()


def test_no_other_file_names_them():
    private = re.compile(r"numba\.(core|np|cpython|_[a-z])|\b_nrt\b|context\.(make_array|get_abi_sizeof|call_conv)")
    naming = [file.name for file in (ROOT / "rayrec").rglob("*.py") if private.search(file.read_text())]
    assert naming == ["numba_compat.py"]
