"""The matrix product's inner loop for int8 weights, and the quantization of its input rows to int8.

A panel is [depth, 64] cells of four weights, each plus 128, since the CPU multiplies unsigned by signed bytes.
A row is a run of groups: a scale, the sum's starting value, which cancels those 128s, and the group's codes.

With VNNI, one instruction adds four products to a sum of 32 bits. Without it, two instructions add two products to a
sum of 16 bits, so a cell has two sums. A group's scale is then chosen so that neither can overflow, whatever the row.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from .jit import HAS_AVX2, HAS_AVX512, HAS_VNNI, Array, helper, kernel
from .simd import (
    FLOATS,
    INT64,
    LANES,
    WORDS,
    Pointer,
    Vector,
    as_words,
    at,
    broadcast,
    call,
    cast,
    lane,
    largest_size,
    load_before,
    maximum,
    prange,
    shifted,
    splat,
    store_bytes,
    swapped,
)

SHORT_SUMS = HAS_AVX2 and not HAS_VNNI
GROUP = 32 if SHORT_SUMS else 64
"""The number of inputs that share a scale. With one scale per row, a few outliers would drown the rest."""
_STEPS, _HEADER = GROUP // 4, 2
GROUP_CELLS = _HEADER + _STEPS
_LARGEST_CODE, _LARGEST_SHORT_SUM = 127, 32_700
_REGISTER, _SHORTS, _BYTES = (
    ir.VectorType(ir.IntType(bits), (512 if HAS_AVX512 else 256) // bits) for bits in (32, 16, 8)
)
_ROUNDER = 1.5 * 2**23
"""Adding this constant rounds a float32 to an integer, and leaves the integer in the lowest bits."""


def limits_of(codes: Tensor) -> Tensor:
    """Return the bound for each group of int8 weights that keeps its 16-bit sums from overflowing.

    The inputs' squared scale must be at least this bound times the squared norm of the inputs of one sum.

    A sum is at most the product of two norms (Cauchy-Schwarz), and rounding 16 inputs adds at most 2 to their norm.
    """
    if not SHORT_SUMS:
        return torch.zeros(codes.shape[1] // GROUP)
    members = torch.eye(2).repeat_interleave(2, 0).repeat(_STEPS, 1)
    squares = [(part.float().square_().unflatten(1, (-1, GROUP)) @ members).amax((0, 2)) for part in codes.split(1024)]
    return (_LARGEST_SHORT_SUM / torch.stack(squares).amax(0).sqrt() - 2) ** -2


@kernel(parallel=True)
def quantize_rows(inputs: Array, limits: Array, out: Array) -> None:
    for row in prange(len(inputs)):
        # Two short loops let the CPU overlap several groups' square roots and divisions.
        for group in range(len(limits)):
            scale = _scale(at(inputs, row), group * GROUP, inputs.shape[1], limits[group])
            cast(at(out, row, group * GROUP_CELLS), np.float32)[0] = scale
        for group in range(len(limits)):
            _quantize_group(at(inputs, row), group * GROUP, inputs.shape[1], at(out, row, group * GROUP_CELLS))


@helper
def _scale(source: Pointer, start: int, end: int, limit: float) -> float:
    peaks, squares = splat(0.0), splat(0.0)
    for offset in range(0, GROUP, LANES):
        values = load_before(source, start + offset, end, 0.0)
        peaks, squares = maximum(values * values, peaks), squares + values * values
        if SHORT_SUMS:  # Two neighbours' products are added with saturation, which 255 * 128 stays under.
            pairs = values + swapped(values, 1)
            peaks = maximum(pairs * pairs, peaks)
    # A NaN among the values reaches the scale, and so every result.
    scale: float = np.sqrt(largest_size(maximum(peaks * _LARGEST_CODE**-2.0, _sums_of_halves(squares) * limit)))
    return scale


@helper
def _quantize_group(source: Pointer, start: int, end: int, target: Pointer) -> None:
    factor, codes = np.float32(1) / (cast(target, np.float32)[0] + np.float32(1e-20)), splat(0.0)
    for offset in range(0, GROUP, LANES):
        rounded = load_before(source, start + offset, end, 0.0) * factor + _ROUNDER
        store_bytes(shifted(target, _HEADER + offset // 4), as_words(rounded))
        codes = codes + (rounded - _ROUNDER)
    starts = _sums_of_halves(codes) * -128.0
    first, second = np.int32(lane(starts, 0)), np.int32(lane(starts, 2))
    target[1] = first & 0xFFFF | second << 16 if SHORT_SUMS else first + second


@helper
def _sums_of_halves(values: Vector) -> Vector:
    """Replace each lane with the sum of all lanes in the same half (first or last two) of their groups of four."""
    values = values + swapped(values, 1)
    values = values + swapped(values, 4)
    return values + swapped(values, 8)


def emit_integer_loop(builder: Any, rows: list[Any], places: dict[Any, Any], depth: Any, load_columns: Any) -> None:
    """Emit the int8 product loop. A group is summed in integer registers, then scaled and added to `places`."""
    totals = {cell: cgutils.alloca_once(builder, WORDS) for cell in places}
    with cgutils.for_range(builder, builder.udiv(depth, INT64(_STEPS))) as group:
        starts = [builder.gep(row, [builder.mul(group.index, INT64(GROUP_CELLS))]) for row in rows]

        def cell_of(row: int, index: Any) -> Any:
            return broadcast(builder, builder.load(builder.gep(starts[row], [index])))

        for (row, _), total in totals.items():
            builder.store(cell_of(row, INT64(1)), total)
        for step in _steps(builder):
            columns = load_columns(builder.add(builder.mul(group.index, INT64(_STEPS)), step))
            for (row, vector), total in totals.items():
                codes = cell_of(row, builder.add(step, INT64(_HEADER)))
                builder.store(_add_products(builder, builder.load(total), columns[vector], codes), total)
        for (row, vector), total in totals.items():
            sums = builder.sitofp(_whole_sums(builder, builder.load(total)), FLOATS)
            scale, place = builder.bitcast(cell_of(row, INT64(0)), FLOATS), places[row, vector]
            sums = call(builder, "llvm.fmuladd.v16f32", FLOATS, sums, scale, builder.load(place, align=4))
            builder.store(sums, place, align=4)


def _steps(builder: Any) -> Iterator[Any]:
    """Emit a loop over a group's steps, two at a time, and yield the index of each."""
    # LLVM would unroll a loop of a known length, and then the sums would no longer fit in registers.
    count = builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [INT64(_STEPS // 2)], side_effect=False)
    builder.assume(builder.icmp_signed(">", count, INT64(0)))
    with cgutils.for_range(builder, count) as pair:
        for step in range(2):
            yield builder.add(builder.mul(pair.index, INT64(2)), INT64(step))


def _add_products(builder: Any, total: Any, weights: Any, codes: Any) -> Any:
    def with_vnni(*operands: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{512 if HAS_AVX512 else 256}", operands[0].type, *operands)

    def in_short_sums(sums: Any, *factors: Any) -> Any:
        name = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        products = call(builder, name, _SHORTS, *(builder.bitcast(each, _BYTES) for each in factors))
        sums = builder.bitcast(builder.add(builder.bitcast(sums, _SHORTS), products), _REGISTER)
        # Without this barrier, LLVM would reorder the additions until the sums no longer fit in registers.
        return builder.asm(ir.FunctionType(_REGISTER, [_REGISTER]), "", "=v,0", [sums], side_effect=True)

    if HAS_VNNI or SHORT_SUMS:
        return _by_registers(builder, with_vnni if HAS_VNNI else in_short_sums, total, weights, codes)
    for shift in (24, 16, 8, 0):
        weight, code = (builder.shl(cells, WORDS([shift] * LANES)) for cells in (weights, codes))
        down = WORDS([24] * LANES)
        total = builder.add(total, builder.mul(builder.lshr(weight, down), builder.ashr(code, down)))
    return total


def _whole_sums(builder: Any, total: Any) -> Any:
    def add_pairs(sums: Any) -> Any:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return call(builder, name, _REGISTER, builder.bitcast(sums, _SHORTS), _SHORTS([1] * _SHORTS.count))

    return _by_registers(builder, add_pairs, total) if SHORT_SUMS else total


def _by_registers(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply `emit` to the vectors' registers, and join the results. Without AVX-512, a vector takes two registers."""
    parts = []
    for first in range(0, LANES, _REGISTER.count):
        chosen = _REGISTER(list(range(first, first + _REGISTER.count)))
        parts.append(emit(*(builder.shuffle_vector(vector, vector, chosen) for vector in vectors)))
    return builder.shuffle_vector(parts[0], parts[-1], WORDS(list(range(LANES))))
