"""Unaligned reads and writes of byte arrays for numba, little-endian.

Each function is a numba intrinsic: a kernel calls it without the first argument, `typing`, and its `build` emits the
LLVM instructions. Bounds are checked only in the checked mode of `rayrec.kernels.jit`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rayrec.kernels.jit import CHECKED
from rayrec.kernels.numba_compat import array_struct, emit_index_error, size_in_bytes

_BYTE = ir.IntType(8)


def _address(context: Any, builder: Any, array_type: Any, place: Any, target: Any) -> Any:
    """A pointer to a `target` at `place`, which is an array and an index."""
    array = array_struct(context, builder, array_type, place[0])
    at = place[1]
    if CHECKED:
        _check_bounds(context, builder, array, at, size_in_bytes(context, target))
    return builder.bitcast(builder.gep(array.data, [at]), target.as_pointer())


def _check_bounds(context: Any, builder: Any, array: Any, at: Any, num_bytes: int) -> None:
    """Emit code that raises IndexError unless `num_bytes` bytes from index `at` on lie inside the array."""
    bytes_left = builder.mul(builder.sub(array.nitems, at), array.itemsize)
    starts_outside = builder.icmp_unsigned(">=", at, array.nitems)  # as unsigned, a negative index is huge
    ends_outside = builder.icmp_signed("<", bytes_left, bytes_left.type(num_bytes))
    with builder.if_then(builder.or_(starts_outside, ends_outside), likely=False):
        emit_index_error(context, builder, f"an access of {num_bytes} bytes is out of bounds")


def _reader(word: Any) -> Any:
    """The intrinsic `read(data, at)` that reads one unsigned integer of the type `word`."""

    @intrinsic
    def read(typing: Any, data: Any, at: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_address(context, builder, data, arguments, ir.IntType(word.bitwidth)), align=1)

        return word(data, types.intp), build

    return read


read8, read16, read32, read64 = map(_reader, (types.uint8, types.uint16, types.uint32, types.uint64))


@intrinsic
def write64(typing: Any, target: Any, to: Any, word: Any) -> Any:
    """Write the eight bytes of `word` to `target`, from index `to` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, target, arguments[:2], ir.IntType(64)), align=1)

    return types.void(target, types.intp, types.uint64), build


@intrinsic
def copy16(typing: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Copy 16 bytes from index `at` of `source` to index `to` of `target`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(_BYTE, 16)
        value = builder.load(_address(context, builder, source, arguments[:2], vector), align=1)
        builder.store(value, _address(context, builder, target, arguments[2:], vector), align=1)

    return types.void(source, types.intp, target, types.intp), build


@intrinsic
def match64(typing: Any, data: Any, at: Any, byte: Any) -> Any:
    """Compare 64 bytes with `byte`. Bit i of the result is set if data[at + i] equals it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(_BYTE, 64)
        text = builder.load(_address(context, builder, data, arguments[:2], vector), align=1)
        first = builder.insert_element(vector(ir.Undefined), arguments[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", text, wanted), ir.IntType(64))

    return types.uint64(data, types.intp, types.uint8), build


@intrinsic
def trailing_zeros(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit. It is undefined if `bits` is zero."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.intp(types.uint64), build


@intrinsic
def swap_bytes(typing: Any, word: Any) -> Any:
    """Reverse the order of the eight bytes of `word`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(arguments[0])

    return types.uint64(types.uint64), build
