"""Paged attention, for prefill and decode alike.

A cache is [block, kv head, keys or values, cells], and both halves are stored as the panels that `multiply_tile`
takes: keys with one column a token, and values with one column a dimension, in as many panels as a head needs.

Neighbouring tokens that read the same block visit it together, as rows of one product, whether they belong to one
prompt or to sequences that share a prefix. Each row still folds its blocks in one by one and in order, so its
result does not depend on its neighbours.
"""

import numpy as np

from ..batch import BLOCK_SIZE
from .jit import Array, helper, kernel
from .rows import normalize
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    address_of,
    at,
    claim,
    exp2,
    lane_max,
    lane_sum,
    load,
    load_before,
    maximum,
    prange,
    splat,
    stack,
    store,
    store_before,
    to_flags,
    where,
)
from .tile import CACHE_LINE, CELLS, COLUMNS, ROWS, multiply_tile

RUN = 12
"""Tokens that a thread takes at a time, for one kv head."""

# A row's running softmax: its largest score, the factor that the last block scaled its past by, the sum of its
# weights, and its weighted values. Each of the first three is a vector.
_LARGEST, _DECAY, _WEIGHT, _VALUES = range(0, 4 * LANES, LANES)
STATE_OVERHEAD = _VALUES


@kernel(parallel=True)
def rotate_and_store(
    qkv: Array,
    heads: int,
    size: int,
    table: Array,
    query_scale: Array,
    key_scale: Array,
    epsilon: float,
    positions: Array,
    slots: Array,
    cache: Array,
    scratch: Array,
) -> None:
    """`scratch` is [tokens, size] in the cache's type. An empty scale or table skips its step."""
    for token in prange(len(qkv)):
        for head in range(heads + cache.shape[1]):
            vector = at(qkv, token, head * size)
            if len(query_scale):
                normalize(vector, query_scale if head < heads else key_scale, epsilon, vector)
            if len(table):
                _rotate(vector, table, positions[token])
        _store_token(at(qkv, token, heads * size), size, slots[token], cache, at(scratch, token))


@helper
def _rotate(head: Pointer, table: Array, position: int) -> None:
    angles = table.shape[2]
    for offset in range(0, angles, LANES):
        cosine = load_before(at(table, position, 0), offset, angles, 0.0)
        sine = load_before(at(table, position, 1), offset, angles, 0.0)
        first, second = load_before(head, offset, angles, 0.0), load_before(head, angles + offset, 2 * angles, 0.0)
        store_before(head, offset, angles, first * cosine - second * sine)
        store_before(head, angles + offset, 2 * angles, second * cosine + first * sine)


@helper
def _store_token(keys_and_values: Pointer, size: int, slot: int, cache: Array, rounded: Pointer) -> None:
    kv_heads, per_cell = cache.shape[1], 4 // cache.itemsize
    block, token = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    for head in range(kv_heads):
        _convert(keys_and_values, head * size, size, rounded)
        keys = at(cache, block, head, 0, token * per_cell)
        for cell in range(size // per_cell):
            for part in range(per_cell):
                keys[cell * COLUMNS * per_cell + part] = rounded[cell * per_cell + part]
        _convert(keys_and_values, (kv_heads + head) * size, size, rounded)
        for first in range(0, size, COLUMNS):
            values = at(cache, block, head, 1, first * BLOCK_SIZE + token // per_cell * COLUMNS * per_cell)
            for column in range(min(COLUMNS, size - first)):
                values[column * per_cell + token % per_cell] = rounded[first + column]


@helper
def _convert(source: Pointer, start: int, size: int, target: Pointer) -> None:
    for offset in range(0, size, LANES):
        store_before(target, offset, size, load_before(source, start + offset, start + size, 0.0))


@kernel()
def plan_visits(positions: Array, sequences: Array, block_tables: Array, run: int) -> tuple[Array, Array]:
    """Rows of (block, its first position, first token, end token), and where each run's rows start."""
    visits = np.empty(((positions // BLOCK_SIZE).sum() + len(positions) + 1, 4), np.int64)
    starts = np.empty(-(-len(positions) // run) + 1, np.int64)
    starts[0] = count = 0
    for index in range(len(starts) - 1):
        first, end = index * run, min((index + 1) * run, len(positions))
        for depth in range(positions[first:end].max() // BLOCK_SIZE + 1):
            previous = -1
            for token in range(first, end):
                block = block_tables[sequences[token], depth] if positions[token] >= depth * BLOCK_SIZE else -1
                if block >= 0:
                    if block != previous:
                        visits[count, 0], visits[count, 1], visits[count, 2] = block, depth * BLOCK_SIZE, token
                        count += 1
                    visits[count - 1, 3] = token + 1
                previous = block
        starts[index + 1] = count
    visits[count, 0] = 0  # The last visit prefetches this one.
    return visits, starts


@kernel(parallel=True)
def attend(
    qkv: Array,
    cache: Array,
    positions: Array,
    visits: Array,
    starts: Array,
    rules: tuple[int, int, int, int, float, float],
    queries: Array,
    weights: Array,
    states: Array,
    out: Array,
) -> None:
    """`rules` is (run, heads per kv head, head size, window, scale, softcap). Each thread has a row of the scratch."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    run, group, size, window, scale, softcap = rules
    for thread in prange(len(states)):
        scratch = queries[thread], weights[thread], states[thread]
        _attend_runs(
            qkv, cache, positions, visits, starts, run, group, size, window, scale, softcap, scratch, counter, out
        )


@helper
def _attend_runs(
    qkv: Array,
    cache: Array,
    positions: Array,
    visits: Array,
    starts: Array,
    run: int,
    group: int,
    size: int,
    window: int,
    scale: float,
    softcap: float,
    scratch: tuple[Array, Array, Array],
    counter: Array,
    out: Array,
) -> None:
    queries, weights, states = scratch
    kv_heads, per_cell = cache.shape[1], 4 // cache.itemsize
    sums, addresses = stack(CELLS, np.float32), stack(ROWS, np.int64)
    while True:
        index, head = divmod(claim(at(counter, 0)), kv_heads)
        if index >= len(starts) - 1:
            return
        base = index * run
        rows = min(run, len(qkv) - base) * group
        for row in range(rows):
            _convert(at(qkv, base + row // group), (head * group + row % group) * size, size, at(queries, row))
            _reset(at(states, row), states.shape[1])

        for visit in range(starts[index], starts[index + 1]):
            block, origin, upcoming = visits[visit, 0], visits[visit, 1], visits[visit + 1, 0]
            first_row, end_row = (visits[visit, 2] - base) * group, (visits[visit, 3] - base) * group
            for top in range(first_row, end_row, ROWS):
                count = min(ROWS, end_row - top)
                seen = 0
                for row in range(count):
                    addresses[row] = address_of(at(queries, top + row))
                    reach = positions[base + (top + row) // group] + 1 - origin
                    if reach - window < BLOCK_SIZE:
                        seen = max(seen, min(reach, BLOCK_SIZE))
                if seen == 0:
                    continue
                pace = CACHE_LINE if top == first_row else 0
                ahead = address_of(at(cache, upcoming, head, 0))
                multiply_tile(addresses, count, at(cache, block, head, 0), size // per_cell, sums, ahead, pace)
                for row in range(count):
                    reach = positions[base + (top + row) // group] + 1 - origin
                    visible = _first_bits(reach) & ~_first_bits(reach - window)
                    _weigh(sums, row * COLUMNS, visible, scale, softcap, at(states, top + row), at(weights, row))
                    addresses[row] = address_of(at(weights, row))
                for first in range(0, size, COLUMNS):
                    values = at(cache, block, head, 1, first * BLOCK_SIZE)
                    ahead = address_of(at(cache, upcoming, head, 1, first * BLOCK_SIZE))
                    multiply_tile(addresses, count, values, -(-seen // per_cell), sums, ahead, pace)
                    for row in range(count):
                        _fold(sums, row * COLUMNS, at(states, top + row), first)

        for row in range(rows):
            state, target = at(states, row), at(out, base + row // group, (head * group + row % group) * size)
            factor = np.float32(1) / lane_sum(load(state, _WEIGHT))
            for offset in range(0, size, LANES):
                store_before(target, offset, size, load(state, _VALUES + offset) * factor)


@helper
def _reset(state: Pointer, length: int) -> None:
    for offset in range(0, length, LANES):
        store(state, offset, splat(-1e30 if offset == _LARGEST else 0.0))


@helper
def _first_bits(count: int) -> int:
    return -1 if count >= 64 else (1 << max(count, 0)) - 1


@helper
def _weigh(
    sums: Pointer, start: int, visible: int, scale: float, softcap: float, state: Pointer, weights: Pointer
) -> None:
    """Turn one row's scores for a block into weights, relative to the largest score that the row has met."""
    first = _scores(sums, start, visible, scale, softcap)
    second = _scores(sums, start + LANES, visible >> LANES, scale, softcap)
    third = _scores(sums, start + 2 * LANES, visible >> 2 * LANES, scale, softcap)
    fourth = _scores(sums, start + 3 * LANES, visible >> 3 * LANES, scale, softcap)
    before = load(state, _LARGEST)
    largest = maximum(lane_max(maximum(maximum(first, second), maximum(third, fourth))), before)
    decay = exp2(before - largest)
    total = load(state, _WEIGHT) * decay
    for index, scores in enumerate((first, second, third, fourth)):
        weight = exp2(scores - largest)
        store(weights, index * LANES, weight)
        total = total + weight
    store(state, _LARGEST, largest)
    store(state, _DECAY, decay)
    store(state, _WEIGHT, total)


@helper
def _scores(sums: Pointer, offset: int, visible: int, scale: float, softcap: float) -> Vector:
    """In powers of two."""
    scores = load(sums, offset) * (scale * LOG2_E)
    if softcap:
        scores = (1.0 - 2.0 / (exp2(scores * (2 / softcap)) + 1.0)) * (softcap * LOG2_E)
    return where(to_flags(visible), scores, -np.inf)


@helper
def _fold(sums: Pointer, start: int, state: Pointer, first: int) -> None:
    decay = load(state, _DECAY)
    for offset in range(0, COLUMNS, LANES):
        place = _VALUES + first + offset
        store(state, place, load(state, place) * decay + load(sums, start + offset))
