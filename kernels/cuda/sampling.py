"""Kernels for token masks, penalties and sampling. Sampling takes a few passes over a row of logits, and no sort."""

import triton.language as tl

from .. import batch, noise
from .functions import tanh
from .jit import jit

NO_TOKEN, NOT_A_NUMBER = tl.constexpr(batch.NO_TOKEN), tl.constexpr(batch.NOT_A_NUMBER)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, noise.MULTIPLIERS)
INFINITY = tl.constexpr(float("inf"))
SETTINGS = tl.constexpr(6)
"""The 32-bit words of a row's settings: the random key's low and high halves, top_k, temperature, top_p and min_p."""


@jit
def mask_logits(
    logits: tl.tensor,
    masks: tl.tensor,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Soft-cap float32 logits in place, and set those of disallowed tokens to -inf. `masks` may be None."""
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(logits + row * SIZE + tokens, mask=tokens < SIZE)
    if SOFTCAP > 0:
        values = tanh(values / SOFTCAP) * SOFTCAP
    if masks is not None:
        words = tl.load(masks + row * WORDS + tokens // 32, mask=tokens < SIZE, other=0)
        values = tl.where(((words >> (tokens % 32)) & 1) != 0, values, -INFINITY)
    tl.store(logits + row * SIZE + tokens, values, mask=tokens < SIZE)


@jit
def penalize(logits: tl.tensor, places: tl.tensor, changes: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Apply logit biases and penalties in place, at the flat indexes in `places`, which starts with its length.

    `changes` has a bias, a divisor and a deduction for each index.
    """
    entries = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    real = entries < tl.load(places)
    targets, change = logits + tl.load(places + 1 + entries, mask=real, other=0), changes + 3 * entries
    biased = tl.load(targets, mask=real, other=0.0) + tl.load(change, mask=real, other=0.0)
    divisors, deductions = tl.load(change + 1, mask=real, other=1.0), tl.load(change + 2, mask=real, other=0.0)
    tl.store(targets, tl.where(biased > 0, biased / divisors, biased * divisors) - deductions, mask=real)


@jit
def sample(logits: tl.tensor, settings: tl.tensor, out: tl.tensor, size: tl.tensor, LANES: tl.constexpr) -> None:
    """Sample a token from each row of `logits`, with the row's temperature, top_k, top_p and min_p.

    A program takes one row. It writes NO_TOKEN if every token is masked, and NOT_A_NUMBER if a logit is NaN.
    """
    row = tl.program_id(0).to(tl.int64)
    values, own = logits + row * size, settings + row * SETTINGS
    top_k, temperature = tl.load(own + 2), tl.load(own + 3).to(tl.float32, bitcast=True)

    lane_bests, lane_tokens = tl.full((LANES,), -INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
    nans = tl.zeros((LANES,), tl.int32)
    for offset in range(0, size, LANES):
        tokens, scores = _read(values, offset, size, LANES)
        nans += (scores != scores).to(tl.int32)
        lane_tokens = tl.where(scores > lane_bests, tokens, lane_tokens)
        lane_bests = tl.maximum(lane_bests, scores)
    best, token = _leader(lane_bests, lane_tokens, size)
    all_numbers = tl.sum(nans) == 0

    if (temperature > 0) & (tl.abs(best) < INFINITY) & all_numbers:
        kth = tl.full((), -INFINITY, tl.float32)
        if (top_k > 0) & (top_k < size):
            kth = _kth_largest(values, lane_bests, best, top_k, size, LANES)
        token = _draw(values, own, best, kth, temperature, size, LANES)
    tl.store(out + row, tl.where(all_numbers, tl.where(best == -INFINITY, NO_TOKEN, token), NOT_A_NUMBER))


@jit
def _read(values: tl.tensor, offset: tl.tensor, size: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    tokens = offset + tl.arange(0, LANES)
    return tokens, tl.load(values + tokens, mask=tokens < size, other=-INFINITY)


@jit
def _leader(scores: tl.tensor, tokens: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the highest score, and the first token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, size - 1))


@jit
def _kth_largest(
    values: tl.tensor, lane_bests: tl.tensor, best: tl.tensor, k: tl.tensor, size: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Find the kth largest logit of a row by bisection, moving both bounds to values that occur in the row.

    The kth largest of the lanes' maxima costs no pass. It is a lower bound, and exact unless two of the top k share a
    lane, so the first two passes try the bound itself.
    """
    low, high = tl.min(lane_bests), best
    while low < high:
        pivot = _between(low, high)
        is_above = lane_bests > pivot
        if tl.sum(is_above.to(tl.int32)) < k:
            high = tl.max(tl.where(is_above, -INFINITY, lane_bests))
        else:
            low = tl.min(tl.where(is_above, lane_bests, INFINITY))

    low, high, passes = tl.where(k <= LANES, low, -INFINITY), best, 0
    while low < high:
        pivot = tl.where(passes < 2, low, _between(low, high))
        counts = tl.zeros((LANES,), tl.int32)
        above, below = tl.full((LANES,), INFINITY, tl.float32), tl.full((LANES,), -INFINITY, tl.float32)
        for offset in range(0, size, LANES):
            scores = _read(values, offset, size, LANES)[1]
            counts += (scores > pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(scores > pivot, scores, INFINITY))
            below = tl.maximum(below, tl.where(scores > pivot, -INFINITY, scores))
        if tl.sum(counts) < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
        passes += 1
    return low


@jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return a midpoint that is at least `low` and less than `high`, however the sum rounds."""
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@jit
def _draw(
    values: tl.tensor,
    settings: tl.tensor,
    best: tl.tensor,
    kth: tl.tensor,
    temperature: tl.tensor,
    size: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Sample a token from the top-p nucleus by rejection, without finding the nucleus's cutoff.

    A sampled token outside the nucleus rules out itself and all tokens that score no higher, and the rest are sampled
    again with the same random numbers. Most draws take one round.
    """
    top_p = tl.load(settings + 4).to(tl.float32, bitcast=True)
    rules = best, kth, temperature, tl.load(settings + 5).to(tl.float32, bitcast=True)
    token, mass = _race(values, settings, rules, tl.full((), -INFINITY, tl.float32), size, LANES)
    floor = tl.load(values + token)
    in_doubt = (top_p < 1) & (floor < best)
    while in_doubt:
        rival, mass_above = _race(values, settings, rules, floor, size, LANES)
        is_outside = (mass_above >= top_p * mass) & (mass_above > 0)
        token = tl.where(is_outside, rival, token)
        floor = tl.load(values + token)
        in_doubt = is_outside & (floor < best)
    return token


@jit
def _race(
    values: tl.tensor, key: tl.tensor, rules: tl.tensor, floor: tl.tensor, size: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Sample among the tokens that score above `floor`. Return the sampled token and the sum of their weights.

    This is an exponential race: the token with the largest weight / waiting time wins.
    """
    best, kth, temperature, min_p = rules
    low, high = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    masses, records = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    winners = tl.zeros((LANES,), tl.int32)
    for offset in range(0, size, LANES):
        tokens, scores = _read(values, offset, size, LANES)
        weights = tl.where(scores == best, 1.0, tl.exp((scores - best) / temperature))
        weights = tl.where((scores >= kth) & (scores > floor) & (weights >= min_p), weights, 0.0)
        speeds = weights / _waiting_times(tokens, low, high)
        winners = tl.where(speeds > records, tokens, winners)
        masses, records = masses + weights, tl.maximum(records, speeds)
    return _leader(records, winners, size)[1], tl.sum(masses)


@jit
def _waiting_times(tokens: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return an exponentially distributed random number for each token, as `noise.waiting_times` does."""
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) ^ high)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no portable log1p. Where 1 - uniform would round too much, four terms of the series are exact.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.where(uniform < 2.0**-5, series, -tl.log(1 - uniform))


@jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16)
