"""Norms, activations and gates, each in one pass over its rows."""

import triton.language as tl

from .functions import activated, gated
from .jit import jit


@jit
def take_rows(
    source: tl.tensor, rows: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, SCALE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Gather the given `rows` of `source` into `out`, multiplied by SCALE."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(source + tl.load(rows + row).to(tl.int64) * SIZE + columns, mask=columns < SIZE, other=0.0)
    tl.store(out + row * SIZE + columns, values.to(tl.float32) * SCALE, mask=columns < SIZE)


@jit
def rms_norm(
    inputs: tl.tensor,
    input_stride: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    sum_scale: tl.tensor,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the RMS norm of `inputs` to `out`. With a `sum_scale`, add it to `out` and scale the sum.

    A program takes one group of one row.
    """
    row, real = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, COLUMNS)
    values = tl.load(inputs + row * input_stride + columns, mask=real, other=0.0).to(tl.float32)
    scales = tl.load(scale + columns, mask=real, other=0.0)
    result = values * tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON) * scales
    if sum_scale is not None:
        result = (result + tl.load(out + row * out_stride + columns, mask=real, other=0.0).to(tl.float32)) * sum_scale
    tl.store(out + row * out_stride + columns, result, mask=real)


@jit
def layer_norm(
    inputs: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, COLUMNS)
    real = columns < SIZE
    values = tl.load(inputs + start + columns, mask=real, other=0.0).to(tl.float32)
    centered = tl.where(real, values - tl.sum(values) / SIZE, 0.0)
    scales, biases = tl.load(scale + columns, mask=real, other=0.0), tl.load(bias + columns, mask=real, other=0.0)
    result = centered * tl.rsqrt(tl.sum(centered * centered) / SIZE + EPSILON) * scales + biases
    tl.store(out + start + columns, result, mask=real)


@jit
def gate(
    values: tl.tensor,
    value_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    SIZE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write `values` times the activation of `gates` to `out`. With ONE_GATE, each row has a single gate."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own_values = tl.load(values + row * value_stride + columns, mask=columns < SIZE, other=0.0)
    if ONE_GATE:
        own_gates = tl.load(gates + row * gate_stride)
    else:
        own_gates = tl.load(gates + row * gate_stride + columns, mask=columns < SIZE, other=0.0)
    result = gated(own_values.to(tl.float32), own_gates.to(tl.float32), FUNCTION, ALPHA, LIMIT)
    tl.store(out + row * out_stride + columns, result, mask=columns < SIZE)


@jit
def activate(
    inputs: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, FUNCTION: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(inputs + row * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, activated(values, FUNCTION), mask=columns < SIZE)
