"""Causal convolutions over state slots."""

import numpy as np

from ..batch import NO_STATE
from .jit import Array, helper, kernel
from .simd import LANES, Pointer, Vector, at, load, load_before, prange, shifted, store, store_before
from .states import Layout, counter_of, fetch, keep_part, open_part


@helper
def convolve(
    inputs: Vector, weight: Array, bias: Array, channel: int, end: int, history: Pointer, width: int, oldest: int
) -> Vector:
    """16 channels of one token. `history` is a ring of rows `width` apart, in which they replace the oldest."""
    total, row = load_before(at(bias, 0), channel, end, 0.0), oldest
    for tap in range(len(weight) - 1):
        total = total + load(history, row * width) * load_before(at(weight, tap), channel, end, 0.0)
        row = row + 1 if row + 2 < len(weight) else 0
    store(history, oldest * width, inputs)
    return total + inputs * load_before(at(weight, len(weight) - 1), channel, end, 0.0)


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
    """`spares` has a part for each thread."""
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
    thread: int,
    out: Array,
) -> None:
    """A thread takes the parts that start within its share of the step's work."""
    layout, width = layouts[0], len(bias)
    for sequence in range(len(sources)):
        first, end = starts[sequence], starts[sequence + 1]
        for part in range(layout.parts if end > first else 0):
            if (first * layout.parts + part * (end - first)) * len(spares) // (starts[-1] * layout.parts) != thread:
                continue
            start, left = part * layout.size, part * layout.channels
            if sequence + 1 < len(sources) and sources[sequence + 1] != NO_STATE:
                fetch(at(states, sources[sequence + 1], start), layout.size * states.itemsize)
            state = open_part(states, sources[sequence], targets[end - 1], start, layout.size, at(spares, thread))
            for token in range(first, end):
                before, after, inputs = (
                    at(projected, token),
                    at(projected, token, width),
                    at(projected, token, 2 * width),
                )
                oldest = oldest_row(state, layout)
                for channel in range(left, min(left + layout.channels, width), LANES):
                    gated = load_before(before, channel, width, 0.0) * load_before(inputs, channel, width, 0.0)
                    history = shifted(state, layout.history + channel - left)
                    mixed = convolve(gated, weight, bias, channel, width, history, layout.channels, oldest)
                    store_before(at(out, token), channel, width, mixed * load_before(after, channel, width, 0.0))
                counter_of(state)[0] += 1
                keep_part(state, states, targets[token], start, layout.size)
