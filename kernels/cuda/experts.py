"""All the experts of a layer as two grouped products and a sum.

A pair is a token and one of its chosen experts, numbered token * PER_TOKEN + rank. `pairs` lists them by expert,
and expert e has those from starts[e] up to starts[e + 1].
"""

import triton.language as tl

from .jit import jit


@jit
def multiply(
    inputs: tl.tensor,
    matrices: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A row of `out` for each pair. A program finds its own expert, so the host need not know how many each has."""
    tile, experts = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    lasts = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    tile_counts = (lasts - firsts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert < EXPERTS:
        own_tile = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
        places = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)
        real = places < tl.load(starts + expert + 1)
        rows = tl.load(pairs + places, mask=real, other=0)
        columns, steps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        left = inputs + (rows // PAIRS_PER_INPUT)[:, None] * INPUTS + steps[None, :]
        matrix = matrices + expert * (2 if GATED else 1) * OUTPUTS * INPUTS
        right = matrix + (columns % OUTPUTS)[None, :] * INPUTS + steps[:, None]

        result = tl.zeros((ROWS, COLUMNS), tl.float32)
        gated = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, INPUTS, DEPTH):
            inside = steps < INPUTS - offset
            values = tl.load(left + offset, mask=inside[None, :], other=0.0)
            weights = tl.load(right + offset, mask=inside[:, None], other=0.0)
            result = tl.dot(values, weights, result, input_precision="ieee")
            if GATED:
                weights = tl.load(right + OUTPUTS * INPUTS + offset, mask=inside[:, None], other=0.0)
                gated = tl.dot(values, weights, gated, input_precision="ieee")
        if GATED:
            result *= tl.sigmoid(result) * gated
        stored = real[:, None] & (columns < OUTPUTS)[None, :]
        tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], result, mask=stored)


@jit
def add_shares(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(out + token * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    for rank in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + rank
        expert = tl.load(chosen + pair)
        computed = (columns < SIZE) & (expert >= 0) & (expert < EXPERTS)
        result = tl.load(results + pair * SIZE + columns, mask=computed, other=0.0).to(tl.float32)
        total += tl.load(shares + pair) * result
    tl.store(out + token * SIZE + columns, total, mask=columns < SIZE)
