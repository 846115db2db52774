"""Vectors of 16 lanes as numba values. LLVM maps them to whatever registers the host has.

numba's own vectorizer gives up on masks, bfloat16 and reductions, which is most of what the kernels do. Each
intrinsic here gets its arguments' types, and returns its signature and a function that emits its code.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .jit import HAS_BFLOAT16, helper

LANES = 16
INT16, INT32, INT64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS, HALVES, FLAGS = (ir.VectorType(lane, LANES) for lane in (FLOAT, INT32, INT16, ir.IntType(1)))

Vector = Any
Pointer = Any


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class _VectorType(types.Type):
    def __init__(self, name: str, lane: Any, layout: Any) -> None:
        super().__init__(name)
        self.lane, self.layout = lane, layout


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.layout)


floats = _VectorType("floats", types.float32, FLOATS)
words = _VectorType("words", types.uint32, WORDS)
flags = _VectorType("flags", types.boolean, FLAGS)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def broadcast(builder: Any, scalar: Any) -> Any:
    layout = ir.VectorType(scalar.type, LANES)
    single = builder.insert_element(layout(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(single, single, WORDS([0] * LANES))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: _VectorType) -> Any:
    if given == wanted:
        return value
    return broadcast(builder, context.cast(builder, value, given, wanted.lane))


def _lanewise(function: Any, operand: _VectorType, result: _VectorType, emit: Callable[..., Any]) -> None:
    """Define `function` for two vectors, either of which may be a scalar that stands for all lanes."""
    type_callable(function)(lambda context: lambda left, right: result if operand in (left, right) else None)

    @lower_builtin(function, operand, operand)
    @lower_builtin(function, operand, types.Number)
    @lower_builtin(function, types.Number, operand)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, operand) for pair in pairs))


def maximum(left: Vector, right: Vector) -> Vector:
    """Return the lane-wise maximum of two vectors, or `right` where `left` is NaN. Only compiled code can call it."""
    raise TypeError("only compiled code has vectors")


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _contracted(instruction: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


def _comparison(relation: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(relation, left, right)


_lanewise(maximum, floats, floats, _emit_maximum)
_lanewise(operator.add, floats, floats, _contracted("fadd"))
_lanewise(operator.sub, floats, floats, _contracted("fsub"))
_lanewise(operator.mul, floats, floats, _contracted("fmul"))
_lanewise(operator.truediv, floats, floats, _contracted("fdiv"))
_lanewise(operator.gt, floats, flags, _comparison(">"))
_lanewise(operator.ge, floats, flags, _comparison(">="))
_lanewise(operator.add, words, words, ir.IRBuilder.add)
_lanewise(operator.mul, words, words, ir.IRBuilder.mul)
_lanewise(operator.and_, words, words, ir.IRBuilder.and_)
_lanewise(operator.xor, words, words, ir.IRBuilder.xor)
_lanewise(operator.lshift, words, words, ir.IRBuilder.shl)
_lanewise(operator.rshift, words, words, ir.IRBuilder.lshr)


def _unary(result: Any, operand: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def define(typing: Any, value: Any) -> Any:
        return result(operand), lambda context, builder, signature, values: emit(builder, values[0])

    return intrinsic(define)


def _emit_swap(builder: Any, vector: Any, distance: int) -> Any:
    return builder.shuffle_vector(vector, vector, WORDS([lane ^ distance for lane in range(LANES)]))


def _emit_largest_size(builder: Any, vector: Any) -> Any:
    largest = call(builder, "llvm.vector.reduce.umax.v16i32", INT32, builder.bitcast(vector, WORDS))
    return builder.bitcast(largest, FLOAT)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for distance in (8, 4, 2, 1):
            vector = combine(builder, vector, _emit_swap(builder, vector, distance))
        return builder.extract_element(vector, INT32(0))

    return _unary(types.float32, floats, emit)


splat = _unary(floats, types.float32, broadcast)
count_from = _unary(words, types.uint32, lambda b, first: b.add(broadcast(b, first), WORDS(list(range(LANES)))))
to_floats = _unary(floats, words, lambda builder, vector: builder.sitofp(vector, FLOATS))
as_floats = _unary(floats, words, lambda builder, vector: builder.bitcast(vector, FLOATS))
as_words = _unary(words, floats, lambda builder, vector: builder.bitcast(vector, WORDS))
to_flags = _unary(flags, types.int64, lambda builder, bits: builder.bitcast(builder.trunc(bits, INT16), FLAGS))
to_bits = _unary(types.int64, flags, lambda builder, lanes: builder.zext(builder.bitcast(lanes, INT16), INT64))
lowest_bit = _unary(types.int64, types.int64, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))
lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_emit_maximum)
largest_size = _unary(types.float32, floats, _emit_largest_size)
"""The maximum of a vector's non-negative lanes. A NaN counts as the largest."""


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float32(floats, types.int32), generate


@intrinsic(prefer_literal=True)
def swapped(typing: Any, vector: Any, distance: Any) -> Any:
    """Swap each lane i of a vector with lane i ^ distance, where `distance` is a constant power of two."""
    if not isinstance(distance, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_swap(builder, values[0], distance.literal_value)

    return floats(floats, distance), generate


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_as_vector(context, builder, *pair, floats) for pair in pairs))

    return floats(flags, chosen, other), generate


# 2 ** x on [-0.5, 0.5], interpolated at Chebyshev points, with the first term held at 1 so that 2 ** 0 is exact.
_EXP2_SERIES = (1.0, 0.69314718056, 0.24022349038, 0.05550381014, 0.00966636852, 0.00133813025)


def _constant(value: float) -> Any:
    return FLOATS([FLOAT(value)] * LANES)


def _emit_exp2(builder: Any, exponent: Any) -> Any:
    """Emit 2 ** x, as 2 ** the nearest integer times a polynomial of the remainder."""
    exponent = _emit_maximum(builder, exponent, _constant(-127))
    exponent = builder.select(builder.fcmp_ordered("<", exponent, _constant(127)), exponent, _constant(127))
    # Adding this rounds to a whole number, and leaves it in the low bits as the exponent field of a float32.
    shifter = _constant(1.5 * 2**23 + 127)
    shifted = builder.fadd(exponent, shifter)
    fraction = builder.fsub(exponent, builder.fsub(shifted, shifter))
    series = _constant(_EXP2_SERIES[-1])
    for term in reversed(_EXP2_SERIES[:-1]):
        series = call(builder, "llvm.fmuladd.v16f32", FLOATS, series, fraction, _constant(term))
    whole = builder.shl(builder.bitcast(shifted, WORDS), WORDS([23] * LANES))
    return builder.fmul(series, builder.bitcast(whole, FLOATS))


exp2 = _unary(floats, floats, _emit_exp2)
"""Lane-wise 2 ** x, with a relative error within 3e-7. It is exactly 0 below -126.5 and for NaN."""
LOG2_E = math.log2(math.e)


@intrinsic
def at(typing: Any, array: Any, *indices: Any) -> Any:
    """Return a pointer to `array[*indices]`. Indices that are left out are 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[1]), indices, strict=True)
        offsets = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
        offsets += [INT64(0)] * (array.ndim - len(offsets))
        return cgutils.get_item_pointer(
            context, builder, array, context.make_array(array)(context, builder, values[0]), offsets
        )

    return types.CPointer(array.dtype)(array, types.StarArgTuple.from_types(indices)), generate


@intrinsic
def shifted(typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.intp), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@intrinsic
def cast(typing: Any, pointer: Any, kind: Any) -> Any:
    """Reinterpret a pointer as pointing to `kind`, which is a NumPy type or another pointer's element type."""
    result = types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer, kind), generate


def _widen(builder: Any, vector: Any) -> Any:
    if vector.type == FLOATS:
        return vector
    return builder.bitcast(builder.shl(builder.zext(vector, WORDS), WORDS([16] * LANES)), FLOATS)


def narrow(builder: Any, vector: Any) -> Any:
    """Emit the conversion of a float32 vector to bfloat16, rounding to nearest even."""
    if HAS_BFLOAT16:
        halves = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), vector)
        return builder.bitcast(halves, HALVES)
    bits, sixteen = builder.bitcast(vector, WORDS), WORDS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), WORDS([1] * LANES))
    return builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, WORDS([0x7FFF] * LANES))), sixteen), HALVES)


def _address(builder: Any, pointer: Any, kind: Any, offset: Any) -> tuple[Any, Any, str]:
    """Return a vector's address in memory, its LLVM type there, and that type's name in LLVM's intrinsics."""
    layout, name = (FLOATS, "v16f32") if kind.dtype == types.float32 else (HALVES, "v16i16")
    return builder.bitcast(builder.gep(pointer, [offset]), layout.as_pointer()), layout, name


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, INT32)))


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    """Load 16 float32 or bfloat16 values at `pointer + offset`, as a float32 vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, layout, _ = _address(builder, values[0], pointer, values[1])
        return _widen(builder, builder.load(address, align=1, typ=layout))

    return floats(pointer, types.intp), generate


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, layout, _ = _address(builder, values[0], pointer, values[1])
        builder.store(values[2] if layout == FLOATS else narrow(builder, values[2]), address, align=1)

    return types.void(pointer, types.intp, floats), generate


@intrinsic
def load_words(typing: Any, pointer: Any, offset: Any) -> Any:
    """Load a vector of 16 32-bit words. `offset` counts words, whatever the pointer's type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(builder.bitcast(values[0], INT32.as_pointer()), values[1:])
        return builder.load(builder.bitcast(address, WORDS.as_pointer()), align=4, typ=WORDS)

    return words(pointer, types.intp), generate


@intrinsic
def store_bytes(typing: Any, pointer: Any, vector: Any) -> Any:
    """Store the lowest byte of each of a vector's 16 words at `pointer`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        layout = ir.VectorType(ir.IntType(8), LANES)
        builder.store(builder.trunc(values[1], layout), builder.bitcast(values[0], layout.as_pointer()), align=1)

    return types.void(pointer, words), generate


@intrinsic
def _load_first(typing: Any, pointer: Any, offset: Any, count: Any, filler: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, layout, name = _address(builder, values[0], pointer, values[1])
        lanes = _first_lanes(builder, values[2])
        loaded = call(builder, f"llvm.masked.load.{name}.p0", layout, address, INT32(1), lanes, layout(None))
        return builder.select(lanes, _widen(builder, loaded), broadcast(builder, values[3]))

    return floats(pointer, types.intp, types.intp, types.float32), generate


@intrinsic
def _store_first(typing: Any, pointer: Any, offset: Any, count: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, layout, name = _address(builder, values[0], pointer, values[1])
        stored = values[3] if layout == FLOATS else narrow(builder, values[3])
        lanes = _first_lanes(builder, values[2])
        call(builder, f"llvm.masked.store.{name}.p0", ir.VoidType(), stored, address, INT32(1), lanes)

    return types.void(pointer, types.intp, types.intp, floats), generate


@helper
def load_before(pointer: Pointer, offset: int, end: int, filler: float) -> Vector:
    """Load a vector as `load` does, but give `filler` to the lanes at or past the offset `end`."""
    return load(pointer, offset) if offset + LANES <= end else _load_first(pointer, offset, end - offset, filler)


@helper
def store_before(pointer: Pointer, offset: int, end: int, vector: Vector) -> None:
    if offset + LANES <= end:
        store(pointer, offset, vector)
    else:
        _store_first(pointer, offset, end - offset, vector)


@helper
def first_bits(count: int) -> int:
    return -1 if count >= 64 else (1 << max(count, 0)) - 1


@intrinsic(prefer_literal=True)
def stack(typing: Any, count: Any, dtype: Any) -> Any:
    """Allocate a constant `count` of values on the thread's stack, and return a pointer to them."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.dtype)(count, dtype), generate


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    return types.intp(pointer), lambda context, builder, signature, values: builder.ptrtoint(values[0], INT64)


def _prefetcher(*, to_write: bool) -> Any:
    def define(typing: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            emit_prefetch(builder, builder.bitcast(values[0], cgutils.voidptr_t), to_write=to_write)

        return types.void(pointer), generate

    return intrinsic(define)


prefetch_to_read, prefetch_to_write = _prefetcher(to_write=False), _prefetcher(to_write=True)


def emit_prefetch(builder: Any, address: Any, *, to_write: bool) -> None:
    into_second_level, data = INT32(2), INT32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(int(to_write)), into_second_level, data)


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Atomically increment a counter that threads share, and return its previous value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], INT64(1), "monotonic")

    return types.int64(counter), generate


prange: Callable[[int], range] = numba.prange
