"""Norms and activations, each in one pass over its rows."""

import triton.language as tl

from .jit import jit


@jit
def rms_norm(
    inputs: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, COLUMNS)
    values = tl.load(inputs + start + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    scales = tl.load(scale + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON)
    tl.store(out + start + columns, values * factor * scales, mask=columns < SIZE)


@jit
def gate(inputs: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """A row of `inputs` has SIZE gates, then the values that they gate."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = tl.load(inputs + 2 * row * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    values = tl.load(inputs + (2 * row + 1) * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gates * tl.sigmoid(gates) * values, mask=columns < SIZE)
