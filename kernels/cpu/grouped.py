"""Grouped matrix multiplication, in which each matrix has its own input rows: a layer's experts, or its heads.

An entry is one choice of one token, numbered token * choices + choice. Each has a row of the output to itself.
"""

from typing import Any

import numpy as np

from .jit import Array, helper, kernel
from .linear import finish_row, prefetch_outputs
from .rows import rescale
from .simd import LANES, address_of, at, claim, load_before, prange, shifted, stack, store_before
from .tile import CELLS, COLUMNS, ROW_LINES, ROWS, multiply_tile
from .unpacking import Unpacking, dense_depth, dense_panel


@kernel()
def sort_entries(chosen: Array, first: int, count: int, band_rows: int) -> tuple[Array, Array]:
    """Sort the entries by the matrix that they chose, keeping those for the `count` matrices from `first` on.

    Return the sorted entries, and bands of at most `band_rows` of them as (matrix, start, end).
    """
    choices, places = chosen.reshape(-1), np.zeros(count, np.int64)
    for choice in choices:
        if first <= choice < first + count:
            places[choice - first] += 1
    bands = np.empty((count + len(choices) // band_rows, 3), np.int64)
    start = made = 0
    for matrix in range(count):
        size, places[matrix] = places[matrix], start
        parts = -(-size // band_rows)
        for part in range(parts):
            bands[made, 0] = matrix
            bands[made, 1], bands[made, 2] = start + size * part // parts, start + size * (part + 1) // parts
            made += 1
        start += size
    entries = np.empty(start, np.int64)
    for entry, choice in enumerate(choices):
        if first <= choice < first + count:
            entries[places[choice - first]] = entry
            places[choice - first] += 1
    return entries, bands[:made]


@kernel(parallel=True)
def multiply_groups(
    inputs: Array,
    factors: Array,
    entries: Array,
    bands: Array,
    panels: Array,
    unpacking: Unpacking,
    bias: Array,
    mode: int,
    curve: Array,
    out: Array,
    threads: int,
) -> None:
    """Multiply each entry's input row by its matrix, scaled by its entry in `factors` unless that is empty.

    `inputs` has a row for each token, or a row for each entry.
    """
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for thread in prange(threads):
        own = np.int64(thread)
        _multiply_bands(inputs, factors, entries, bands, panels, unpacking, bias, mode, curve, out, counter, own)


@helper
def _multiply_bands(
    inputs: Array,
    factors: Array,
    entries: Array,
    bands: Array,
    panels: Array,
    unpacking: Unpacking,
    bias: Array,
    mode: int,
    curve: Array,
    out: Array,
    counter: Array,
    thread: Any,
) -> None:
    """Run one thread's share of a grouped product. It claims (band, panel) items one ahead, to prefetch the panel."""
    sums, addresses = stack(CELLS, np.float32), stack(ROWS, np.int64)
    items, per_input = len(bands) * panels.shape[1], len(out) // len(inputs)
    depth, held = dense_depth(panels.shape[2], unpacking), stack(1, np.int64)
    held[0], following = 0, claim(at(counter, 0))
    while following < items:
        band, panel = divmod(following, panels.shape[1])
        following = claim(at(counter, 0))
        next_band, next_panel = divmod(min(following, items - 1), panels.shape[1])
        upcoming = address_of(at(panels, bands[next_band, 0], next_panel))
        matrix, start, size = bands[band, 0], bands[band, 1], bands[band, 2] - bands[band, 1]
        tiles = -(-size // ROWS)
        pace = -(-panels.strides[1] // (ROW_LINES * depth * tiles))
        cells = dense_panel(at(panels, matrix, panel), unpacking, thread, held)
        for tile in range(tiles):
            # Tiles of equal height, since one of a row or two would wait for its own sums.
            top, end = start + size * tile // tiles, start + size * (tile + 1) // tiles
            for row in range(end - top):
                addresses[row] = address_of(at(inputs, entries[top + row] // per_input))
                prefetch_outputs(mode, out, entries[top + row], panel)
            multiply_tile(inputs, addresses, end - top, cells, depth, sums, False, upcoming, pace)
            upcoming += pace * ROW_LINES * depth
            for row in range(end - top):
                entry, own = entries[top + row], shifted(sums, row * COLUMNS)
                if len(factors):
                    rescale(own, COLUMNS, at(factors, 0)[entry], own)
                finish_row(own, at(bias, matrix, panel), -1, mode, curve, out, entry, panel)


@kernel(parallel=True)
def add_entries(results: Array, chosen: Array, first: int, count: int, shares: Array, out: Array) -> None:
    """Add each token's expert `results` to its row of `out`, weighted by `shares` unless that is empty."""
    choices, width = chosen.shape[1], out.shape[1]
    for token in prange(len(out)):
        for choice in range(choices):
            if first <= chosen[token, choice] < first + count:
                share = shares[token, choice] if len(shares) else np.float32(1)
                source, target = at(results, np.int64(token) * choices + choice), at(out, token)
                for offset in range(0, width, LANES):
                    total = load_before(target, offset, width, 0.0) + load_before(source, offset, width, 0.0) * share
                    store_before(target, offset, width, total)
