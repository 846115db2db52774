"""Writing keys and values to the cache.

A block has each kv head's keys, then its values, as the panels that `multiply_tile` takes: keys with one column a
token, and values with one column a dimension, in as many panels as a head needs. The two are summed along different
axes, so a latent is kept in both forms.
"""

from typing import Any

import numpy as np

from ..batch import BLOCK_SIZE
from .jit import Array, helper, kernel
from .rows import convert, normalize, rescale
from .simd import LANES, Pointer, at, cast, load_before, prange, shifted, stack, store, store_before, where
from .tile import COLUMNS, load_pair, store_pair


@helper
def panel_size(size: int) -> int:
    """Return the number of elements that one head's keys, or its values, take in a cache block."""
    return -(-size // COLUMNS) * COLUMNS * BLOCK_SIZE


@kernel(parallel=True)
def rotate_and_store(
    qkv: Array,
    heads: int,
    kv_heads: int,
    size: int,
    query_norm: Array,
    key_norm: Array,
    value_norm: Array,
    epsilon: float,
    angles: Array,
    query_scales: Array,
    slots: Array,
    cache: Array,
) -> None:
    """Normalize, rotate and scale heads in place, and cache the keys and values. An empty array skips its step."""
    for first in prange(len(qkv)):
        for token in _own_tokens(slots, np.int64(first)):
            for head in range(heads + 2 * kv_heads):
                vector = at(qkv, token, head * size)
                norm = query_norm if head < heads else key_norm if head < heads + kv_heads else value_norm
                if len(norm):
                    normalize(vector, at(norm, 0), size, epsilon, vector)
                if len(angles) and head < heads + kv_heads:
                    _rotate(vector, angles, token)
                if len(query_scales) and head < heads:
                    rescale(vector, size, query_scales[token], vector)
            for head in range(kv_heads):
                key, value = at(qkv, token, (heads + head) * size), at(qkv, token, (heads + kv_heads + head) * size)
                _store_head(key, size, value, size, slots[token], cache, head)


@kernel(parallel=True)
def rotate_and_store_latent(
    queries: Array,
    keys: Array,
    heads: int,
    latent: int,
    norm: Array,
    epsilon: float,
    angles: Array,
    slots: Array,
    cache: Array,
    scratch: Array,
) -> None:
    """Rotate queries and keys for latent attention, and cache the keys. An empty `norm` or `angles` skips its step.

    `scratch` is [tokens, head size] in float32.
    """
    size = scratch.shape[1]
    for first in prange(len(queries)):
        for token in _own_tokens(slots, np.int64(first)):
            key, value = at(scratch, token), at(scratch, token, size - latent)
            convert(at(keys, token), 0, size, key)
            if len(norm):
                normalize(value, at(norm, 0), latent, epsilon, value)
            if len(angles):
                _rotate(key, angles, token)
                for head in range(heads):
                    _rotate(at(queries, token, head * size), angles, token)
            _store_head(key, size, value, latent, slots[token], cache, 0)


@helper
def _own_tokens(slots: Array, token: Any) -> range:
    """Return the tokens to store in `token`'s iteration. Two tokens that share cache cells go to the same thread."""
    if slots[token] % 2:
        return range(token, token if token > 0 and slots[token - 1] == slots[token] - 1 else token + 1)
    return range(token, token + 2 if token + 1 < len(slots) and slots[token + 1] == slots[token] + 1 else token + 1)


@helper
def _rotate(head: Pointer, table: Array, token: int) -> None:
    angles = table.shape[2]
    for offset in range(0, angles, LANES):
        cosine = load_before(at(table, token, 0), offset, angles, 0.0)
        sine = load_before(at(table, token, 1), offset, angles, 0.0)
        first, second = load_before(head, offset, angles, 0.0), load_before(head, angles + offset, 2 * angles, 0.0)
        store_before(head, offset, angles, first * cosine - second * sine)
        store_before(head, angles + offset, 2 * angles, second * cosine + first * sine)


@helper
def _store_head(key: Pointer, size: int, value: Pointer, value_size: int, slot: int, cache: Array, head: int) -> None:
    token, per_cell = slot % BLOCK_SIZE, 4 // cache.itemsize
    block = at(cache, slot // BLOCK_SIZE, head * (panel_size(size) + panel_size(value_size)))
    keys, cells = cast(block, np.int32), stack(LANES, np.int32)
    for offset in range(0, size, LANES):
        store(cast(cells, block), 0, load_before(key, offset, size, 0.0))
        for cell in range(min(LANES, size - offset) // per_cell):
            keys[(offset // per_cell + cell) * COLUMNS + token] = cells[cell]
    for offset in range(0, value_size, LANES):
        panel = shifted(block, panel_size(size) + offset // COLUMNS * COLUMNS * BLOCK_SIZE)
        even, odd = load_pair(panel, token // 2, offset % COLUMNS)
        if token % 2:
            odd = load_before(value, offset, value_size, 0.0)
        else:
            # The pair's other token may be unwritten. Its weight is zero, but that would not cancel a NaN.
            even, odd = load_before(value, offset, value_size, 0.0), where(odd - odd >= 0.0, odd, 0.0)
        store_pair(panel, token // 2, offset % COLUMNS, even, odd)
