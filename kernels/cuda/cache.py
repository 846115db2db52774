"""Kernels that write to the KV cache: they store a step's new keys and values, and copy blocks."""

import triton.language as tl

from .attention import BLOCK_SIZE
from .jit import jit


@jit
def rotate_and_store(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    angles: tl.tensor,
    query_scales: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ANGLES: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Apply head norms and rotary embeddings, update the queries in place, and store keys and values in the cache.

    A program takes ROWS query, key or value heads of one token. Arguments that the layer does not use are None.
    """
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    real = (heads < HEADS + 2 * KV_HEADS) & (columns < SIZE)
    starts = qkv + token * row_stride + heads * SIZE
    values = tl.load(starts + columns, mask=real, other=0.0).to(tl.float32)
    factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPSILON)

    result = _normed(values, factors, columns, is_query, is_value, query_norm, key_norm, value_norm, SIZE)
    if angles is not None:
        partners = _partners(columns, ANGLES)
        other = tl.load(starts + partners, mask=real, other=0.0).to(tl.float32)
        other = _normed(other, factors, partners, is_query, is_value, query_norm, key_norm, value_norm, SIZE)
        result = tl.where(is_value, result, _rotated(result, other, angles + token * 2 * ANGLES, columns, ANGLES))
    if query_scales is not None:
        result *= tl.where(is_query, tl.load(query_scales + token), 1.0)
    tl.debug_barrier()  # No thread may overwrite a query that its partner has yet to read.
    tl.store(starts + columns, result, mask=real & is_query)

    if cache is not None:
        slot = tl.load(slots + token)
        own = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * KV_HEADS * SIZE
        places = (heads - HEADS + tl.where(is_value, (BLOCK_SIZE - 1) * KV_HEADS, 0)) * SIZE
        tl.store(own + places + columns, result, mask=real & (heads >= HEADS))


@jit
def rotate_and_store_latent(
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    key_norm: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ANGLES: tl.constexpr,
    EPSILON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
) -> None:
    """Apply rotary embeddings for latent attention: update the queries in place, and store the keys in the cache.

    A token's first program handles its key, and each other program the rotary part of ROWS query heads.
    """
    ROTARY: tl.constexpr = SIZE - LATENT
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    if tl.program_id(1) == 0:
        slot, key = tl.load(slots + token), keys + token * key_stride
        own = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * SIZE
        rotated = _load_rotated(key, columns < ROTARY, angles, token, columns, ANGLES)
        tl.store(own + columns, rotated, mask=columns < ROTARY)
        places = tl.arange(0, LATENT_COLUMNS)
        latent = tl.load(key + ROTARY + places, mask=places < LATENT, other=0.0).to(tl.float32)
        if key_norm is not None:
            scales = tl.load(key_norm + places, mask=places < LATENT, other=0.0)
            latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + EPSILON) * scales
        tl.store(own + ROTARY + places, latent, mask=places < LATENT)
    else:
        heads = (tl.program_id(1) - 1) * ROWS + tl.arange(0, ROWS)[:, None]
        starts, real = queries + token * query_stride + heads * SIZE, (heads < HEADS) & (columns < ROTARY)
        result = _load_rotated(starts, real, angles, token, columns, ANGLES)
        tl.debug_barrier()
        tl.store(starts + columns, result, mask=real)


@jit
def _normed(
    values: tl.tensor,
    factors: tl.tensor,
    columns: tl.tensor,
    is_query: tl.tensor,
    is_value: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    scaled, real = values * factors, columns < SIZE
    if query_norm is not None:
        values = tl.where(is_query, scaled * tl.load(query_norm + columns, mask=real, other=0.0), values)
    if key_norm is not None:
        values = tl.where(is_query | is_value, values, scaled * tl.load(key_norm + columns, mask=real, other=0.0))
    if value_norm is not None:
        values = tl.where(is_value, scaled * tl.load(value_norm + columns, mask=real, other=0.0), values)
    return values


@jit
def _partners(columns: tl.tensor, ANGLES: tl.constexpr) -> tl.tensor:
    return (columns + ANGLES) % (2 * ANGLES)


@jit
def _rotated(
    values: tl.tensor, partners: tl.tensor, angles: tl.tensor, columns: tl.tensor, ANGLES: tl.constexpr
) -> tl.tensor:
    cosines, sines = tl.load(angles + columns % ANGLES), tl.load(angles + ANGLES + columns % ANGLES)
    turned = values * cosines + partners * tl.where(columns < ANGLES, -sines, sines)
    return tl.where(columns < 2 * ANGLES, turned, values)


@jit
def _load_rotated(
    starts: tl.tensor, real: tl.tensor, angles: tl.tensor, token: tl.tensor, columns: tl.tensor, ANGLES: tl.constexpr
) -> tl.tensor:
    values = tl.load(starts + columns, mask=real, other=0.0).to(tl.float32)
    if angles is not None:
        other = tl.load(starts + _partners(columns, ANGLES), mask=real, other=0.0).to(tl.float32)
        values = _rotated(values, other, angles + token * 2 * ANGLES, columns, ANGLES)
    return values


@jit
def copy_ranges(memory: tl.tensor, copies: tl.tensor, WORDS: tl.constexpr) -> None:
    """Copy ranges within `memory`. Each row of `copies` is a source, a target and a length, in units of 16 bytes.

    No copy may write what another reads or writes.
    """
    copy, words = copies + 3 * tl.program_id(0), memory.to(tl.pointer_type(tl.int32))
    places = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    real = places < 4 * tl.load(copy + 2)
    content = tl.load(words + 4 * tl.load(copy) + places, mask=real)
    tl.store(words + 4 * tl.load(copy + 1) + places, content, mask=real)
