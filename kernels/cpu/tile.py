"""The one inner loop: a few rows times a panel of 64 columns. Linear layers and attention are both made of it.

A panel is [depth, 64] in 32-bit cells. A cell holds one float32, or two bfloat16 that are neighbours along the
summed axis, which is what the CPU's bfloat16 dot product takes. A row's sums never depend on the rows beside it,
so a request gets the same bits in any batch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import HAS_AVX512, HAS_BFLOAT16
from .simd import BFLOAT, FLOATS, INT32, INT64, LANES, WORDS, broadcast, call, emit_prefetch

ROWS = 6
COLUMNS = 64
CELLS = ROWS * COLUMNS
PANEL_ROW_BYTES = 4 * COLUMNS
CACHE_LINE = 64
# The sums must stay in registers: 6 x 4 of AVX-512's 32, or 6 x 2 of AVX2's 16.
_VECTORS_AT_ONCE = 4 if HAS_AVX512 else 1


@intrinsic
def multiply_tile(
    typing: Any, rows: Any, count: Any, panel: Any, depth: Any, sums: Any, add: Any, upcoming: Any, pace: Any
) -> Any:
    """Multiply the rows whose addresses `rows` points to by `panel`, and write or `add` to [count, 64] `sums`.

    Meanwhile, prefetch from the address `upcoming`: `pace` bytes for each cache line of the panel.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        paired = panel.dtype != types.float32
        builder.call(_tile_function(builder.module, paired, [value.type for value in values]), values)

    return types.void(rows, types.intp, panel, types.intp, sums, types.boolean, types.intp, types.intp), generate


def _tile_function(module: Any, paired: bool, parameters: list[Any]) -> Any:
    name = f"rayform_tile_{'bfloat16' if paired else 'float32'}"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        rows, count, *rest = function.args
        entry, done = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(done).ret_void()
        switch = ir.IRBuilder(entry).switch(count, done)
        for height in range(1, ROWS + 1):
            builder = ir.IRBuilder(function.append_basic_block())
            switch.add_case(INT64(height), builder.block)
            addresses = [builder.load(builder.gep(rows, [INT64(row)])) for row in range(height)]
            starts = [builder.inttoptr(address, INT32.as_pointer()) for address in addresses]
            for first in range(0, COLUMNS // LANES, _VECTORS_AT_ONCE):
                _emit_loop(builder, paired, starts, range(first, first + _VECTORS_AT_ONCE), *rest)
            builder.branch(done)
    return function


def _emit_loop(
    builder: Any,
    paired: bool,
    rows: list[Any],
    vectors: range,
    panel: Any,
    depth: Any,
    sums: Any,
    add: Any,
    upcoming: Any,
    pace: Any,
) -> None:
    panel, sums = builder.bitcast(panel, WORDS.as_pointer()), builder.bitcast(sums, FLOATS.as_pointer())
    per_row = COLUMNS // LANES
    totals = {
        (row, vector): cgutils.alloca_once_value(builder, FLOATS(None))
        for row in range(len(rows))
        for vector in vectors
    }
    places = {(row, vector): builder.gep(sums, [INT64(row * per_row + vector)]) for row, vector in totals}
    with builder.if_then(add):
        for cell, total in totals.items():
            builder.store(builder.load(places[cell], align=4), total)
    with cgutils.for_range(builder, depth) as loop:
        columns = {}
        for vector in vectors:
            line = builder.add(builder.mul(loop.index, INT64(per_row)), INT64(vector))
            columns[vector] = builder.load(builder.gep(panel, [line]), align=4)
            ahead = builder.inttoptr(builder.add(upcoming, builder.mul(line, pace)), cgutils.voidptr_t)
            emit_prefetch(builder, ahead, to_write=False)
        for multiply_add in _products(paired):
            for row, start in enumerate(rows):
                factor = broadcast(builder, builder.load(builder.gep(start, [loop.index]), align=2))
                for vector in vectors:
                    total = totals[row, vector]
                    builder.store(multiply_add(builder, factor, columns[vector], builder.load(total)), total)
    for cell, total in totals.items():
        builder.store(builder.load(total), places[cell], align=4)


def _products(paired: bool) -> list[Any]:
    """The steps that add the product of two vectors of cells to a vector of sums."""

    def dot_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
        pairs = (builder.bitcast(cells, ir.VectorType(BFLOAT, 2 * LANES)) for cells in (left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)

    def in_float32(widen: Any) -> Any:
        def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
            factors = (builder.bitcast(widen(builder, cells), FLOATS) for cells in (left, right))
            return call(builder, "llvm.fmuladd.v16f32", FLOATS, *factors, total)

        return multiply_add

    if not paired:
        return [in_float32(lambda builder, cells: cells)]
    if HAS_BFLOAT16:
        return [dot_pairs]
    return [
        in_float32(lambda builder, cells: builder.shl(cells, WORDS([16] * LANES))),
        in_float32(lambda builder, cells: builder.and_(cells, WORDS([-(2**16)] * LANES))),
    ]
