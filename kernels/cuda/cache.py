"""What writes to the KV cache: a step's new tokens, and copies of blocks."""

import triton.language as tl

from .attention import BLOCK_SIZE
from .jit import jit


@jit
def rotate_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    cache: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ROWS heads of one token, be they queries, keys or values. The table and scales may be None."""
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    real = (heads < HEADS + 2 * KV_HEADS) & (columns < SIZE)
    starts = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE
    result = tl.load(starts + columns, mask=real, other=0.0).to(tl.float32)

    if table is not None:
        turning = columns < 2 * ANGLES
        partners = (columns + ANGLES) % (2 * ANGLES)
        own, other = result, tl.load(starts + partners, mask=real, other=0.0).to(tl.float32)
        if query_scale is not None:
            factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + EPSILON)
            own *= factor * _either(is_query, query_scale, key_scale, columns % SIZE)
            other *= factor * _either(is_query, query_scale, key_scale, partners)
        angles = table + tl.load(positions + token) * 2 * ANGLES + columns % ANGLES
        cosines = tl.load(angles, mask=turning, other=1.0)
        sines = tl.load(angles + ANGLES, mask=turning, other=0.0)
        result = tl.where(is_value, result, own * cosines + other * tl.where(columns < ANGLES, -sines, sines))
        tl.debug_barrier()  # No thread may overwrite a query that its partner has yet to read.
        tl.store(starts + columns, result, mask=real & is_query)

    slot = tl.load(slots + token)
    rows = (slot // BLOCK_SIZE * 2 + is_value.to(tl.int64)) * BLOCK_SIZE + slot % BLOCK_SIZE
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    tl.store(cache + (rows * KV_HEADS + kv_heads) * SIZE + columns, result, mask=real & (heads >= HEADS))


@jit
def _either(is_query: tl.tensor, query_scale: tl.tensor, key_scale: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query_scale + columns), tl.load(key_scale + columns)).to(tl.float32)


@jit
def copy_blocks(caches: tl.tensor, copies: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """`caches` has each layer's address and the words in its blocks; `copies` has a count, then sources and targets.

    A program makes every copy of its own words, in order, since a later one may overwrite an earlier one's source.
    """
    layer = caches + 2 * tl.program_id(0)
    cache, size = tl.load(layer).to(tl.pointer_type(tl.int32)), tl.load(layer + 1)
    words = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for index in range(tl.load(copies).to(tl.int32)):
        source, target = tl.load(copies + 1 + 2 * index), tl.load(copies + 2 + 2 * index)
        content = tl.load(cache + source * size + words, mask=words < size)
        tl.store(cache + target * size + words, content, mask=words < size)
        tl.debug_barrier()
