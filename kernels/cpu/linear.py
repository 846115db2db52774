"""Linear layers on prepacked weights, with what follows them fused in."""

from typing import Any

import numpy as np

from .jit import Array, helper, kernel
from .simd import (
    LANES,
    LOG2_E,
    Pointer,
    address_of,
    at,
    exp2,
    load,
    load_before,
    prange,
    splat,
    stack,
    store_before,
    to_flags,
    where,
)
from .tile import CACHE_LINE, CELLS, COLUMNS, ROWS, multiply_tile

WRITE, ADD, GATE = range(3)
"""What to do with the sums. A panel for GATE has 32 columns of the gate, then the 32 that they gate."""

INPUT_BYTES_IN_CACHE = 384 * 1024
"""The rows that meet every panel in turn must stay in L2, beside two panels."""


@kernel(parallel=True)
def multiply(inputs: Array, panels: Array, bias: Array, masks: Array, mode: int, out: Array, threads: int) -> None:
    """With masks, a row skips the panels in which it may choose no token, and masked outputs are -inf."""
    for thread in prange(threads):
        _multiply_share(inputs, panels, bias, masks, mode, out, np.int64(thread), threads)


@helper
def _multiply_share(
    inputs: Array, panels: Array, bias: Array, masks: Array, mode: int, out: Array, thread: Any, threads: int
) -> None:
    sums, addresses, rows = stack(CELLS, np.float32), stack(ROWS, np.int64), stack(ROWS, np.int64)
    masked, depth, panel_bytes = len(masks) > 0, panels.shape[1], panels.strides[0]
    bands = max(1, -(-len(inputs) // max(8 * ROWS, INPUT_BYTES_IN_CACHE // inputs.strides[0])))
    height = max(1, -(-len(inputs) // (bands * ROWS))) * ROWS
    for top in range(0, len(inputs), height):
        bottom = min(top + height, len(inputs))
        tiles = -(-(bottom - top) // ROWS)
        # Threads split the tiles and not the panels, of which a small layer has too few to share evenly.
        first, last = len(panels) * tiles * thread // threads, len(panels) * tiles * (thread + 1) // threads
        for step in range(first // tiles, -(-last // tiles)):
            first_tile, last_tile = max(first - step * tiles, 0), min(last - step * tiles, tiles)
            panel = _scattered(step, len(panels), threads) if masked else step
            following = _scattered(step + 1, len(panels), threads) if masked else step + 1
            # While these tiles run, they fetch the next panel from memory.
            upcoming = address_of(at(panels, following))
            pace = -(-CACHE_LINE // (last_tile - first_tile))
            end, count = min(top + last_tile * ROWS, bottom), 0
            for row in range(top + first_tile * ROWS, end):
                if masked and _allowed(masks, row, panel) == 0:
                    _finish_row(sums, 0, bias, masks, mode, out, row, panel)
                else:
                    rows[count], addresses[count] = row, address_of(at(inputs, row))
                    count += 1
                if count == ROWS or (count and row == end - 1):
                    multiply_tile(addresses, count, at(panels, panel), depth, sums, upcoming, pace)
                    upcoming += panel_bytes * pace // CACHE_LINE
                    for index in range(count):
                        _finish_row(sums, index * COLUMNS, bias, masks, mode, out, rows[index], panel)
                    count = 0


@helper
def _scattered(step: int, panels: int, threads: int) -> int:
    """Deal the panels out like cards, since the tokens that masks allow crowd at the start of a vocabulary."""
    hand = panels // threads
    return step % hand * threads + step // hand if step < hand * threads else step


@helper
def _allowed(masks: Array, row: int, panel: int) -> int:
    words = at(masks, row)
    upper = np.int64(words[2 * panel + 1]) if 2 * panel + 1 < masks.shape[1] else 0
    return np.int64(words[2 * panel]) | upper << 32  # type: ignore[return-value]


@helper
def _finish_row(
    sums: Pointer, start: int, bias: Array, masks: Array, mode: int, out: Array, row: int, panel: int
) -> None:
    target, width, offsets = at(out, row), out.shape[1], at(bias, panel)
    if mode == GATE:
        half = COLUMNS // 2
        for column in range(0, half, LANES):
            gate = load(sums, start + column) + load(offsets, column)
            gated = load(sums, start + half + column) + load(offsets, half + column)
            store_before(target, panel * half + column, width, gate * gated / (exp2(gate * -LOG2_E) + 1.0))
        return
    allowed = _allowed(masks, row, panel) if len(masks) else -1
    for column in range(0, COLUMNS, LANES):
        result = load(sums, start + column) + load(offsets, column)
        if mode == ADD:
            result = result + load_before(target, panel * COLUMNS + column, width, 0.0)
        store_before(
            target, panel * COLUMNS + column, width, where(to_flags(allowed >> column), result, splat(-np.inf))
        )
