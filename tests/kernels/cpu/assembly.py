"""Prints the int8 inner loop for the CPU that numba's variables name. It is compiled and never run."""

import numba

from rayform.kernels.cpu.simd import at
from rayform.kernels.cpu.tile import multiply_tile


@numba.njit("void(int64[::1], int64, uint8[::1], int64, float32[::1])")
def tile(rows, count, panel, depth, sums):
    multiply_tile(panel, at(rows, 0), count, at(panel, 0), depth, at(sums, 0), False, depth, count)


print(tile.inspect_asm(tile.signatures[0]))
