"""Attention over the paged cache, for the tiles of `tiles.py`.

A block is [2, BLOCK_SIZE, kv_heads, head_size]. A latent layer stores only keys: a rotary part, then the value.
"""

import triton.language as tl

from .. import batch
from . import tiles
from .functions import tanh
from .jit import jit

BLOCK_SIZE = tl.constexpr(batch.BLOCK_SIZE)
NO_BLOCK = tl.constexpr(batch.NO_BLOCK)
TILE_FIELDS = tl.constexpr(len(tiles.FIELDS))
FIRST, COUNT, TABLE, START, END, PART = map(tl.constexpr, tiles.FIELDS)
WHOLE = tl.constexpr(tiles.WHOLE)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)
"""The initial maximum score. It is finite, so that a row which sees none of a part's keys gets no NaN."""
TABLE_LANES = tl.constexpr(32)
"""Entries of a block table that are read at once: one for each thread of a warp."""


@jit
def attend(
    qkv: tl.tensor,
    row_stride: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    sinks: tl.tensor,
    sink_count: tl.tensor,
    biases: tl.tensor,
    positions: tl.tensor,
    last_visible: tl.tensor,
    block_tables: tl.tensor,
    tile_list: tl.tensor,
    order: tl.tensor,
    part_starts: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    DISTANCES: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTARY_COLUMNS: tl.constexpr,
) -> None:
    """Compute attention over the paged KV cache for a list of tiles, into `out`, or into `parts` for split keys.

    A tile has a row for each token and each query head of one KV head, and a program takes ROWS rows. `tile_list`
    starts with its length and programs stride through it, so one grid serves any step, as a CUDA graph needs.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SIZE: tl.constexpr = LATENT if LATENT else HEAD_SIZE
    ROTARY: tl.constexpr = HEAD_SIZE - SIZE
    kv_head, first_row = tl.program_id(1), tl.program_id(2) * ROWS
    columns = tl.arange(0, COLUMNS)[None, :]
    # Most programs take one tile, so what the compiler would hoist out of this loop only costs registers.
    for index in tl.range(tl.program_id(0), tl.load(tile_list).to(tl.int32), tl.num_programs(0), disable_licm=True):
        tile = tile_list + 1 + index * TILE_FIELDS
        count = tl.load(tile + COUNT).to(tl.int32)
        if first_row < count * GROUP:
            rows, first = first_row + tl.arange(0, ROWS), tl.load(tile + FIRST).to(tl.int32)
            # Spare rows repeat the last token, so that only the stores need a mask.
            tokens, heads = (
                tl.load(order + (first + tl.minimum(rows // GROUP, count - 1))),
                kv_head * GROUP + rows % GROUP,
            )
            query_starts = qkv + (tokens * row_stride + heads * HEAD_SIZE)[:, None]
            queries = tl.load(query_starts + ROTARY + columns, mask=columns < SIZE, other=0.0)
            rotary_queries, firsts, own_biases = None, None, None
            if LATENT:
                rotary_columns = tl.arange(0, ROTARY_COLUMNS)[None, :]
                rotary_queries = tl.load(query_starts + rotary_columns, mask=rotary_columns < ROTARY, other=0.0)

            start, lasts = tl.load(tile + START).to(tl.int32), tl.load(last_visible + tokens).to(tl.int32)
            end = tl.minimum(tl.load(tile + END).to(tl.int32), tl.max(lasts) + 1)
            if WINDOW + CHUNK > 0:
                own_positions = tl.load(positions + tokens).to(tl.int32)
                firsts = own_positions // CHUNK * CHUNK if CHUNK else own_positions - WINDOW + 1
                start = tl.maximum(start, tl.min(firsts))
            if biases is not None:
                own_biases = biases + (heads * DISTANCES + DISTANCES // 2 - tl.load(positions + tokens))
            result, log_mass = _attend_to_span(
                queries,
                rotary_queries,
                firsts,
                lasts,
                own_biases,
                cache + kv_head * HEAD_SIZE,
                block_stride,
                block_tables + tl.load(tile + TABLE),
                start,
                end,
                KV_HEADS * HEAD_SIZE,
                SIZE,
                ROTARY,
                SCALE,
                SOFTCAP,
                KEYS,
            )

            part, real = tl.load(tile + PART), rows < count * GROUP
            tokens = tl.load(
                order + (first + rows // GROUP), mask=real, other=0
            )  # Again, to free their registers meanwhile.
            stored = real[:, None] & (columns < SIZE)
            if part == WHOLE:
                result *= _left_by_sinks(log_mass, sinks, heads, sink_count)[:, None]
                tl.store(out + (tokens * HEADS + heads)[:, None] * SIZE + columns, result, mask=stored)
            else:
                places = (tl.load(part_starts + tokens) + part) * HEADS + heads
                tl.store(parts + places[:, None] * SIZE + columns, result, mask=stored)
                tl.store(part_masses + places, log_mass, mask=real)


@jit
def _attend_to_span(
    queries: tl.tensor,
    rotary_queries: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    biases: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Attend to keys `start` to `end`. Return each row's weighted mean of the values, and log2 of its total weight.

    The inner loop finds its blocks in registers, so the compiler can prefetch keys and values several iterations ahead.
    """
    SPAN: tl.constexpr = TABLE_LANES * BLOCK_SIZE
    steps, columns, lanes = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :], tl.arange(0, TABLE_LANES)
    best = tl.full(lasts.shape, NO_SCORE, tl.float32)
    mass = tl.zeros(lasts.shape, tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    for base in range(start // BLOCK_SIZE * BLOCK_SIZE, end, SPAN):
        blocks = tl.load(table + base // BLOCK_SIZE + lanes, mask=base + lanes * BLOCK_SIZE < end, other=0).to(tl.int32)
        for first in range(tl.maximum(base, start // KEYS * KEYS), tl.minimum(base + SPAN, end), KEYS):
            block = tl.sum(tl.where(lanes == (first - base) // BLOCK_SIZE, blocks, 0))
            key_starts = cache + (
                block.to(tl.int64) * block_stride + (first - first // BLOCK_SIZE * BLOCK_SIZE) * STRIDE
            )
            offsets = steps[:, None] * STRIDE
            # Outside the span may lie anything, and a weight of 0 would not cancel a NaN.
            written = steps[:, None] < tl.where(block == NO_BLOCK, 0, end - first)
            visible = steps[None, :] <= (lasts - first)[:, None]
            if firsts is not None:
                written &= steps[:, None] >= start - first
                visible &= steps[None, :] >= (firsts - first)[:, None]

            keys = tl.load(key_starts + (offsets + ROTARY + columns), mask=written & (columns < SIZE), other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if rotary_queries is None:
                value_starts = key_starts + BLOCK_SIZE * STRIDE
                values = tl.load(value_starts + (offsets + columns), mask=written & (columns < SIZE), other=0.0)
            else:
                values, turning = keys, tl.arange(0, rotary_queries.shape[1])[None, :]
                rotary_keys = tl.load(key_starts + (offsets + turning), mask=written & (turning < ROTARY), other=0.0)
                scores = tl.dot(rotary_queries, tl.trans(rotary_keys), scores, input_precision="ieee")
            if biases is not None:
                scores += tl.load(biases[:, None] + (first + steps)[None, :], mask=visible, other=0.0) * (1 / SCALE)
            if SOFTCAP > 0:
                scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * LOG2_E)
            else:
                scores *= SCALE * LOG2_E
            scores = tl.where(visible, scores, -float("inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
            total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
            best, mass = new_best, mass * decay + tl.sum(weights, 1)
    mass = tl.where(mass == 0, 1.0, mass)
    return total * (1 / mass)[:, None], best + tl.log2(mass)


@jit
def _left_by_sinks(log_mass: tl.tensor, sinks: tl.tensor, heads: tl.tensor, sink_count: tl.tensor) -> tl.tensor:
    """Return the fraction of a head's attention weight that goes to its keys and not to its attention sink.

    A `sink_count` of 0 lets the same compiled kernel serve layers without sinks.
    """
    return tl.sigmoid(log_mass / LOG2_E - tl.load(sinks + heads, mask=heads < sink_count, other=NO_SCORE))


@jit
def merge_parts(
    parts: tl.tensor,
    part_masses: tl.tensor,
    part_starts: tl.tensor,
    sinks: tl.tensor,
    sink_count: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merge the partial attention results of tokens whose keys were split. A program takes ROWS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    first, last = tl.load(part_starts + token), tl.load(part_starts + token + 1)
    if first < last:
        heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        real = (heads < HEADS) & (columns < SIZE)
        best = tl.full((ROWS, 1), NO_SCORE, tl.float32)
        mass = tl.zeros((ROWS, 1), tl.float32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for part in tl.range(first, last, num_stages=4):
            log_mass = tl.load(part_masses + part * HEADS + heads, mask=heads < HEADS, other=0.0)
            result = tl.load(parts + (part * HEADS + heads) * SIZE + columns, mask=real, other=0.0)
            new_best = tl.maximum(best, log_mass)
            weight, decay = tl.exp2(log_mass - new_best), tl.exp2(best - new_best)
            best, mass, total = new_best, mass * decay + weight, total * decay + weight * result
        total *= _left_by_sinks(best + tl.log2(mass), sinks, heads, sink_count) / mass
        tl.store(out + (token * HEADS + heads) * SIZE + columns, total, mask=real)
