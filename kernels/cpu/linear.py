"""Linear layers on prepacked weights, with the bias, activation, residual add and token masks fused in."""

from typing import Any

import numpy as np

from .activations import activate, apply_gate
from .jit import Array, helper, kernel
from .simd import (
    LANES,
    Pointer,
    Vector,
    address_of,
    at,
    claim,
    load,
    load_before,
    prange,
    prefetch_to_write,
    shifted,
    splat,
    stack,
    store_before,
    to_flags,
    where,
)
from .tile import CELLS, COLUMNS, ROW_LINES, ROWS, multiply_tile
from .unpacking import Unpacking, dense_depth, dense_panel

WRITE, ADD, GATE, ACTIVATE = range(4)
"""The output modes of a product: write, add, gate or activate. A GATE panel has 32 gate columns, then 32 values."""

INPUT_BYTES_IN_CACHE = 320 * 1024
"""The most bytes in a band of input rows, which must stay in the L2 cache while it meets every weight panel."""
OWN_BAND_ROWS = 96
"""From this many rows per thread on, each thread takes its own rows, so that its results stay in its own cache."""
ITEMS_PER_THREAD = 24


@kernel(parallel=True)
def multiply(
    inputs: Array,
    panels: Array,
    unpacking: Unpacking,
    bias: Array,
    masks: Array,
    mode: int,
    curve: Array,
    out: Array,
    progress: Array,
) -> None:
    """Multiply `inputs` by a packed weight, and write, add, gate or activate the result into `out`, by `mode`.

    With `masks`, forbidden outputs are -inf, and a row skips the panels in which it has no allowed token.

    `progress` has a cache line for each thread.
    """
    for thread in range(len(progress)):
        progress[thread, 0] = 0
    for thread in prange(len(progress)):
        _multiply_items(inputs, panels, unpacking, bias, masks, mode, curve, out, progress, np.int64(thread))


@helper
def _multiply_items(
    inputs: Array,
    panels: Array,
    unpacking: Unpacking,
    bias: Array,
    masks: Array,
    mode: int,
    curve: Array,
    out: Array,
    progress: Array,
    thread: Any,
) -> None:
    """Run one thread's share of a product, then steal work from slower threads. An item is some rows times a panel."""
    threads, tiles = len(progress), -(-len(inputs) // ROWS)
    bands = -(-len(inputs) // max(8 * ROWS, INPUT_BYTES_IN_CACHE // inputs.strides[0]))
    if len(inputs) >= OWN_BAND_ROWS * threads:
        bands = -(-bands // threads) * threads
    parts = min(-(-ITEMS_PER_THREAD * threads // (bands * len(panels))), tiles // bands)
    items = bands * len(panels) * parts
    depth, held = dense_depth(panels.shape[1], unpacking), stack(1, np.int64)
    held[0] = 0
    for turn in range(threads):
        owner = (thread + turn) % threads
        while True:
            item = items * owner // threads + claim(at(progress, owner))
            if item >= items * (owner + 1) // threads:
                break
            band, rest = divmod(item, len(panels) * parts)
            panel, part = divmod(rest, parts)
            top, height = tiles * band // bands, tiles * (band + 1) // bands - tiles * band // bands
            first, end = height * part // parts, height * (part + 1) // parts
            # Together, the tiles of a band fetch the next panel from memory while they run.
            pace = -(-panels.strides[0] // (ROW_LINES * depth * height))
            upcoming = address_of(at(panels, panel + 1)) + first * pace * ROW_LINES * depth
            rows = (top + first) * ROWS, min((top + end) * ROWS, len(inputs))
            weights = at(panels, panel), depth, thread, held
            _multiply_item(inputs, weights, unpacking, bias, masks, mode, curve, out, rows, panel, upcoming, pace)


@helper
def _multiply_item(
    inputs: Array,
    weights: tuple[Pointer, int, Any, Pointer],
    unpacking: Unpacking,
    bias: Array,
    masks: Array,
    mode: int,
    curve: Array,
    out: Array,
    span: tuple[int, int],
    panel: int,
    upcoming: int,
    pace: int,
) -> None:
    sums, addresses, rows = stack(CELLS, np.float32), stack(ROWS, np.int64), stack(ROWS, np.int64)
    stored, depth, thread, held = weights
    count, offsets, size = 0, at(bias, panel), span[1] - span[0]
    height = 4 if size in (7, 8) else ROWS  # A tile of one or two rows is slow.
    for row in range(*span):
        if len(masks) and _allowed(masks, row, panel) == 0:
            for column in range(panel * COLUMNS, (panel + 1) * COLUMNS, LANES):
                store_before(at(out, row), column, out.shape[1], splat(-np.inf))
        else:
            rows[count], addresses[count] = row, address_of(at(inputs, row))
            count += 1
            prefetch_outputs(mode, out, row, panel)
        if count == height or (count and row == span[1] - 1):
            cells = dense_panel(stored, unpacking, thread, held)
            multiply_tile(inputs, addresses, count, cells, depth, sums, False, upcoming, pace)
            upcoming += pace * ROW_LINES * depth
            for index in range(count):
                allowed = _allowed(masks, rows[index], panel) if len(masks) else -1
                finish_row(shifted(sums, index * COLUMNS), offsets, allowed, mode, curve, out, rows[index], panel)
            count = 0


@helper
def _allowed(masks: Array, row: int, panel: int) -> int:
    words = at(masks, row)
    upper = np.int64(words[2 * panel + 1]) if 2 * panel + 1 < masks.shape[1] else 0
    return np.int64(words[2 * panel]) | upper << 32  # type: ignore[return-value]


@helper
def prefetch_outputs(mode: int, out: Array, row: int, panel: int) -> None:
    width = COLUMNS // 2 if mode == GATE else COLUMNS
    for column in range(panel * width, (panel + 1) * width, LANES):
        prefetch_to_write(at(out, row, column))


@helper
def _biased(sums: Pointer, bias: Pointer, column: int) -> Vector:
    """Return 16 sums times their columns' scales plus their biases. `bias` holds 64 biases and then 64 scales."""
    return load(sums, column) * load(bias, COLUMNS + column) + load(bias, column)


@helper
def finish_row(
    sums: Pointer, bias: Pointer, allowed: int, mode: int, curve: Array, out: Array, row: int, panel: int
) -> None:
    target, width = at(out, row), out.shape[1]
    if mode == GATE:
        half = COLUMNS // 2
        for column in range(0, half, LANES):
            gates, values = _biased(sums, bias, column), _biased(sums, bias, half + column)
            store_before(target, panel * half + column, width, apply_gate(values, gates, curve))
        return
    for column in range(0, COLUMNS, LANES):
        result = _biased(sums, bias, column)
        if mode == ADD:
            result = result + load_before(target, panel * COLUMNS + column, width, 0.0)
        elif mode == ACTIVATE:
            result = activate(result, curve)
        store_before(
            target, panel * COLUMNS + column, width, where(to_flags(allowed >> column), result, splat(-np.inf))
        )
