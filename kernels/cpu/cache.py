"""Writing keys and values to the cache.

A cache is [block, kv head, keys or values, cells], and both halves are stored as the panels that `multiply_tile`
takes: keys with one column a token, and values with one column a dimension, in as many panels as a head needs.
"""

from ..batch import BLOCK_SIZE
from .jit import Array, helper, kernel
from .rows import convert, normalize
from .simd import LANES, Pointer, at, load_before, prange, store_before
from .tile import COLUMNS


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
        convert(keys_and_values, head * size, size, rounded)
        keys = at(cache, block, head, 0, token * per_cell)
        for cell in range(size // per_cell):
            for part in range(per_cell):
                keys[cell * COLUMNS * per_cell + part] = rounded[cell * per_cell + part]
        convert(keys_and_values, (kv_heads + head) * size, size, rounded)
        for first in range(0, size, COLUMNS):
            values = at(cache, block, head, 1, first * BLOCK_SIZE + token // per_cell * COLUMNS * per_cell)
            for column in range(min(COLUMNS, size - first)):
                values[column * per_cell + token % per_cell] = rounded[first + column]
