"""Recurrent layers: a convolution, then a scan for DeltaNet and Mamba. States have the reference's layout.

The lists of sequences and of pieces start with their lengths, and programs stride through them.
"""

import triton.language as tl

from .. import batch
from . import plan
from .functions import activated, softplus
from .jit import jit

NO_STATE = tl.constexpr(batch.NO_STATE)
PIECE_TOKENS = tl.constexpr(plan.PIECE_TOKENS)


@jit
def convolve(
    projected: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    pieces: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SHORT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run a causal depthwise convolution with SiLU, and save its input history to the target states.

    SHORT computes a whole gated `ShortConvolution` instead. A program takes some channels of one piece of a sequence.
    Only the first piece reads the source state, so it also writes the last target state, which may be the same slot.
    """
    tl.static_assert(TAPS <= PIECE_TOKENS + 1)
    channels = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = channels < CHANNELS
    for index in range(tl.program_id(0), tl.load(pieces).to(tl.int32), tl.num_programs(0)):
        piece = pieces + 1 + 4 * index
        start, end, source, first = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
        history = states + source * state_stride + (TAPS - 1) * CHANNELS + channels
        sequence = projected + start * row_stride + channels, row_stride, history, real, source != NO_STATE
        for token in range(first, tl.minimum(first + PIECE_TOKENS, end)):
            total = tl.load(bias + channels, mask=real, other=0.0)
            for tap in tl.static_range(TAPS):
                values = _input(sequence, token - start - (TAPS - 1 - tap), CHANNELS, SHORT)
                total += values * tl.load(weight + tap * CHANNELS + channels, mask=real, other=0.0)
            if SHORT:
                total *= tl.load(projected + token * row_stride + CHANNELS + channels, mask=real, other=0.0)
            else:
                total = activated(total, "silu")
            tl.store(out + token * CHANNELS + channels, total, mask=real)

            target = tl.load(targets + token)
            if (target != NO_STATE) & (token < end - 1):
                _keep(sequence, token + 1 - start, states + target * state_stride + channels, CHANNELS, TAPS, SHORT)
        last_target = tl.load(targets + end - 1)
        if (last_target != NO_STATE) & (first == start):
            _keep(sequence, end - start, states + last_target * state_stride + channels, CHANNELS, TAPS, SHORT)


@jit
def _input(sequence: tl.tensor, offset: tl.tensor, CHANNELS: tl.constexpr, SHORT: tl.constexpr) -> tl.tensor:
    """Load the convolution's input at `offset` from the sequence's first new token. If negative, read the history."""
    first_row, row_stride, history_end, real, has_history = sequence
    row, is_new = first_row + offset * row_stride, real & (offset >= 0)
    values = tl.load(row, mask=is_new, other=0.0).to(tl.float32)
    if SHORT:
        values *= tl.load(row + 2 * CHANNELS, mask=is_new, other=0.0).to(tl.float32)
    return values + tl.load(history_end + offset * CHANNELS, mask=real & (offset < 0) & has_history, other=0.0)


@jit
def _keep(
    sequence: tl.tensor,
    length: tl.tensor,
    target: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """Write the history after `length` tokens. The oldest input goes first, so a history can shift in place."""
    for tap in tl.static_range(TAPS - 1):
        values = _input(sequence, length - (TAPS - 1 - tap), CHANNELS, SHORT)
        tl.debug_barrier()
        tl.store(target + tap * CHANNELS, values, mask=sequence[3])


@jit
def scan(
    convolved: tl.tensor,
    projected: tl.tensor,
    row_stride: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    sequences: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run the DeltaNet or Mamba 2 recurrence over each sequence's tokens, and write the outputs and target states.

    Without `skips` it is the delta rule, up to its norm. With them it is Mamba 2: b is a key, c a query, x a value. A
    program keeps some columns of one head's state matrix in registers, through all the tokens of a sequence.
    """
    KEYS_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = HEADS * SIZE
    CHANNELS: tl.constexpr = 2 * KEYS_WIDTH + WIDTH
    head, rows, columns = tl.program_id(1), tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real_columns, real = columns < SIZE, (rows < KEY_SIZE)[:, None] & (columns < SIZE)[None, :]
    key_places, places = head // (HEADS // KEY_HEADS) * KEY_SIZE + rows, head * SIZE + columns
    rest = projected + CHANNELS
    if skips is None:
        vectors = convolved + key_places, convolved + KEYS_WIDTH + key_places, convolved + 2 * KEYS_WIDTH + places
        extras = rest + WIDTH + head + tl.zeros_like(places), rest + WIDTH + HEADS + head
    else:
        vectors = convolved + WIDTH + KEYS_WIDTH + key_places, convolved + WIDTH + key_places, convolved + places
        extras = rest + places, rest + WIDTH + head
    layout = vectors, extras, targets, row_stride, rows < KEY_SIZE, real_columns
    matrices, cells = states + (TAPS - 1) * CHANNELS + head * KEY_SIZE * SIZE, rows[:, None] * SIZE + columns[None, :]
    decay, step_bias = tl.load(decays + head), tl.load(step_biases + head)

    for index in tl.range(tl.program_id(2), tl.load(sequences).to(tl.int32), tl.num_programs(2), disable_licm=True):
        sequence = sequences + 1 + 3 * index
        start, end, source = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2)
        state = tl.load(matrices + source * state_stride + cells, mask=real & (source != NO_STATE), other=0.0)
        ahead = _fetch(layout, start, CHANNELS)
        for token in range(start, end):
            queries, keys, values, gates, step, target = ahead
            ahead = _fetch(layout, tl.minimum(token + 1, end - 1), CHANNELS)  # It arrives during the work below.
            queries, keys, values = queries.to(tl.float32), keys.to(tl.float32), values.to(tl.float32)
            gates, step = gates.to(tl.float32), softplus(step.to(tl.float32) + step_bias)
            if skips is None:
                keys *= tl.rsqrt(tl.sum(keys * keys) + 1e-6)
                queries *= tl.rsqrt((tl.sum(queries * queries) + 1e-6) * KEY_SIZE)
                state *= tl.exp(decay * step)
                errors = values[None, :] - tl.sum(keys[:, None] * state, 0, keep_dims=True)
                state += keys[:, None] * (errors * tl.sigmoid(gates)[None, :])
                result = tl.sum(queries[:, None] * state, 0)
            else:
                step = tl.minimum(tl.maximum(step, LEAST_STEP), MOST_STEP)
                state = state * tl.exp(decay * step) + keys[:, None] * (step * values)[None, :]
                result = tl.sum(queries[:, None] * state, 0) + tl.load(skips + head) * values
                result *= activated(gates, "silu")
            tl.store(out + token * WIDTH + places, result, mask=real_columns)
            if target != NO_STATE:
                tl.store(matrices + target * state_stride + cells, state, mask=real)


@jit
def _fetch(layout: tl.tensor, token: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Load a token's query, key, value, gates (the delta rule's b, or Mamba's z), step and target."""
    vectors, extras, targets, row_stride, real_rows, real_columns = layout
    return (
        tl.load(vectors[0] + token * CHANNELS, mask=real_rows, other=0.0),
        tl.load(vectors[1] + token * CHANNELS, mask=real_rows, other=0.0),
        tl.load(vectors[2] + token * CHANNELS, mask=real_columns, other=0.0),
        tl.load(extras[0] + token * row_stride, mask=real_columns, other=0.0),
        tl.load(extras[1] + token * row_stride),
        tl.load(targets + token),
    )


@jit
def _load(places: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(places, mask=real, other=0.0).to(tl.float32)


@jit
def norm_and_gate(
    results: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply DeltaNet's final RMS norm and SiLU gate to `results` in place. A program takes ROWS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    places, real = heads * SIZE + columns, (heads < HEADS) & (columns < SIZE)
    values = _load(results + token * HEADS * SIZE + places, real)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPSILON)
    values *= _load(scale + columns, columns < SIZE) * activated(
        _load(gates + token * gate_stride + places, real), "silu"
    )
    tl.store(results + token * HEADS * SIZE + places, values, mask=real)
