"""Matrix products with quantized weights, which are dequantized in registers, a tile at a time.

The codes are [HEIGHT, INPUTS] in bytes or nibbles, and the scales and zeros are [groups, HEIGHT]. The experts of a
layer are one tall matrix. A tile of weights is the left operand, the only one that sm_90 takes from registers.
"""

import triton.language as tl

from .experts import find_tile, scaled_and_biased
from .functions import activated, gated
from .jit import jit


@jit
def multiply_quantized(
    inputs: tl.tensor,
    input_shares: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    biases: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    LAYOUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ADD: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply `inputs` by a quantized matrix, with bias and activation. With `pairs`, act like `experts.multiply`.

    The grid's third axis splits the input dimension (split-K), and each part writes its own slice of `out`.
    """
    INPUTS: tl.constexpr = LAYOUT.inputs
    if pairs is None:
        expert, rows, column_tile = 0, tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
        real, rows = rows < row_count, tl.minimum(rows, row_count - 1).to(tl.int64)
    else:
        expert, rows, real = find_tile(pairs, starts, tl.program_id(1), EXPERTS, PADDED_EXPERTS, ROWS)
        column_tile = tl.program_id(0)
    rows, columns = rows[None, :], column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    if expert < EXPERTS:
        matrix_rows = expert * (2 if GATED else 1) * OUTPUTS + (columns % OUTPUTS).to(tl.int64)
        steps = tl.arange(0, DEPTH)[:, None]
        right = inputs + rows // PAIRS_PER_INPUT * INPUTS + steps

        result = tl.zeros((COLUMNS, ROWS), tl.float32)
        to_gate = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(tl.program_id(2), tl.cdiv(INPUTS, DEPTH), tl.num_programs(2)):
            values = tl.load(
                right + step * DEPTH, mask=(steps < INPUTS - step * DEPTH) | (INPUTS % DEPTH == 0), other=0.0
            )
            weights = _weights(codes, scales, zeros, matrix_rows, step, LAYOUT, COLUMNS, DEPTH)
            result = tl.dot(weights.to(values.dtype), values, result, input_precision="ieee")
            if GATED:
                weights = _weights(codes, scales, zeros, matrix_rows + OUTPUTS, step, LAYOUT, COLUMNS, DEPTH)
                to_gate = tl.dot(weights.to(values.dtype), values, to_gate, input_precision="ieee")

        result = scaled_and_biased(result, input_shares, rows, biases, matrix_rows)
        if GATED:
            to_gate = scaled_and_biased(to_gate, input_shares, rows, biases, matrix_rows + OUTPUTS)
            result = gated(to_gate, result, FUNCTION, ALPHA, LIMIT)
        else:
            result = activated(result, FUNCTION)
        targets = out + (tl.program_id(2) * row_count + rows) * OUTPUTS + columns
        inside = real[None, :] & (columns < OUTPUTS)
        if ADD:
            result += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
        tl.store(targets, result, mask=inside)


@jit
def add_parts(
    parts: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    part_count: tl.tensor,
    SIZE: tl.constexpr,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the partial results of a split-K product and the bias into `out`, in a fixed order, unlike atomic adds."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for part in range(part_count):
        total += tl.load(parts + (part * tl.num_programs(0) + row) * SIZE + columns, mask=columns < SIZE, other=0.0)
    if biases is not None:
        total += tl.load(biases + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    if ADD:
        total += tl.load(out + row * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, total, mask=columns < SIZE)


@jit
def expand(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Dequantize a whole matrix into `out`."""
    HEIGHT: tl.constexpr = LAYOUT.height
    INPUTS: tl.constexpr = LAYOUT.inputs
    rows = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]).to(tl.int64)
    places = tl.program_id(0) * DEPTH + tl.arange(0, DEPTH)[None, :]
    weights = _weights(codes, scales, zeros, rows % HEIGHT, tl.program_id(0), LAYOUT, COLUMNS, DEPTH)
    tl.store(out + rows * INPUTS + places, weights, mask=(rows < HEIGHT) & (places < INPUTS))


@jit
def round_to_fp8(
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    token_count: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantize activations to FP8 (e4m3), with one scale for each GROUP values. The scales are [groups, rows].

    A program takes GROUPS groups of one row. Rows past `token_count` become zeros.
    """
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = tl.arange(0, COLUMNS)[None, :]
    places, real = row * SIZE + groups[:, None] * GROUP + columns, groups < SIZE // GROUP
    inside = real[:, None] & (columns < GROUP)
    values = tl.load(inputs + places, mask=inside & (row < token_count), other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) * (1 / 448)  # The largest value of e4m3.
    tl.store(scales + groups * tl.num_programs(0) + row, scale, mask=real)
    tl.store(codes + places, (values * (1 / scale)[:, None]).to(tl.float8e4nv), mask=inside)


@jit
def _weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Dequantize DEPTH weights of each of `rows`, from step * DEPTH on, to float32. Any padding is finite."""
    KIND: tl.constexpr = LAYOUT.kind
    INPUTS: tl.constexpr = LAYOUT.inputs
    SPAN: tl.constexpr = LAYOUT.span
    PER_BYTE: tl.constexpr = 1 if KIND == "int8" or KIND == "fp8" else 2
    places = step * (DEPTH // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    inside = (places < INPUTS // PER_BYTE) | (INPUTS % DEPTH == 0)
    bits = tl.load(codes + rows * (INPUTS // PER_BYTE) + places, mask=inside, other=0)
    if PER_BYTE == 2:
        bits = tl.interleave(bits & 15, bits >> 4)
    bits = tl.reshape(bits, (COLUMNS, DEPTH // SPAN, SPAN)).to(tl.int32)

    groups = tl.minimum(step * DEPTH + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN, INPUTS - 1) // LAYOUT.group
    scale = tl.load(scales + groups * LAYOUT.height + rows).to(tl.float32)[:, :, None]
    if KIND == "fp8":
        values = _half((bits & 128) << 8 | (bits & 127) << 7) * (scale * 2.0**8)
    elif KIND == "mxfp4":
        values = _half((bits & 8) << 12 | (bits & 7) << 9) * (scale * 2.0**14)
    elif KIND == "int8":
        values = (_above(bits ^ 128) - (2.0**23 + 128)) * scale
    elif zeros is None:
        values = (_above(bits) - (2.0**23 + 8)) * scale
    else:
        zero = tl.load(zeros + groups * LAYOUT.height + rows).to(tl.int32)[:, :, None]
        values = (_above(bits) - _above(zero)) * scale
    return tl.reshape(values, (COLUMNS, DEPTH))


@jit
def _half(bits: tl.tensor) -> tl.tensor:
    """Reinterpret `bits` as float16, and convert to float32.

    An FP8 or FP4 value placed in those bits is off only by a power of two, so the GPU needs no type for it.
    """
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _above(integers: tl.tensor) -> tl.tensor:
    """Return 2 ** 23 + integers in float32, without the GPU's slow conversion."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True)
