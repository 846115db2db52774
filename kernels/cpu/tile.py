"""The one inner loop: a few rows times a panel of 64 columns. Linear layers and attention are both made of it.

A panel is [depth, 64] in 32-bit cells. A cell holds one float32, or two bfloat16 that are neighbours along the
summed axis, which is what the CPU's bfloat16 dot product takes, or four int8 (see `integers.py`). A row's sums never
depend on the rows beside it, so a request gets the same bits in any batch.

Rows of float32 may meet a panel of 16 bits, which the loop widens as it reads, with the result of a float32 panel.
A panel of int16 holds float16: each 16 cells have one input's 16 columns, and then the next input's.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .integers import emit_integer_loop
from .jit import HAS_AVX512, HAS_BFLOAT16
from .simd import BFLOAT, FLOATS, INT32, INT64, LANES, WORDS, broadcast, call, emit_prefetch, floats, narrow

ROWS = 6
COLUMNS = 64
CELLS = ROWS * COLUMNS
PANEL_ROW_BYTES = 4 * COLUMNS
CACHE_LINE = 64
ROW_LINES = PANEL_ROW_BYTES // CACHE_LINE
_VECTORS_AT_ONCE = (4,) * ROWS if HAS_AVX512 else (4, 2, 1, 1, 1, 1)
"""For each height of a tile, the vectors of columns in one pass. The sums must fit in registers, and a short tile
needs enough of them that no product waits for the one before.
"""
_SIXTEEN, _UPPER, _LOWER, _HALF = (WORDS([value] * LANES) for value in (16, -(2**16), 2**16 - 1, 2**15))


class _Kind(NamedTuple):
    panel: Any
    is_widened: bool
    """Whether the rows are float32 and the panel is 16-bit, so that the panel is widened as it is read."""


@intrinsic
def multiply_tile(
    typing: Any, like: Any, rows: Any, count: Any, panel: Any, depth: Any, sums: Any, add: Any, upcoming: Any, pace: Any
) -> Any:
    """Multiply the rows whose addresses `rows` points to by `panel`, and write or `add` to [count, 64] `sums`.

    `like` is any array or pointer of the rows' type. Meanwhile, prefetch from the address `upcoming`: `pace` bytes for
    each cache line of the panel.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = _Kind(panel.dtype, like.dtype == types.float32 and panel.dtype.bitwidth == 16)
        builder.call(_tile_function(builder.module, kind, [value.type for value in values[1:]]), values[1:])

    return types.void(like, rows, types.intp, panel, types.intp, sums, types.boolean, types.intp, types.intp), generate


def _tile_function(module: Any, kind: _Kind, parameters: list[Any]) -> Any:
    name = f"rayform_tile_{kind.panel}_{kind.is_widened}"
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
            width = _VECTORS_AT_ONCE[height - 1]
            for first in range(0, COLUMNS // LANES, width):
                _emit_loop(builder, kind, starts, range(first, first + width), *rest)
            builder.branch(done)
    return function


def _emit_loop(
    builder: Any,
    kind: _Kind,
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
    places = {
        (row, vector): builder.gep(sums, [INT64(row * per_row + vector)])
        for row in range(len(rows))
        for vector in vectors
    }

    def read(source: Any, index: Any, vector: int) -> Any:
        return builder.load(
            builder.gep(source, [builder.add(builder.mul(index, INT64(per_row)), INT64(vector))]), align=4
        )

    def load_columns(index: Any) -> dict[int, Any]:
        columns = {}
        for vector in vectors:
            columns[vector] = read(panel, index, vector)
            # A pass over part of the columns skips lines, but memory is faster if the prefetches skip none.
            turn = builder.add(builder.mul(index, INT64(len(vectors))), INT64(vector - vectors[0]))
            turn = builder.add(turn, builder.mul(depth, INT64(vectors[0])))
            ahead = builder.inttoptr(builder.add(upcoming, builder.mul(turn, pace)), cgutils.voidptr_t)
            emit_prefetch(builder, ahead, to_write=False)
        return columns

    if kind.panel == types.uint8:
        with builder.if_then(builder.not_(add)):
            for place in places.values():
                builder.store(FLOATS(None), place, align=4)
        emit_integer_loop(builder, rows, places, depth, load_columns)
        return
    totals = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in places}
    with builder.if_then(add):
        for cell, total in totals.items():
            builder.store(builder.load(places[cell], align=4), total)
    # AVX2 has no register to keep the cells for their second half. LLVM would spill them, so they are read again
    # through a pointer that it cannot tell is the same.
    again = builder.asm(ir.FunctionType(panel.type, [panel.type]), "", "=r,0", [panel], side_effect=False)
    with cgutils.for_range(builder, depth) as loop:
        columns = load_columns(loop.index)
        for half, multiply_add in enumerate(_products(kind)):
            if half and not HAS_AVX512:
                columns = {vector: read(again, loop.index, vector) for vector in vectors}
            index = builder.add(builder.mul(loop.index, INT64(2)), INT64(half)) if kind.is_widened else loop.index
            for row, start in enumerate(rows):
                factor = broadcast(builder, builder.load(builder.gep(start, [index]), align=2))
                for vector in vectors:
                    total = totals[row, vector]
                    builder.store(multiply_add(builder, factor, columns[vector], builder.load(total)), total)
    for cell, total in totals.items():
        builder.store(builder.load(total), places[cell], align=4)


def _products(kind: _Kind) -> list[Any]:
    """Return the emitters that multiply two vectors of cells and add the result to a vector of sums, in order."""

    def dot_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
        pairs = (builder.bitcast(cells, ir.VectorType(BFLOAT, 2 * LANES)) for cells in (left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)

    def in_float32(widen: Any) -> Any:
        def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
            cells = left if kind.is_widened else widen(builder, left), widen(builder, right)
            factors = (builder.bitcast(each, FLOATS) for each in cells)
            return call(builder, "llvm.fmuladd.v16f32", FLOATS, *factors, total)

        return multiply_add

    def from_float16(first: int) -> Any:
        def widen(builder: Any, cells: Any) -> Any:
            halves = builder.bitcast(cells, ir.VectorType(ir.HalfType(), 2 * LANES))
            return builder.fpext(builder.shuffle_vector(halves, halves, WORDS([*range(first, first + LANES)])), FLOATS)

        return widen

    if kind.panel == types.float32:
        return [in_float32(lambda builder, cells: cells)]
    if kind.panel == types.int16:
        return [in_float32(from_float16(first)) for first in (0, LANES)]
    if HAS_BFLOAT16 and not kind.is_widened:
        return [dot_pairs]
    return [
        in_float32(lambda builder, cells: builder.shl(cells, _SIXTEEN)),
        in_float32(lambda builder, cells: builder.and_(cells, _UPPER)),
    ]


# Kernels that write panels do so by pairs of rows, 16 columns at a time, whichever type the panel has.

_PAIR = types.UniTuple(floats, 2)


@intrinsic
def load_pair(typing: Any, panel: Any, pair: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _load_rows(builder, panel, *values)
        return context.make_tuple(builder, _PAIR, [builder.bitcast(row, FLOATS) for row in rows])

    return _PAIR(panel, types.intp, types.intp), generate


@intrinsic
def store_pair(typing: Any, panel: Any, pair: Any, column: Any, even: Any, odd: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = values[3:]
        if panel.dtype != types.float32:
            turns = ir.VectorType(INT32, 2 * LANES)([lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
            rows = [builder.shuffle_vector(*(narrow(builder, row) for row in rows), turns)]
        _store_cells(builder, panel, rows, *values[:3])

    return types.void(panel, types.intp, types.intp, floats, floats), generate


@intrinsic
def load_split_pair(typing: Any, panel: Any, remainders: Any, pair: Any, column: Any) -> Any:
    """Load two rows of 16 float32 values exactly as `store_split_pair` stored them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _load_rows(builder, panel, values[0], *values[2:])
        if panel.dtype != types.float32:
            rests = _load_rows(builder, panel, *values[1:])
            rows = [builder.add(row, builder.ashr(rest, _SIXTEEN)) for row, rest in zip(rows, rests, strict=True)]
        return context.make_tuple(builder, _PAIR, [builder.bitcast(row, FLOATS) for row in rows])

    return _PAIR(panel, remainders, types.intp, types.intp), generate


@intrinsic
def store_split_pair(typing: Any, panel: Any, remainders: Any, pair: Any, column: Any, even: Any, odd: Any) -> Any:
    """Store two rows of 16 float32 values losslessly. A bfloat16 `panel` leaves the low 16 bits to `remainders`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = [builder.bitcast(row, WORDS) for row in values[4:]]
        if panel.dtype != types.float32:
            rests = builder.or_(builder.and_(rows[0], _LOWER), builder.shl(rows[1], _SIXTEEN))
            _store_cells(builder, panel, [rests], *values[1:4])
            first, second = (builder.add(row, _HALF) for row in rows)
            rows = [builder.or_(builder.lshr(first, _SIXTEEN), builder.and_(second, _UPPER))]
        _store_cells(builder, panel, rows, values[0], *values[2:4])

    return types.void(panel, remainders, types.intp, types.intp, floats, floats), generate


def _cell_addresses(builder: Any, kind: Any, panel: Any, pair: Any, column: Any) -> list[Any]:
    start = builder.bitcast(builder.gep(panel, [builder.mul(pair, INT64(2 * COLUMNS))]), INT32.as_pointer())
    rows = range(2 if kind.dtype == types.float32 else 1)
    return [builder.gep(start, [builder.add(column, INT64(row * COLUMNS))]) for row in rows]


def _load_rows(builder: Any, kind: Any, panel: Any, pair: Any, column: Any) -> list[Any]:
    addresses = _cell_addresses(builder, kind, panel, pair, column)
    cells = [builder.load(builder.bitcast(address, WORDS.as_pointer()), align=2) for address in addresses]
    return cells if len(cells) == 2 else [builder.shl(cells[0], _SIXTEEN), builder.and_(cells[0], _UPPER)]


def _store_cells(builder: Any, kind: Any, cells: list[Any], panel: Any, pair: Any, column: Any) -> None:
    for address, vector in zip(_cell_addresses(builder, kind, panel, pair, column), cells, strict=True):
        builder.store(builder.bitcast(vector, WORDS), builder.bitcast(address, WORDS.as_pointer()), align=2)
