"""Paged attention, for prefill and decode alike.

Neighbouring tokens that read the same block visit it together, as rows of one product, whether they belong to one
prompt or to sequences that share a prefix. Each row still folds its blocks in one by one and in order, so its
result does not depend on its neighbours.
"""

import numpy as np

from ..batch import BLOCK_SIZE
from .cache import panel_size
from .jit import Array, helper, kernel
from .rows import convert
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    address_of,
    at,
    claim,
    exp2,
    first_bits,
    lane_max,
    lane_sum,
    load,
    maximum,
    prange,
    shifted,
    splat,
    stack,
    store,
    store_before,
    to_bits,
    to_flags,
    where,
)
from .tile import CACHE_LINE, CELLS, COLUMNS, ROWS, multiply_tile

RUN = 12
"""The most tokens in a run, which is the unit of work that a thread takes for one KV head."""
RUN_ROWS = 192
"""The most rows (tokens times query heads) in a run, so that their accumulators stay in the L2 cache."""
HEADROOM = 8.0
"""How far a score may exceed a row's running maximum in the online softmax, in log2, before the row is rescaled."""

Rules = tuple[int, int, int, int, int, float, float]
"""The tokens per run, KV heads, query heads per KV head, key size, value size, scale and softcap."""
Scratch = tuple[Array, Array, Array, Array, Array]
"""A thread's scratch arrays. For each row of a run: its query, its visible span, its softmax maximum and sum, and its
weighted values as [panel, row, 64]. The last array holds one tile's attention weights.
"""


@kernel()
def plan_visits(spans: Array, sequences: Array, block_tables: Array, run: int) -> tuple[Array, Array]:
    """List the cache blocks that each run of `run` tokens must visit.

    Return rows of (block, its first position, first token, end token), and the index of each run's first row.

    A token's span is the first and the last position that it sees.
    """
    capacity = 1
    for token in range(len(spans)):
        capacity += spans[token, 1] // BLOCK_SIZE - spans[token, 0] // BLOCK_SIZE + 1
    visits = np.empty((capacity, 4), np.int64)
    starts = np.empty(-(-len(spans) // run) + 1, np.int64)
    starts[0] = count = 0
    for index in range(len(starts) - 1):
        first, end = index * run, min((index + 1) * run, len(spans))
        lowest, highest = spans[first, 0], spans[first, 1]
        for token in range(first, end):
            lowest, highest = min(lowest, spans[token, 0]), max(highest, spans[token, 1])
        for depth in range(lowest // BLOCK_SIZE, highest // BLOCK_SIZE + 1):
            previous = -1
            for token in range(first, end):
                seen = spans[token, 0] // BLOCK_SIZE <= depth <= spans[token, 1] // BLOCK_SIZE
                block = block_tables[sequences[token], depth] if seen else -1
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
    sinks: Array,
    spans: Array,
    visits: Array,
    starts: Array,
    rules: Rules,
    scratch: Scratch,
    out: Array,
) -> None:
    """Compute paged attention into `out`. Each `scratch` array has a leading thread axis. `sinks` may be empty."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    # A parallel loop cannot take tuples in.
    run, kv_heads, group, size, value_size, scale, softcap = rules
    queries, places, tallies, values, weights = scratch
    for thread in prange(len(queries)):
        own = queries[thread], places[thread], tallies[thread], values[thread], weights[thread]
        _attend_runs(
            qkv,
            cache,
            sinks,
            spans,
            visits,
            starts,
            (run, kv_heads, group, size, value_size, scale, softcap),
            own,
            counter,
            out,
        )


@helper
def _attend_runs(
    qkv: Array,
    cache: Array,
    sinks: Array,
    spans: Array,
    visits: Array,
    starts: Array,
    rules: Rules,
    scratch: Scratch,
    counter: Array,
    out: Array,
) -> None:
    run, kv_heads, group, size, value_size = rules[:5]
    queries, places, tallies, values, _ = scratch
    while True:
        index, head = divmod(claim(at(counter, 0)), kv_heads)
        if index >= len(starts) - 1:
            return
        base = index * run
        tokens = min(run, len(qkv) - base)
        for token in range(tokens):
            for member in range(group):
                row = token * group + member
                convert(at(qkv, base + token), (head * group + member) * size, size, at(queries, row))
                places[row, 0], places[row, 1] = spans[base + token, 0], spans[base + token, 1]
                store(at(tallies, row, 0), 0, splat(-1e30))
                store(at(tallies, row, 1), 0, splat(0.0))
                for offset in range(0, len(values) * COLUMNS, LANES):
                    store(at(values, offset // COLUMNS, row), offset % COLUMNS, splat(0.0))

        start = head * (panel_size(size) + panel_size(value_size))
        for visit in range(starts[index], starts[index + 1]):
            first, end = (visits[visit, 2] - base) * group, (visits[visit, 3] - base) * group
            block, upcoming = at(cache, visits[visit, 0], start), at(cache, visits[visit + 1, 0], start)
            _visit(block, visits[visit, 1], first, end, rules, scratch, upcoming, cache.itemsize)

        for token in range(tokens):
            for member in range(group):
                row, target = token * group + member, at(out, base + token, (head * group + member) * value_size)
                total = lane_sum(load(at(tallies, row, 1), 0))
                if len(sinks):
                    total += lane_max(exp2(sinks[head * group + member] * LOG2_E - load(at(tallies, row, 0), 0)))
                factor = np.float32(1) / total
                for offset in range(0, value_size, LANES):
                    store_before(
                        target, offset, value_size, load(at(values, offset // COLUMNS, row), offset % COLUMNS) * factor
                    )


@helper
def _visit(
    block: Pointer, origin: int, first: int, end: int, rules: Rules, scratch: Scratch, upcoming: Pointer, itemsize: int
) -> None:
    """Add one cache block, starting at position `origin`, to the attention of rows `first` to `end`. Prefetch the
    next.
    """
    size, _, scale, softcap = rules[3:]
    queries, places, tallies, values, weights = scratch
    sums, addresses = stack(CELLS, np.float32), stack(ROWS, np.int64)
    per_cell = 4 // itemsize
    for top in range(first, end, ROWS):
        count, seen = min(ROWS, end - top), 0
        for row in range(count):
            addresses[row] = address_of(at(queries, top + row))
            seen = max(seen, min(places[top + row, 1] + 1 - origin, BLOCK_SIZE))
        pace = CACHE_LINE if top == first else 0
        multiply_tile(queries, addresses, count, block, size // per_cell, sums, False, address_of(upcoming), pace)
        for row in range(count):
            visible = first_bits(places[top + row, 1] + 1 - origin) & ~first_bits(places[top + row, 0] - origin)
            _weigh(sums, row * COLUMNS, visible, scale, softcap, tallies, values, top + row, at(weights, row))
            addresses[row] = address_of(at(weights, row))
        for panel in range(len(values)):
            start = panel_size(size) + panel * COLUMNS * BLOCK_SIZE
            ahead, depth, totals = address_of(shifted(upcoming, start)), -(-seen // per_cell), at(values, panel, top)
            multiply_tile(weights, addresses, count, shifted(block, start), depth, totals, True, ahead, pace)


@helper
def _weigh(
    sums: Pointer,
    start: int,
    visible: int,
    scale: float,
    softcap: float,
    tallies: Array,
    values: Array,
    row: int,
    weights: Pointer,
) -> None:
    """Turn one row's attention scores for a block into weights, and update the row's online softmax."""
    first = _scores(sums, start, visible, scale, softcap)
    second = _scores(sums, start + LANES, visible >> LANES, scale, softcap)
    third = _scores(sums, start + 2 * LANES, visible >> 2 * LANES, scale, softcap)
    fourth = _scores(sums, start + 3 * LANES, visible >> 3 * LANES, scale, softcap)
    level, total = load(at(tallies, row, 0), 0), load(at(tallies, row, 1), 0)
    largest = maximum(maximum(first, second), maximum(third, fourth))
    if to_bits(largest > level + HEADROOM):
        raised = splat(lane_max(largest))
        decay = exp2(level - raised)
        level, total = raised, total * decay
        store(at(tallies, row, 0), 0, level)
        for offset in range(0, len(values) * COLUMNS, LANES):
            panel = at(values, offset // COLUMNS, row)
            store(panel, offset % COLUMNS, load(panel, offset % COLUMNS) * decay)
    first, second = exp2(first - level), exp2(second - level)
    third, fourth = exp2(third - level), exp2(fourth - level)
    store(weights, 0, first)
    store(weights, LANES, second)
    store(weights, 2 * LANES, third)
    store(weights, 3 * LANES, fourth)
    store(at(tallies, row, 1), 0, total + ((first + second) + (third + fourth)))


@helper
def _scores(sums: Pointer, offset: int, visible: int, scale: float, softcap: float) -> Vector:
    """Return 16 scaled and soft-capped attention scores as base-2 exponents, with -inf where not `visible`."""
    scores = load(sums, offset) * (scale * LOG2_E)
    if softcap:
        scores = (1.0 - 2.0 / (exp2(scores * (2 / softcap)) + 1.0)) * (softcap * LOG2_E)
    return where(to_flags(visible), scores, -np.inf)
