"""Prints an inner loop for the CPU that numba's variables name. It is compiled and never run.

The arguments are numba's types for the rows and for the panel.
"""

import sys

import numba

from rayform.kernels.cpu.simd import at
from rayform.kernels.cpu.tile import multiply_tile


@numba.njit("void({}[::1], int64[::1], int64, {}[::1], int64, float32[::1])".format(*sys.argv[1:]))
def tile(like, rows, count, panel, depth, sums):
    multiply_tile(like, at(rows, 0), count, at(panel, 0), depth, at(sums, 0), False, depth, count)


print(tile.inspect_asm(tile.signatures[0]))
