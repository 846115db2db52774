"""Row-wise kernels: norms, gates and copies. Each takes its width, since a column slice's array is buffer-wide."""

import numpy as np

from .activations import apply_gate
from .jit import Array, helper, kernel
from .simd import LANES, Pointer, at, lane_max, lane_sum, load_before, prange, splat, store_before


@kernel(parallel=True)
def rms_norm(inputs: Array, scale: Array, groups: int, epsilon: float, out: Array) -> None:
    size = len(scale) // groups
    for row in prange(len(inputs)):
        for group in range(groups):
            start = group * size
            normalize(at(inputs, row, start), at(scale, start), size, epsilon, at(out, row, start))


@kernel(parallel=True)
def add_rms_norm(inputs: Array, scale: Array, groups: int, epsilon: float, multiplier: float, out: Array) -> None:
    size = len(scale) // groups
    for row in prange(len(inputs)):
        for group in range(groups):
            start = group * size
            _add_normalized(at(inputs, row, start), at(scale, start), size, epsilon, multiplier, at(out, row, start))


@kernel(parallel=True)
def layer_norm(inputs: Array, scale: Array, bias: Array, epsilon: float, out: Array) -> None:
    for row in prange(len(inputs)):
        _standardize(at(inputs, row), at(scale, 0), at(bias, 0), len(scale), epsilon, at(out, row))


@helper
def _standardize(source: Pointer, scale: Pointer, bias: Pointer, size: int, epsilon: float, target: Pointer) -> None:
    sums, squares = splat(0.0), splat(0.0)
    for offset in range(0, size, LANES):
        sums = sums + load_before(source, offset, size, 0.0)
    mean = lane_sum(sums) / size
    for offset in range(0, size, LANES):
        centered = load_before(source, offset, size, mean) - mean
        squares = squares + centered * centered
    factor = 1.0 / np.sqrt(lane_sum(squares) / size + epsilon)
    for offset in range(0, size, LANES):
        scaled = (load_before(source, offset, size, 0.0) - mean) * factor * load_before(scale, offset, size, 0.0)
        store_before(target, offset, size, scaled + load_before(bias, offset, size, 0.0))


@helper
def normalize(source: Pointer, scale: Pointer, size: int, epsilon: float, target: Pointer) -> None:
    factor = 1.0 / np.sqrt(sum_of_squares(source, size) / size + epsilon)
    for offset in range(0, size, LANES):
        scaled = load_before(source, offset, size, 0.0) * factor * load_before(scale, offset, size, 0.0)
        store_before(target, offset, size, scaled)


@helper
def _add_normalized(
    source: Pointer, scale: Pointer, size: int, epsilon: float, multiplier: float, target: Pointer
) -> None:
    factor = 1.0 / np.sqrt(sum_of_squares(source, size) / size + epsilon)
    for offset in range(0, size, LANES):
        scaled = load_before(source, offset, size, 0.0) * factor * load_before(scale, offset, size, 0.0)
        store_before(target, offset, size, (load_before(target, offset, size, 0.0) + scaled) * multiplier)


@helper
def sum_of_squares(source: Pointer, size: int) -> float:
    squares = splat(0.0)
    for offset in range(0, size, LANES):
        values = load_before(source, offset, size, 0.0)
        squares = squares + values * values
    return lane_sum(squares)  # type: ignore[no-any-return]


@kernel(parallel=True)
def gate(values: Array, gates: Array, width: int, one_gate: bool, curve: Array, out: Array) -> None:
    for row in prange(len(values)):
        _gate_row(at(values, row), at(gates, row), width, one_gate, curve, at(out, row))


@helper
def _gate_row(values: Pointer, gates: Pointer, width: int, one_gate: bool, curve: Array, target: Pointer) -> None:
    first = splat(lane_max(load_before(gates, 0, 1, -np.inf)))
    for offset in range(0, width, LANES):
        own = first if one_gate else load_before(gates, offset, width, 0.0)
        store_before(target, offset, width, apply_gate(load_before(values, offset, width, 0.0), own, curve))


@kernel()
def take_rows(source: Array, rows: Array, width: int, factor: float, out: Array) -> None:
    for index in range(len(rows)):
        rescale(at(source, rows[index]), width, factor, at(out, index))


@helper
def rescale(source: Pointer, size: int, factor: float, target: Pointer) -> None:
    for offset in range(0, size, LANES):
        store_before(target, offset, size, load_before(source, offset, size, 0.0) * factor)


@helper
def convert(source: Pointer, start: int, size: int, target: Pointer) -> None:
    for offset in range(0, size, LANES):
        store_before(target, offset, size, load_before(source, start + offset, start + size, 0.0))
