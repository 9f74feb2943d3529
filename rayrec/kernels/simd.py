"""Explicit 16-lane float32 vectors for numba.

LLVM's own vectoriser does badly on rows as short as an embedding. These map onto AVX-512, AVX2 or NEON alike.
Arrays are C-contiguous and addressed by flat element offset, without bounds checks. `load`, `store` and `transpose`
also take an array of int16, which stands for bfloat16 because NumPy lacks that type. They convert on any CPU.

Vectors have the operators + - * /. Each public function is a numba intrinsic: a kernel calls it without the first
argument, `typing`, and its `build` emits the LLVM instructions.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from rayrec.kernels.numba_compat import array_struct

LANES = 16

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_INT, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


class _Lanes(types.Type):
    """numba's type for a vector."""

    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    """Tells numba that a vector is one LLVM value."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _call(builder: Any, name: str, result: Any, *arguments: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Emit a call to one of LLVM's own intrinsics, which returns the type `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, fnty=signature), arguments, fastmath=fastmath)


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, LANES), None))


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = array_struct(context, builder, array_type, array).data
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    """A mask that is true in the first `count` lanes."""
    numbers = _WORDS(list(range(LANES)))
    return builder.icmp_signed("<", numbers, _broadcast(builder, builder.trunc(count, _INT)))


def _holds_bfloat16(array_type: Any) -> bool:
    return array_type.dtype == types.int16


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    """The upper half of each lane's bits, rounded to the nearest and from a tie to the even. NaN stays NaN."""
    bits, shift = builder.bitcast(value, _WORDS), _WORDS([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, shift), _WORDS([1] * LANES))
    rounded = builder.lshr(builder.add(builder.add(bits, is_odd), _WORDS([0x7FFF] * LANES)), shift)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _WORDS([0x7FC0] * LANES), rounded), _HALVES)


def _load(builder: Any, array_type: Any, address: Any, count: Any) -> Any:
    mask = _first_lanes(builder, count)
    if not _holds_bfloat16(array_type):
        return _call(builder, "llvm.masked.load.v16f32.p0", _VECTOR, address, _INT(4), mask, _VECTOR(None))
    address = builder.bitcast(address, _HALVES.as_pointer())
    halves = _call(builder, "llvm.masked.load.v16i16.p0", _HALVES, address, _INT(2), mask, _HALVES(None))
    return builder.bitcast(builder.shl(builder.zext(halves, _WORDS), _WORDS([16] * LANES)), _VECTOR)


def _store(builder: Any, array_type: Any, addresses: list[Any], count: Any, values: list[Any]) -> None:
    """Write the first `count` lanes of each value to its address, in their order."""
    kind, alignment = "v16f32", 4
    if _holds_bfloat16(array_type):
        kind, alignment = "v16i16", 2
        values = [_round_to_bfloat16(builder, value) for value in values]
        addresses = [builder.bitcast(address, _HALVES.as_pointer()) for address in addresses]
    # Masked stores are slow on AVX2, so whole vectors go round them.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:
            for address, value in zip(addresses, values, strict=True):
                builder.store(value, address, align=alignment)
        with part:
            mask = _first_lanes(builder, count)
            for address, value in zip(addresses, values, strict=True):
                _call(builder, f"llvm.masked.store.{kind}.p0", ir.VoidType(), value, address, _INT(alignment), mask)


@intrinsic
def load(typing: Any, array: Any, offset: Any, count: Any) -> Any:
    """Read min(count, 16) elements from `offset` on. The other lanes are zero."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(builder, array, _address(context, builder, array, *arguments[:2]), arguments[2])

    return _lanes(array, types.intp, types.intp), build


@intrinsic
def store(typing: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write the first min(count, 16) lanes of `value`, from `offset` on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, array, [_address(context, builder, array, *arguments[:2])], arguments[2], [arguments[3]])

    return types.void(array, types.intp, types.intp, _lanes), build


@intrinsic
def splat_at(typing: Any, array: Any, offset: Any) -> Any:
    """A vector with the element at `offset` in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(_address(context, builder, array, *arguments), ir.FloatType().as_pointer())
        return _broadcast(builder, builder.load(address))

    return _lanes(array, types.intp), build


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start to bring the element at `offset` into the cache. An offset outside the array does no harm."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))

    return types.void(array, types.intp), build


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """A vector with `value` in every lane."""
    return _lanes(types.float32), lambda context, builder, signature, arguments: _broadcast(builder, arguments[0])


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    """The square root of each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.sqrt.v16f32", _VECTOR, arguments[0])

    return _lanes(_lanes), build


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """The exponential of each lane, for values up to zero. LLVM's own would call the C library for each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(number: float) -> Any:
            return _VECTOR([number] * LANES)

        # e^x is 2^whole times 2^rest: the first is made of exponent bits, the second by Taylor's series.
        power = builder.fmul(arguments[0], constant(1 / math.log(2)))
        power = builder.select(builder.fcmp_ordered("<", power, constant(-127)), constant(-127), power)
        whole = _call(builder, "llvm.rint.v16f32", _VECTOR, power)
        rest = builder.fsub(power, whole)
        series = constant(0)
        for order in reversed(range(7)):
            term = constant(math.log(2) ** order / math.factorial(order))
            series = _call(builder, "llvm.fmuladd.v16f32", _VECTOR, series, rest, term)
        exponent = builder.fptosi(builder.fadd(whole, constant(127)), _WORDS)
        return builder.fmul(series, builder.bitcast(builder.shl(exponent, _WORDS([23] * LANES)), _VECTOR))

    return _lanes(_lanes), build


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = ir.FloatType()
        return _call(builder, "llvm.vector.reduce.fadd.v16f32", scalar, scalar(0), arguments[0], fastmath=("reassoc",))

    return types.float32(_lanes), build


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    """The larger of the two in each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _lanes(_lanes, _lanes), build


@intrinsic
def highest(typing: Any, value: Any) -> Any:
    """The largest of the lanes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), arguments[0])

    return types.float32(_lanes), build


@intrinsic
def where_positive(typing: Any, test: Any, value: Any) -> Any:
    """`value` in the lanes where `test` is above zero, else zero."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", arguments[0], _VECTOR(None)), arguments[1], _VECTOR(None))

    return _lanes(_lanes, _lanes), build


@intrinsic
def transpose(typing: Any, source: Any, corner: Any, stride: Any, shape: Any, target: Any, to: Any, step: Any) -> Any:
    """Write the transpose of a block of `source`, whose `shape` is at most 16 x 16, into `target`.

    The block starts at offset `corner` and its rows are `stride` apart. The result starts at offset `to` and its rows
    are `step` apart.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, corner, stride, shape, target, to, step = arguments
        height, width = builder.extract_value(shape, 0), builder.extract_value(shape, 1)

        def lines(array_type: Any, array: Any, start: Any, stride: Any, count: Any) -> list[Any]:
            """The addresses of 16 lines. The last of the `count` real ones stands in for those past it."""
            last = builder.sub(count, count.type(1))
            numbers = [_call(builder, "llvm.smin.i64", count.type, last, count.type(at)) for at in range(LANES)]
            offsets = [builder.add(start, builder.mul(stride, number)) for number in numbers]
            return [_address(context, builder, array_type, array, offset) for offset in offsets]

        source_type, target_type = signature.args[0], signature.args[4]
        is_filled = builder.and_(*(builder.icmp_signed(">", size, size.type(0)) for size in (height, width)))
        with builder.if_then(is_filled, likely=True):
            addresses = lines(source_type, source, corner, stride, height)
            rows = [_load(builder, source_type, address, width) for address in addresses]
            half = LANES // 2
            for _ in range(4):  # four perfect shuffles make a transpose
                rows = [
                    builder.shuffle_vector(rows[at // 2], rows[at // 2 + half], _interleave(at % 2 * half))
                    for at in range(LANES)
                ]
            # Backwards, so that the last real line overwrites what was written in its place.
            _store(builder, target_type, lines(target_type, target, to, step, width)[::-1], height, rows[::-1])

    return types.void(
        source, types.intp, types.intp, types.UniTuple(types.intp, 2), target, types.intp, types.intp
    ), build


def _interleave(first: int) -> Any:
    """The shuffle that takes lanes from two vectors in turn, starting at lane `first` of each."""
    return ir.Constant(ir.VectorType(_INT, LANES), [first + at // 2 + at % 2 * LANES for at in range(LANES)])


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Make a Python operator on two vectors compile to an LLVM instruction, which may fuse into a multiply-add."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return _lanes(_lanes, _lanes), build

    @overload(python_operator, strict=False)
    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == _lanes else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
