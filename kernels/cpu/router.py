"""Choosing each token's experts from the router's scores."""

import numpy as np

from .activations import times_sigmoid
from .jit import Array, helper, kernel
from .rows import rescale
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    at,
    exp2,
    lane_max,
    lane_sum,
    load_before,
    lowest_bit,
    maximum,
    splat,
    store_before,
    to_bits,
)

_LOWEST = float(np.finfo(np.float32).min)
"""The rank given to a NaN score. It is above that of an excluded expert, so the chosen experts stay distinct."""


@kernel()
def choose_experts(
    scores: Array,
    softmax: bool,
    bias: Array,
    groups: int,
    kept_groups: int,
    normalized: bool,
    scales: Array,
    chosen: Array,
    shares: Array,
) -> None:
    """Write each token's top experts to `chosen`, and their routing weights to `shares`. `bias` may be empty."""
    count, by_share = scores.shape[1], len(bias) > 0 or groups > 1
    weights, ranks, merits = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(groups, np.float32)
    for token in range(len(scores)):
        _weigh(at(scores, token), count, softmax, at(weights, 0))
        for offset in range(0, count, LANES):
            ranked = load_before(at(weights, 0) if by_share else at(scores, token), offset, count, 0.0)
            ranked = ranked + load_before(at(bias, 0), offset, len(bias), 0.0)
            store_before(at(ranks, 0), offset, count, maximum(ranked, _LOWEST))
        if groups > 1:
            _drop_groups(ranks, merits, kept_groups)
        total = 1e-20
        for choice in range(chosen.shape[1]):
            chosen[token, choice] = expert = _best(at(ranks, 0), count)
            ranks[expert] = -np.inf
            total += weights[expert]
        for choice in range(chosen.shape[1]):
            expert = chosen[token, choice]
            shares[token, choice] = weights[expert] / (total if normalized else 1.0) * scales[expert]


@helper
def _weigh(scores: Pointer, count: int, softmax: bool, weights: Pointer) -> None:
    largest, sums = scores[_best(scores, count)], splat(0.0)
    for offset in range(0, count, LANES):
        values = load_before(scores, offset, count, -np.inf)
        values = exp2((values - largest) * LOG2_E) if softmax else times_sigmoid(splat(1.0), values)
        store_before(weights, offset, count, values)
        sums = sums + values
    if softmax:
        rescale(weights, count, 1.0 / lane_sum(sums), weights)


@helper
def _drop_groups(ranks: Array, merits: Array, kept: int) -> None:
    size = len(ranks) // len(merits)
    for group in range(len(merits)):
        best = second = np.float32(-np.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        merits[group] = max(best + second, _LOWEST)
    for _ in range(kept):
        merits[_best(at(merits, 0), len(merits))] = -np.inf
    for group in range(len(merits)):
        if merits[group] > -np.inf:
            for expert in range(group * size, (group + 1) * size):
                ranks[expert] = -np.inf


@helper
def _best(values: Pointer, count: int) -> int:
    """Return the index of the first maximum among `count` values."""
    largest = splat(-np.inf)
    for offset in range(0, count, LANES):
        largest = maximum(load_before(values, offset, count, -np.inf), largest)
    bound = lane_max(largest)
    for offset in range(0, count, LANES):
        found = to_bits(load_before(values, offset, count, np.nan) >= bound)
        if found:
            return offset + lowest_bit(found)  # type: ignore[no-any-return]
    return 0
