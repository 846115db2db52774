"""The router's scores, and each token's choice of experts."""

import triton.language as tl

from .jit import jit

INFINITY = tl.constexpr(float("inf"))


@jit
def score_experts(
    inputs: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    scores: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute the router's score for each token and expert, in float32.

    cuBLAS would round the sums to the dtype of the inputs, which creates ties between experts.
    """
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, steps = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    left = inputs + tl.minimum(tokens, token_count - 1) * INPUTS + steps[None, :]
    right = matrix + experts % EXPERTS * INPUTS + steps[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for offset in range(0, INPUTS, DEPTH):
        inside = (steps < INPUTS - offset) | (INPUTS % DEPTH == 0)
        values = tl.load(left + offset, mask=inside[None, :], other=0.0)
        weights = tl.load(right + offset, mask=inside[:, None], other=0.0)
        if values.dtype != weights.dtype:
            values, weights = values.to(tl.float32), weights.to(tl.float32)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + experts % EXPERTS).to(tl.float32)
    tl.store(scores + tokens * EXPERTS + experts, sums, mask=(tokens < token_count) & (experts < EXPERTS))


@jit
def choose_experts(
    scores: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    FUNCTION: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Choose each token's top PER_TOKEN experts, and write them to `chosen` and their routing weights to `shares`.

    A program takes one token, with a row for each group of experts. It picks distinct, valid experts for any scores.
    """
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    real = (groups[:, None] < GROUPS) & (members < EXPERTS // GROUPS)
    experts = groups[:, None] * (EXPERTS // GROUPS) + members
    ranked = tl.load(scores + token * EXPERTS + experts, mask=real, other=-INFINITY)
    if FUNCTION == "softmax":
        weights = tl.exp(ranked - tl.max(ranked))
        weights /= tl.sum(weights)
    else:
        weights = tl.sigmoid(ranked)
    if bias is not None:
        ranked = weights + tl.load(bias + experts, mask=real, other=0.0)
    elif GROUPS > 1:
        ranked = weights
    ranked = tl.where(real & (ranked == ranked), ranked, -INFINITY)

    if GROUPS > 1:
        bests = tl.max(ranked, 1)
        leaders = tl.min(tl.where(ranked == bests[:, None], members, COLUMNS), 1)
        sums = bests + tl.max(tl.where(members == leaders[:, None], -INFINITY, ranked), 1)
        wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
        ahead = tl.sum(((sums[None, :] > sums[:, None]) | wins_tie).to(tl.int32), 1)
        ranked = tl.where(ahead[:, None] < KEPT_GROUPS, ranked, -INFINITY)

    free, ranks = real, tl.zeros((ROWS, COLUMNS), tl.int32)
    for rank in range(PER_TOKEN):
        is_best = free & (ranked == tl.max(tl.where(free, ranked, -INFINITY)))
        picked = free & (experts == tl.min(tl.where(is_best, experts, EXPERTS)))
        free, ranks = free & ~picked, tl.where(picked, rank, ranks)
    taken = real & ~free
    if NORMALIZED:
        weights /= tl.sum(tl.where(taken, weights, 0.0)) + 1e-20
    places = token * PER_TOKEN + ranks
    tl.store(chosen + places, experts, mask=taken)
    tl.store(shares + places, weights * tl.load(scales + experts, mask=real, other=0.0), mask=taken)
