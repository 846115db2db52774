"""Mixture-of-experts kernels: group the tokens by expert, run two grouped matrix products, and sum the results.

A pair is a token and one of its chosen experts, numbered token * PER_TOKEN + the index of the choice. `pairs` lists the
pairs of this GPU's experts, sorted by expert: expert e has pairs[starts[e]:starts[e + 1]].
"""

import triton.language as tl

from .functions import activated, gated
from .jit import jit


@jit
def group_pairs(
    chosen: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    pair_count: tl.tensor,
    FIRST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sort the (token, expert) pairs by expert into `pairs`, and write each expert's offset to `starts`.

    Each program handles one expert: it counts the pairs of earlier experts, and then lists its own.
    """
    own, lanes = tl.program_id(0), tl.arange(0, LANES)
    earlier = tl.zeros((LANES,), tl.int32)
    for offset in range(0, pair_count, LANES):
        experts = tl.load(chosen + offset + lanes, mask=offset + lanes < pair_count, other=-1).to(tl.int32) - FIRST
        earlier += ((experts >= 0) & (experts < own)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + own, place)
    for offset in range(0, pair_count, LANES):
        is_own = tl.load(chosen + offset + lanes, mask=offset + lanes < pair_count, other=-1) == FIRST + own
        tl.store(pairs + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, offset + lanes, mask=is_own)
        place += tl.sum(is_own.to(tl.int32))
    tl.store(starts + own + 1, place, mask=own == tl.num_programs(0) - 1)


@jit
def multiply(
    inputs: tl.tensor,
    input_shares: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply each (token, expert) pair's input by the expert's matrix, with bias and activation, into a row of `out`.

    A program finds its own expert, so the host need not know how many pairs each expert has.
    """
    expert, rows, real = find_tile(pairs, starts, tl.program_id(1), EXPERTS, PADDED_EXPERTS, ROWS)
    rows = rows[:, None]
    if expert < EXPERTS:
        columns, steps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
        matrix_rows = expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + columns % OUTPUTS
        left = inputs + rows // PAIRS_PER_INPUT * INPUTS + steps[None, :]
        right = matrices + matrix_rows * INPUTS + steps[:, None]

        result = tl.zeros((ROWS, COLUMNS), tl.float32)
        to_gate = tl.zeros((ROWS, COLUMNS), tl.float32)
        for offset in range(0, INPUTS, DEPTH):
            inside = (steps < INPUTS - offset) | (INPUTS % DEPTH == 0)
            values = tl.load(left + offset, mask=inside[None, :], other=0.0)
            weights = tl.load(right + offset, mask=inside[:, None], other=0.0)
            result = tl.dot(values, weights, result, input_precision="ieee")
            if GATED:
                weights = tl.load(right + OUTPUTS * INPUTS + offset, mask=inside[:, None], other=0.0)
                to_gate = tl.dot(values, weights, to_gate, input_precision="ieee")

        result = scaled_and_biased(result, input_shares, rows, biases, matrix_rows)
        if GATED:
            to_gate = scaled_and_biased(to_gate, input_shares, rows, biases, matrix_rows + OUTPUTS)
            result = gated(to_gate, result, FUNCTION, ALPHA, LIMIT)
        else:
            result = activated(result, FUNCTION)
        tl.store(out + rows * OUTPUTS + columns, result, mask=real[:, None] & (columns < OUTPUTS))


@jit
def find_tile(
    pairs: tl.tensor,
    starts: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's expert, its (token, expert) pairs, and a mask that is false for padding.

    For a tile past the last one, the expert is at least EXPERTS.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    firsts = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    lasts = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    tile_counts = (lasts - firsts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    own_tile = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
    places = tl.load(starts + expert, mask=expert < EXPERTS, other=0) + own_tile * ROWS + tl.arange(0, ROWS)
    real = places < tl.load(starts + expert + 1, mask=expert < EXPERTS, other=0)
    return expert, tl.load(pairs + places, mask=real, other=0).to(tl.int64), real


@jit
def scaled_and_biased(
    sums: tl.tensor, shares: tl.tensor, rows: tl.tensor, biases: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    if shares is not None:
        sums *= tl.load(shares + rows)
    if biases is not None:
        sums += tl.load(biases + columns).to(tl.float32)
    return sums


@jit
def add_shares(
    results: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add the results of each token's chosen experts to its row of `out`, weighted by the routing weights `shares`.

    `shares` is None if the weights were already applied to the inputs. Experts on other GPUs are skipped.
    """
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(out + token * SIZE + columns, mask=columns < SIZE, other=0.0).to(tl.float32)
    for rank in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + rank
        expert = tl.load(chosen + pair) - FIRST
        computed = (columns < SIZE) & (expert >= 0) & (expert < EXPERTS)
        result = tl.load(results + pair * SIZE + columns, mask=computed, other=0.0).to(tl.float32)
        if shares is not None:
            result *= tl.load(shares + pair)
        total += result
    tl.store(out + token * SIZE + columns, total, mask=columns < SIZE)
