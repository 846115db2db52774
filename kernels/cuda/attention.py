"""Attention over the paged cache, for the tiles of `tiles.py`. A block is [2, BLOCK_SIZE, kv_heads, head_size]."""

import triton.language as tl

from .. import batch
from . import tiles
from .jit import jit

BLOCK_SIZE = tl.constexpr(batch.BLOCK_SIZE)
TILE_FIELDS = tl.constexpr(len(tiles.FIELDS))
FIRST, COUNT, TABLE, START, END, PART = map(tl.constexpr, tiles.FIELDS)
WHOLE = tl.constexpr(tiles.WHOLE)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)
"""Finite, so that a row which sees none of a part's keys gets no NaN."""


@jit
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    tile_list: tl.tensor,
    order: tl.tensor,
    part_starts: tl.tensor,
    parts: tl.tensor,
    part_masses: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tile has a row for each token and each head of one KV head's group, and a program takes ROWS of those.

    The list starts with its length, and programs stride through it. So one grid serves any step, as a graph needs.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, first_row = tl.program_id(1), tl.program_id(2) * ROWS
    rows, columns = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    heads = kv_head * GROUP + rows % GROUP
    for index in range(tl.program_id(0), tl.load(tile_list).to(tl.int32), tl.num_programs(0)):
        tile = tile_list + 1 + index * TILE_FIELDS
        count = tl.load(tile + COUNT).to(tl.int32)
        if first_row < count * GROUP:
            # Spare rows repeat the last token, so that only the stores need a mask.
            tokens = tl.load(order + tl.load(tile + FIRST) + tl.minimum(rows // GROUP, count - 1))
            own_positions = tl.load(positions + tokens).to(tl.int32)
            query_starts = (tokens * (HEADS + 2 * KV_HEADS) + heads) * SIZE
            queries = tl.load(qkv + query_starts[:, None] + columns, mask=columns < SIZE, other=0.0)
            start = tl.load(tile + START).to(tl.int32)
            if WINDOW:
                start = tl.maximum(start, tl.min(own_positions) - WINDOW + 1) // KEYS * KEYS
            end = tl.minimum(tl.load(tile + END).to(tl.int32), tl.max(own_positions) + 1)
            table, head_cache = block_tables + tl.load(tile + TABLE), cache + kv_head * SIZE
            result, log_mass = _attend_to_span(
                queries, own_positions, head_cache, table, start, end, KV_HEADS, SIZE, SCALE, WINDOW, SOFTCAP, KEYS
            )

            part, real = tl.load(tile + PART), rows < count * GROUP
            stored = real[:, None] & (columns < SIZE)
            if part == WHOLE:
                tl.store(out + (tokens * HEADS + heads)[:, None] * SIZE + columns, result, mask=stored)
            else:
                places = (tl.load(part_starts + tokens) + part) * HEADS + heads
                tl.store(parts + places[:, None] * SIZE + columns, result, mask=stored)
                tl.store(part_masses + places, log_mass, mask=real)


@jit
def _attend_to_span(
    queries: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Each row's weighted mean of the values, and the binary logarithm of the sum of its weights."""
    STRIDE: tl.constexpr = KV_HEADS * SIZE
    steps, columns = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    best = tl.full(positions.shape, NO_SCORE, tl.float32)
    mass = tl.zeros(positions.shape, tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    for first in range(start, end, KEYS):
        depth = first // BLOCK_SIZE
        slot = (2 * tl.load(table + depth) - depth) * BLOCK_SIZE + first
        places = cache + slot * STRIDE + (steps[:, None] * STRIDE + columns)
        # Past the end lie an earlier owner's values, and a weight of 0 would not cancel an infinite one.
        written = (first + steps < end)[:, None] & (columns < SIZE)
        keys = tl.load(places, mask=written, other=0.0)
        values = tl.load(places + BLOCK_SIZE * STRIDE, mask=written, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
        else:
            scores *= SCALE * LOG2_E
        distances = positions[:, None] - (first + steps)[None, :]
        visible = distances >= 0
        if WINDOW:
            visible &= distances < WINDOW
        scores = tl.where(visible, scores, -float("inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        best, mass = new_best, mass * decay + tl.sum(weights, 1)
    mass = tl.where(mass == 0, 1.0, mass)
    return total / mass[:, None], best + tl.log2(mass)


@jit
def merge_parts(
    parts: tl.tensor,
    part_masses: tl.tensor,
    part_starts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ROWS heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    first, last = tl.load(part_starts + token), tl.load(part_starts + token + 1)
    if first < last:
        heads, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        real = (heads < HEADS) & (columns < SIZE)
        best = tl.full((ROWS, 1), NO_SCORE, tl.float32)
        mass = tl.zeros((ROWS, 1), tl.float32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for part in range(first, last):
            log_mass = tl.load(part_masses + part * HEADS + heads, mask=heads < HEADS, other=0.0)
            result = tl.load(parts + (part * HEADS + heads) * SIZE + columns, mask=real, other=0.0)
            new_best = tl.maximum(best, log_mass)
            weight, decay = tl.exp2(log_mass - new_best), tl.exp2(best - new_best)
            best, mass, total = new_best, mass * decay + weight, total * decay + weight * result
        tl.store(out + (token * HEADS + heads) * SIZE + columns, total / mass, mask=real)
