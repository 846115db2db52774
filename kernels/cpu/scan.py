"""The gated delta net and Mamba 2, over state slots.

Both decay a matrix at each token, add a key times a value to it, and read it with a query. Here the matrix changes
only at every 16th token of a sequence. Until then the keys and values wait in a log, and a read is the decayed
matrix's answer plus attention over the log. So decoding only reads the matrix, and prefill multiplies it by many
tokens at once, by the same arithmetic: a result does not depend on where the chunks were cut.
"""

import numpy as np

from ..batch import NO_STATE
from .activations import softplus, times_sigmoid
from .convolution import convolve, oldest_row
from .jit import Array, helper, kernel
from .rows import normalize, rescale, sum_of_squares
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    address_of,
    at,
    cast,
    claim,
    exp2,
    first_bits,
    lane_sum,
    load,
    load_before,
    maximum,
    prange,
    prefetch_to_read,
    shifted,
    splat,
    stack,
    store,
    store_before,
    to_flags,
    where,
)
from .states import PERIOD, Layout, counter_of, fetch, keep_part, open_part
from .tile import (
    CACHE_LINE,
    CELLS,
    COLUMNS,
    ROWS,
    load_pair,
    load_split_pair,
    multiply_tile,
    store_pair,
    store_split_pair,
)

Parameters = tuple[Array, Array, Array, Array, Array, Array, float, float, float]
"""The convolution's weight and bias, the decay, the step's bias, Mamba's skip, the delta net's norm, its epsilon, and
the step's limits. Either the skip or the norm is empty."""
Scratch = tuple[Array, Array, Array, Array, Array]
"""A thread's scratch: a spare state part, then for a run's tokens the queries, float32 vectors, values and notes."""

NOTES = 5
_SHRINK, _RATE, _QUERY_DOTS, _KEY_DOTS, _MATRIX_SHARE = range(NOTES)
"""Indices of the vectors noted for each token: each head's log decay and update rate, each logged key's dot product
with the token's query and key, and the current head's remaining share of the matrix.
"""
_READS = 2 * PERIOD
_SUMS, _WEIGHTS = _READS * COLUMNS, _READS * PERIOD
_SHORT_ITEM = 4 * PERIOD
_EARLY_LINES = 8
"""The cache lines of the next matrices that a thread prefetches per convolved vector, to keep memory busy. The matrix
products prefetch the rest.
"""
_FOLD_AHEAD = 4096
"""How many bytes ahead `_fold` prefetches the matrices' remainders."""


@kernel(parallel=True)
def scan(
    projected: Array,
    parameters: Parameters,
    layouts: Array,
    states: Array,
    starts: Array,
    sources: Array,
    targets: Array,
    scratch: Scratch,
    out: Array,
) -> None:
    """Run a gated delta net or Mamba 2 layer over a batch. Each `scratch` array has a leading thread axis."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    # A parallel loop cannot take tuples in.
    weight, bias, decay, step_bias, skip, norm, epsilon, low, high = parameters
    spares, queries, vectors, values, notes = scratch
    for thread in prange(len(spares)):
        own = spares[thread], queries[thread], vectors[thread], values[thread], notes[thread]
        layer = weight, bias, decay, step_bias, skip, norm, epsilon, low, high
        _scan_parts(projected, layer, layouts, states, starts, sources, targets, own, len(spares), counter, out)


@helper
def _scan_parts(
    projected: Array,
    parameters: Parameters,
    layouts: Array,
    states: Array,
    starts: Array,
    sources: Array,
    targets: Array,
    scratch: Scratch,
    threads: int,
    counter: Array,
    out: Array,
) -> None:
    """Run one thread's share of a scan. It claims (sequence, state part) items one ahead, to prefetch the state."""
    layout = layouts[0]
    items, following = len(sources) * layout.parts, claim(at(counter, 0))
    while following < items:
        sequence, part = divmod(following, layout.parts)
        token, end, start = starts[sequence], starts[sequence + 1], part * layout.size
        # A thread that held two long items would keep one from an idle thread.
        early = end - token <= _SHORT_ITEM and following + threads < items
        if early:
            following = claim(at(counter, 0))
        next_sequence, next_part = divmod(min(following, items - 1), layout.parts)
        if end > token:
            state = open_part(states, sources[sequence], targets[end - 1], start, layout.size, at(scratch[0], 0))
            slot = targets[starts[next_sequence + 1] - 1]
            upcoming = state if slot == NO_STATE else at(states, slot, next_part * layout.size)
            fetch(upcoming, layout.logged_keys * states.itemsize)
            # A state that is to be copied needs all of its place in the cache, a slice for each token here.
            stride = -(-layout.size // (end - token)) if early and slot != sources[next_sequence] else 0
            while token < end:
                # A run of tokens ends where the log is full, or where a state is kept.
                logged, count, more = counter_of(state)[0] % PERIOD, 0, True
                while more:
                    own, last = token + count, token + count + 1 == end
                    fetch(shifted(upcoming, (own - starts[sequence]) * stride), stride * states.itemsize)
                    next_token = starts[next_sequence] if last else own + 1
                    _fetch_row(projected, next_token, layout, next_part if last else part, out)
                    _prepare(at(projected, own), parameters, layout, part, state, scratch, count, upcoming)
                    count += 1
                    more = not last and logged + count < PERIOD and targets[own] == NO_STATE
                for head in range(layout.heads):
                    _run_head(parameters[4], layout, part, head, state, logged, count, scratch, upcoming)
                for index in range(count):
                    row, results = at(projected, token + index), at(scratch[3], index)
                    _finish(row, parameters, layout, part, results, at(out, token + index))
                if logged + count == PERIOD:
                    _fold(layout, state, scratch)
                token += count
                keep_part(state, states, targets[token - 1], start, layout.size)
        if not early:
            following = claim(at(counter, 0))


@helper
def _fetch_row(projected: Array, token: int, layout: Layout, part: int, out: Array) -> None:
    """Prefetch the scattered pieces of a token's row that one state part uses, which the CPU cannot predict."""
    key, width = part // layout.group_parts * layout.key_size, layout.heads * layout.head_size
    for column in layout.queries, layout.keys:
        fetch(at(projected, token, column + key), layout.key_size * projected.itemsize)
    for column in layout.values, layout.gates:
        fetch(at(projected, token, column + part * width), width * projected.itemsize)
    for column in layout.rates, layout.steps:
        prefetch_to_read(at(projected, token, column + part * layout.heads))
    fetch(at(out, token, part * width), width * out.itemsize)


@helper
def _prepare(
    row: Pointer,
    parameters: Parameters,
    layout: Layout,
    part: int,
    state: Pointer,
    scratch: Scratch,
    index: int,
    upcoming: Pointer,
) -> None:
    """Do the work for one token that needs no state matrix: convolve it, compute its decay, and log its key."""
    weight, bias, decay, step_bias, skip, _, _, low, high = parameters
    _, queries, vectors, values, notes = scratch
    size, room, delta = layout.key_size, layout.key_room, len(skip) == 0
    logged, oldest, first_head = counter_of(state)[0] % PERIOD, oldest_row(state, layout), part * layout.heads
    query, key = at(queries, index), shifted(state, layout.logged_keys + logged * room)

    history, group = shifted(state, layout.history), part // layout.group_parts
    ahead = cast(shifted(upcoming, layout.matrices), np.uint8)
    for piece in range(2 + layout.heads):
        if piece < 2:
            channel = (layout.keys if piece else layout.queries) + group * size
            end, width, target = channel + size, room, at(vectors, piece)
        else:
            channel = layout.values + (first_head + piece - 2) * layout.head_size
            end, width, target = channel + layout.head_size, layout.head_room, at(values, index, piece - 2)
        convolve(row, weight, bias, channel, end, history, layout.channels, oldest, target)
        for offset in range(0, width, LANES):
            mixed = load(target, offset) if channel + offset < end else splat(0.0)
            store(target, offset, times_sigmoid(mixed, mixed))
            for line in range(_EARLY_LINES if index == 0 else 0):
                prefetch_to_read(shifted(ahead, line * CACHE_LINE))
            ahead = shifted(ahead, _EARLY_LINES * CACHE_LINE)
        history = shifted(history, width)
    for piece in range(2):
        factor = 1.0
        if delta:
            factor /= np.sqrt((sum_of_squares(at(vectors, piece), room) + 1e-6) * (1 if piece else size))
        rescale(at(vectors, piece), room, factor, key if piece else query)
    counter_of(state)[0] += 1

    heads = layout.heads
    steps = load_before(shifted(row, layout.steps + first_head), 0, heads, 0.0)
    steps = maximum(low, softplus(steps + load_before(at(step_bias, first_head), 0, heads, 0.0)))
    rates = steps = where(steps > high, high, steps)
    if delta:
        rates = times_sigmoid(splat(1.0), load_before(shifted(row, layout.rates + first_head), 0, heads, 0.0))
    store(at(notes, index, _SHRINK), 0, steps * load_before(at(decay, first_head), 0, heads, 0.0) * LOG2_E)
    store(at(notes, index, _RATE), 0, rates)

    for entry in range(logged + 1):
        other, with_query, with_key = shifted(state, layout.logged_keys + entry * room), splat(0.0), splat(0.0)
        for offset in range(0, room, LANES):
            earlier = load(other, offset)
            with_query, with_key = with_query + earlier * load(query, offset), with_key + earlier * load(key, offset)
        notes[index, _QUERY_DOTS, entry], notes[index, _KEY_DOTS, entry] = lane_sum(with_query), lane_sum(with_key)


@helper
def _run_head(
    skip: Array,
    layout: Layout,
    part: int,
    head: int,
    state: Pointer,
    logged: int,
    count: int,
    scratch: Scratch,
    upcoming: Pointer,
) -> None:
    """Log a run of tokens' updates to one head, and replace the head's values in `scratch` with its outputs."""
    _, queries, _, values, notes = scratch
    room, per_cell, delta = layout.key_room, 4 // queries.itemsize, len(skip) == 0
    reads = 2 if delta else 1  # The delta net reads with its key too, to learn what the matrix already knows.
    sums, recent, addresses = stack(_SUMS, np.float32), stack(CELLS, np.float32), stack(_READS, np.int64)
    weights, weight_rows = cast(stack(_WEIGHTS, np.float32), state), stack(2, np.int64)

    decays = _decays(layout, state, head)
    of_log, of_matrix = load(decays, 0), load(decays, LANES)
    for index in range(count):
        earlier, shrink = to_flags(first_bits(logged + index)), notes[index, _SHRINK, head]
        of_log, of_matrix = where(earlier, of_log + shrink, 0.0), of_matrix + shrink
        shares = exp2(of_log)
        store(at(notes, index, _MATRIX_SHARE), 0, exp2(of_matrix))
        for read in range(reads):
            dots = load(at(notes, index, _QUERY_DOTS + read), 0)
            store(weights, (2 * index + read) * PERIOD, where(earlier, dots * shares, 0.0))
        addresses[index * reads] = address_of(at(queries, index))
        if delta:
            addresses[index * reads + 1] = address_of(shifted(state, layout.logged_keys + (logged + index) * room))
    store(decays, 0, of_log)
    store(decays, LANES, of_matrix)

    kept = np.float32(0) if delta else skip[part * layout.heads + head]
    width, early = layout.heads * layout.head_room, layout.channels // LANES * _EARLY_LINES * CACHE_LINE
    rest = max(width * room * queries.itemsize - early, 0)
    pace = -(-rest * CACHE_LINE // (width * room * queries.itemsize))
    for first in range(0, layout.head_room, COLUMNS):
        column = head * layout.head_room + first
        matrix, log = layout.matrices + column * room, layout.logged_values + column * PERIOD
        ahead = address_of(shifted(upcoming, layout.matrices)) + early + rest * column // width
        for top in range(0, count * reads, ROWS):
            height = min(ROWS, count * reads - top)
            multiply_tile(
                state,
                shifted(addresses, top),
                height,
                shifted(state, matrix),
                room // per_cell,
                shifted(sums, top * COLUMNS),
                False,
                ahead,
                0 if top else pace,
            )
        waiting = counter_of(upcoming)[0] % PERIOD + 1
        fetch(shifted(upcoming, log), waiting * COLUMNS * queries.itemsize)
        if column == 0:
            fetch(shifted(upcoming, layout.logged_keys), waiting * room * queries.itemsize)

        panel = shifted(state, log)
        for index in range(count):
            entry, target = logged + index, at(values, index, head, first)
            for read in range(reads):
                weight_rows[read] = address_of(shifted(weights, (2 * index + read) * PERIOD))
            multiply_tile(panel, weight_rows, reads, panel, -(-entry // per_cell), recent, False, address_of(panel), 0)
            share, rate, own = (
                notes[index, _MATRIX_SHARE, 0],
                notes[index, _RATE, head],
                notes[index, _QUERY_DOTS, entry],
            )
            answers = shifted(sums, index * reads * COLUMNS)
            for offset in range(0, COLUMNS, LANES):
                update = inputs = load(target, offset)
                if delta:
                    update = inputs - (load(answers, COLUMNS + offset) * share + load(recent, COLUMNS + offset))
                update = update * rate
                if entry % 2:
                    store_pair(panel, entry // 2, offset, load_pair(panel, entry // 2, offset)[0], update)
                else:
                    store_pair(panel, entry // 2, offset, update, splat(0.0))
                result = load(answers, offset) * share + load(recent, offset)
                store(target, offset, inputs * kept + (update * own + result))


@helper
def _decays(layout: Layout, state: Pointer, head: int) -> Pointer:
    return shifted(cast(shifted(state, layout.decays), np.float32), head * 2 * LANES)


@helper
def _finish(row: Pointer, parameters: Parameters, layout: Layout, part: int, results: Pointer, out: Pointer) -> None:
    norm, epsilon, size = parameters[5], parameters[6], layout.head_size
    for head in range(layout.heads):
        own, first = shifted(results, head * layout.head_room), (part * layout.heads + head) * size
        if len(norm):
            normalize(own, at(norm, 0), size, epsilon, own)
        for offset in range(0, size, LANES):
            gates = load_before(shifted(row, layout.gates + first), offset, size, 0.0)
            store_before(shifted(out, first), offset, size, times_sigmoid(load(own, offset) * gates, gates))


@helper
def _fold(layout: Layout, state: Pointer, scratch: Scratch) -> None:
    """Apply the full log of updates to the state matrices: decay each, and add the logged keys times the values."""
    room, per_cell = layout.key_room, 4 // scratch[1].itemsize
    decayed, transposed = at(scratch[1], 0), at(scratch[2], 0)
    sums, addresses = stack(CELLS, np.float32), stack(ROWS, np.int64)
    for first in range(0, room, LANES):
        for entry in range(PERIOD):
            store(sums, entry * LANES, load(state, layout.logged_keys + entry * room + first))
        for lane in range(LANES):
            for entry in range(PERIOD):
                transposed[(first + lane) * PERIOD + entry] = sums[entry * LANES + lane]

    for head in range(layout.heads):
        decays = _decays(layout, state, head)
        shares, share = exp2(load(decays, 0)), exp2(load(decays, LANES))
        store(decays, LANES, splat(0.0))
        for row in range(room):
            store(decayed, row * PERIOD, load(transposed, row * PERIOD) * shares)
        for column in range(head * layout.head_room, (head + 1) * layout.head_room, COLUMNS):
            matrix, remainders = (
                shifted(state, layout.matrices + column * room),
                shifted(state, layout.remainders + column * room),
            )
            log = shifted(state, layout.logged_values + column * PERIOD)
            for top in range(0, room, ROWS):
                height, ahead = min(ROWS, room - top), address_of(shifted(remainders, top * COLUMNS)) + _FOLD_AHEAD
                for row in range(height):
                    addresses[row] = address_of(shifted(decayed, (top + row) * PERIOD))
                pace = CACHE_LINE * ROWS // PERIOD * (per_cell - 1)
                multiply_tile(log, addresses, height, log, PERIOD // per_cell, sums, False, ahead, pace)
                for row in range(0, height, 2):
                    for offset in range(0, COLUMNS, LANES):
                        even, odd = load_split_pair(matrix, remainders, (top + row) // 2, offset)
                        even = even * share + load(sums, row * COLUMNS + offset)
                        odd = odd * share + load(sums, (row + 1) * COLUMNS + offset)
                        store_split_pair(matrix, remainders, (top + row) // 2, offset, even, odd)
