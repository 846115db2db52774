"""Operations on whole rows."""

import numpy as np

from .jit import Array, helper, kernel
from .simd import LANES, Pointer, at, lane_sum, load_before, prange, splat, store_before


@kernel(parallel=True)
def rms_norm(inputs: Array, scale: Array, epsilon: float, out: Array) -> None:
    for row in prange(len(inputs)):
        normalize(at(inputs, row), scale, epsilon, at(out, row))


@helper
def normalize(source: Pointer, scale: Array, epsilon: float, target: Pointer) -> None:
    size, squares = len(scale), splat(0.0)
    for offset in range(0, size, LANES):
        values = load_before(source, offset, size, 0.0)
        squares = squares + values * values
    factor = 1.0 / np.sqrt(lane_sum(squares) / size + epsilon)
    for offset in range(0, size, LANES):
        scaled = load_before(source, offset, size, 0.0) * factor * load_before(at(scale, 0), offset, size, 0.0)
        store_before(target, offset, size, scaled)


@kernel()
def take_rows(source: Array, rows: Array, out: Array) -> None:
    for index in range(len(rows)):
        convert(at(source, rows[index]), 0, source.shape[1], at(out, index))


@helper
def convert(source: Pointer, start: int, size: int, target: Pointer) -> None:
    for offset in range(0, size, LANES):
        store_before(target, offset, size, load_before(source, start + offset, start + size, 0.0))
