"""Bidirectional attention within whole texts, in float32 and without a cache.

Most texts are much shorter than a block of the cache. So a thread copies one head's keys and values into its own
memory, and works in steps of 16 keys, where paged attention would take 64.
"""

import numpy as np

from .jit import Array, helper, kernel
from .rows import convert
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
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
    to_flags,
    where,
)
from .tile import ROWS

RUN = 40 * ROWS
"""The queries that a thread takes at a time, so that several threads can share a long text."""

Rules = tuple[int, int, int, float]
"""The number of heads, the head size, how far a token attends to either side, and the scale."""


@kernel(parallel=True)
def attend_within(
    qkv: Array, runs: Array, rules: Rules, biases: Array, keys: Array, values: Array, weights: Array, out: Array
) -> None:
    """Compute bidirectional attention within each text, into `out`.

    A row of `runs` has a text's first token, its length, and the position of the run's first query.

    Each thread has `keys` as [groups of 16 tokens, size, 16], `values` as [groups of 16 columns, tokens, 16], and
    `weights` as [ROWS, tokens]. `biases` may be empty.
    """
    counter = np.empty(1, np.int64)
    counter[0] = 0
    heads, size, reach, scale = rules  # A parallel loop cannot take tuples in.
    for thread in prange(len(keys)):
        own = keys[thread], values[thread], weights[thread]
        _attend_runs(qkv, runs, (heads, size, reach, scale), biases, own, counter, out)


@helper
def _attend_runs(
    qkv: Array, runs: Array, rules: Rules, biases: Array, own: tuple[Array, Array, Array], counter: Array, out: Array
) -> None:
    heads, size, reach, scale = rules
    keys, values, weights = own
    factors = stack(ROWS, np.float32)
    while True:
        run, head = divmod(claim(at(counter, 0)), heads)
        if run >= len(runs):
            return
        base, length, start = runs[run, 0], runs[run, 1], runs[run, 2]
        stop = min(start + RUN, length)
        for token in range(max(start - reach, 0), min(stop + reach, length)):
            key, target = at(qkv, base + token, (heads + head) * size), at(keys, token // LANES, 0, token % LANES)
            for column in range(size):
                target[column * LANES] = key[column]
            for column in range(0, size, LANES):
                value = shifted(key, heads * size)
                convert(value, column, min(LANES, size - column), at(values, column // LANES, token))

        for top in range(start, stop, ROWS):
            count = min(ROWS, stop - top)
            first, end = max(top - reach, 0), min(top + count + reach, length)
            queries = at(qkv, base + top, head * size)
            for group in range(first // LANES, -(-end // LANES)):
                scores = _product(queries, qkv.shape[1], count, at(keys, group), size)
                for row in range(ROWS):
                    store(at(weights, row), group * LANES, scores[row])
            for row in range(count):
                seen = max(top + row - reach, 0), min(top + row + reach + 1, length)
                factors[row] = _softmax(at(weights, row), first, end, seen, scale, biases, head, top + row)
            for column in range(0, size, LANES):
                panel = at(values, column // LANES, first)
                sums = _product(at(weights, 0, first), weights.shape[1], count, panel, end - first)
                for row in range(count):
                    store_before(at(out, base + top + row, head * size), column, size, sums[row] * factors[row])


@helper
def _product(rows: Pointer, stride: int, count: int, panel: Pointer, depth: int) -> tuple[Vector, ...]:
    """Multiply ROWS rows by a [depth, 16] panel. The rows past `count` repeat the last one."""
    last = (count - 1) * stride
    second, third = shifted(rows, min(stride, last)), shifted(rows, min(2 * stride, last))
    fourth, fifth = shifted(rows, min(3 * stride, last)), shifted(rows, min(4 * stride, last))
    sixth = shifted(rows, last)
    a = b = c = d = e = f = splat(0.0)
    for index in range(depth):
        line = load(panel, index * LANES)
        a, b, c = a + line * rows[index], b + line * second[index], c + line * third[index]
        d, e, f = d + line * fourth[index], e + line * fifth[index], f + line * sixth[index]
    return a, b, c, d, e, f


@helper
def _softmax(
    scores: Pointer, first: int, end: int, seen: tuple[int, int], scale: float, biases: Array, head: int, position: int
) -> float:
    """Turn one query's scores into unnormalized weights, zero outside `seen`, and return one over their sum."""
    largest, total = splat(-np.inf), splat(0.0)
    for key in range(first // LANES * LANES, end, LANES):
        own = load(scores, key) * (scale * LOG2_E)
        if len(biases):
            own = own + load(at(biases, head), biases.shape[1] // 2 - position + key) * LOG2_E
        own = where(to_flags(first_bits(seen[1] - key) & ~first_bits(seen[0] - key)), own, -np.inf)
        store(scores, key, own)
        largest = maximum(own, largest)
    level = lane_max(largest)
    for key in range(first // LANES * LANES, end, LANES):
        own = exp2(load(scores, key) - level)
        store(scores, key, own)
        total = total + own
    return np.float32(1) / lane_sum(total)  # type: ignore[no-any-return]
