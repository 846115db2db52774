"""Kernels for token masks and sampling, which take a few passes over each row of logits and need no sort."""

import math
from typing import Any

import numpy as np

from ..batch import NO_TOKEN, NOT_A_NUMBER
from ..noise import MULTIPLIERS
from .jit import Array, helper, kernel
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    at,
    claim,
    count_from,
    exp2,
    lane_max,
    lane_sum,
    load_before,
    lowest_bit,
    maximum,
    prange,
    splat,
    stack,
    store,
    store_before,
    to_bits,
    to_flags,
    to_floats,
    where,
)

_SUM_SPAN = 64 * LANES
"""Weights are summed in float32 over this many tokens, and those sums in float64."""
_NO_BOUND: Any = np.float32(-np.inf)
_NO_FLOOR: Any = np.float32(0)
_NAN: Any = np.float32(np.nan)


@kernel()
def apply_masks(logits: Array, masks: Array) -> None:
    size = logits.shape[1]
    for row in range(len(logits)):
        values = at(logits, row)
        for offset in range(0, size, LANES):
            allowed = to_flags(np.int64(masks[row, offset // 32]) >> offset % 32)
            store_before(values, offset, size, where(allowed, load_before(values, offset, size, 0.0), -np.inf))


@kernel(parallel=True)
def sample(logits: Array, rows: Array, heaps: Array, tokens: Array) -> None:
    """Sample a token from each row of logits into `tokens`. `heaps` is per-thread scratch for the largest top_k."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for thread in prange(len(heaps)):
        _sample_rows(logits, rows, at(heaps, thread), counter, tokens)


@helper
def _sample_rows(logits: Array, rows: Array, heap: Pointer, counter: Array, tokens: Array) -> None:
    size = logits.shape[1]
    while True:
        index = claim(at(counter, 0))
        if index >= len(rows):
            return
        row, values = rows[index], at(logits, index)
        best = _largest(values, size)
        if math.isnan(best):
            tokens[index] = NOT_A_NUMBER
        elif best == -np.inf:
            tokens[index] = NO_TOKEN
        elif row.temperature == 0 or best == np.inf:
            tokens[index] = _first_at_least(values, size, best)
        else:
            kth = _kth_largest(values, size, row.top_k, heap) if 0 < row.top_k < size else _NO_BOUND
            _to_weights(values, size, best, row.temperature, kth, row.min_p)
            tokens[index] = _draw_from_nucleus(values, size, row.top_p, row.noise_key)


@helper
def _largest(values: Pointer, size: int) -> float:
    """Return the largest of `size` values, or NaN if any value is NaN."""
    largest, nans = splat(-np.inf), splat(0.0)
    for offset in range(0, size, LANES):
        logits = load_before(values, offset, size, -np.inf)
        largest, nans = maximum(logits, largest), where(logits >= -np.inf, nans, 1.0)
    return _NAN if lane_max(nans) > 0 else lane_max(largest)  # type: ignore[no-any-return]


@helper
def _first_at_least(values: Pointer, size: int, bound: float) -> int:
    for offset in range(0, size, LANES):
        found = to_bits(load_before(values, offset, size, -np.inf) >= bound)
        if found:
            return offset + lowest_bit(found)  # type: ignore[no-any-return]
    return NO_TOKEN


@helper
def _kth_largest(values: Pointer, size: int, k: int, heap: Pointer) -> float:
    """Return the k-th largest value, using a min-heap of the k largest so far, which most vectors skip."""
    for index in range(k):
        heap[index] = -np.inf
    for offset in range(0, size, LANES):
        candidates = to_bits(load_before(values, offset, size, -np.inf) > heap[0])
        while candidates:
            value = values[offset + lowest_bit(candidates)]
            candidates &= candidates - 1
            if value > heap[0]:
                _replace_root(heap, k, value)
    return heap[0]  # type: ignore[no-any-return]


@helper
def _replace_root(heap: Pointer, size: int, value: float) -> None:
    parent, child = 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[parent] = heap[child]
        parent, child = child, 2 * child + 1
    heap[parent] = value


@helper
def _to_weights(values: Pointer, size: int, best: float, temperature: float, kth: float, min_p: float) -> None:
    """Turn logits into sampling weights in place: the likeliest token gets 1, and those cut by top-k or min-p get 0."""
    for offset in range(0, size, LANES):
        logits = load_before(values, offset, size, -np.inf)
        weights = where(logits >= kth, exp2((logits - best) * (LOG2_E / temperature)), 0.0)
        store_before(values, offset, size, where(weights >= min_p, weights, 0.0))


@helper
def _draw_from_nucleus(weights: Pointer, size: int, top_p: float, key: int) -> int:
    """Sample a token with top-p, without sorting to find where the nucleus ends.

    If the exponential race's winner lies in the nucleus, it is the sample. Otherwise the race is rerun among heavier
    tokens only. The random numbers stay the same, so this is exact, and most draws take one round.
    """
    token = _race(weights, size, _NO_FLOOR, key)
    if top_p < 1:
        nucleus = top_p * _mass_above(weights, size, _NO_FLOOR)
        while _mass_above(weights, size, weights[token]) >= nucleus and weights[token] < 1:
            token = _race(weights, size, weights[token], key)
    return token


@helper
def _mass_above(weights: Pointer, size: int, floor: float) -> float:
    mass = 0.0
    for start in range(0, size, _SUM_SPAN):
        sums = splat(0.0)
        for offset in range(start, min(start + _SUM_SPAN, size), LANES):
            values = load_before(weights, offset, size, 0.0)
            sums = sums + where(values > floor, values, 0.0)
        mass += lane_sum(sums)
    return mass


@helper
def _race(weights: Pointer, size: int, floor: float, key: int) -> int:
    """Sample among the tokens whose weight exceeds `floor`, as the largest weight / `noise.waiting_times` value."""
    low, high = np.uint32(key), np.uint32(np.uint64(key) >> np.uint64(32))
    uniforms, winner, record = stack(LANES, np.float32), NO_TOKEN, 0.0
    for offset in range(0, size, LANES):
        values = load_before(weights, offset, size, 0.0)
        running = to_bits(values > floor)
        if running:
            uniform = (to_floats(_scramble(_scramble(count_from(offset) ^ low) ^ high) >> 1) + 0.5) * 2.0**-31
            store(uniforms, 0, uniform)
            # A time is at least its uniform, so few tokens need the logarithm.
            running &= to_bits(values >= uniform * record)
            while running:
                lane = lowest_bit(running)
                running &= running - 1
                score = weights[offset + lane] / -math.log1p(-min(uniforms[lane], 1 - 2.0**-24))
                if score > record:
                    winner, record = offset + lane, score
    return winner


@helper
def _scramble(bits: Vector) -> Vector:
    bits = (bits ^ bits >> 16) * MULTIPLIERS[0]
    bits = (bits ^ bits >> 13) * MULTIPLIERS[1]
    return bits ^ bits >> 16
