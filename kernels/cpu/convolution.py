"""Causal convolutions over state slots."""

from typing import Any

import numpy as np

from ..batch import NO_STATE
from .jit import Array, helper, kernel
from .simd import LANES, Pointer, at, load, load_before, prange, shifted, stack, store, store_before
from .states import PART_WIDTH, Layout, counter_of, fetch, keep_part, open_part


@helper
def convolve(
    inputs: Pointer,
    weight: Array,
    bias: Array,
    first: int,
    end: int,
    history: Pointer,
    width: int,
    oldest: int,
    out: Pointer,
) -> None:
    """Convolve one token's channels from `first` up to `end`, writing whole vectors from the start of `out`.

    `history` is a ring buffer of earlier inputs, with rows `width` apart. The new inputs replace the `oldest` row.
    """
    taps, done = len(weight), 0
    if taps == 4:  # Nearly every model's, and twice as fast without the inner loop and the masks.
        done = (end - first) // LANES * LANES
        one, two, three = oldest * width, (oldest + 1) % 3 * width, (oldest + 2) % 3 * width
        for offset in range(0, done, LANES):
            channel = first + offset
            new, total = load(inputs, channel), load(at(bias, 0), channel)
            total = total + load(history, one + offset) * load(at(weight, 0), channel)
            total = total + load(history, two + offset) * load(at(weight, 1), channel)
            total = total + load(history, three + offset) * load(at(weight, 2), channel)
            store(history, one + offset, new)
            store(out, offset, total + new * load(at(weight, 3), channel))
    for offset in range(done, end - first, LANES):
        channel, row = first + offset, oldest
        new, total = load_before(inputs, channel, end, 0.0), load_before(at(bias, 0), channel, end, 0.0)
        for tap in range(taps - 1):
            total = total + load(history, row * width + offset) * load_before(at(weight, tap), channel, end, 0.0)
            row = row + 1 if row + 2 < taps else 0
        store(history, oldest * width + offset, new)
        store(out, offset, total + new * load_before(at(weight, taps - 1), channel, end, 0.0))


@helper
def oldest_row(state: Pointer, layout: Layout) -> int:
    return counter_of(state)[0] % max(layout.taps - 1, 1)  # type: ignore[no-any-return]


@kernel(parallel=True)
def convolve_short(
    projected: Array,
    weight: Array,
    bias: Array,
    layouts: Array,
    states: Array,
    starts: Array,
    sources: Array,
    targets: Array,
    spares: Array,
    out: Array,
) -> None:
    """Run LFM2's gated short convolution over a batch. `spares` has scratch space for one state part per thread."""
    for thread in prange(len(spares)):
        _convolve_parts(
            projected, weight, bias, layouts, states, starts, sources, targets, spares, np.int64(thread), out
        )


@helper
def _convolve_parts(
    projected: Array,
    weight: Array,
    bias: Array,
    layouts: Array,
    states: Array,
    starts: Array,
    sources: Array,
    targets: Array,
    spares: Array,
    thread: Any,
    out: Array,
) -> None:
    """Run the short convolution on the state parts that fall in this thread's share of the step's work."""
    layout, width, mixed = layouts[0], len(bias), stack(PART_WIDTH, np.float32)
    for sequence in range(len(sources)):
        first, end = starts[sequence], starts[sequence + 1]
        for part in range(layout.parts if end > first else 0):
            if (first * layout.parts + part * (end - first)) * len(spares) // (starts[-1] * layout.parts) != thread:
                continue
            start, left = part * layout.size, part * layout.channels
            right = min(left + layout.channels, width)
            if sequence + 1 < len(sources) and sources[sequence + 1] != NO_STATE:
                fetch(at(states, sources[sequence + 1], start), layout.size * states.itemsize)
            state = open_part(states, sources[sequence], targets[end - 1], start, layout.size, at(spares, thread))
            for token in range(first, end):
                before, after, inputs = (
                    at(projected, token),
                    at(projected, token, width),
                    at(projected, token, 2 * width),
                )
                for offset in range(0, right - left, LANES):
                    channel = left + offset
                    store(
                        mixed,
                        offset,
                        load_before(before, channel, right, 0.0) * load_before(inputs, channel, right, 0.0),
                    )
                history, oldest = shifted(state, layout.history), oldest_row(state, layout)
                convolve(shifted(mixed, -left), weight, bias, left, right, history, layout.channels, oldest, mixed)
                for channel in range(left, right, LANES):
                    store_before(
                        at(out, token),
                        channel,
                        right,
                        load(mixed, channel - left) * load_before(after, channel, right, 0.0),
                    )
                counter_of(state)[0] += 1
                keep_part(state, states, targets[token], start, layout.size)
