"""Quantized weights that are dequantized on the fly: a thread unpacks one panel at a time into its own buffer.

A stored panel has rows of 64 cells: those with the codes, then those with the groups' scales.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..quantized import Quantized
from .jit import Array, helper
from .simd import (
    LANES,
    Pointer,
    Vector,
    address_of,
    as_floats,
    as_words,
    at,
    load_words,
    maximum,
    splat,
    to_floats,
)
from .tile import COLUMNS, store_pair

KINDS = ("int8", "fp8", "int4", "mxfp4")
_INT8, _FP8, _INT4, _MXFP4 = range(len(KINDS))
PADDING = 8
"""How many weights the last cell of codes may extend past a matrix's inputs."""

Unpacking = tuple[int, int, int, int, Array] | None
"""How to unpack a matrix, or None if it is dense: its kind, the dense panel's depth, the rows of codes, the rows per
scale group, and the threads' buffers.
"""


def stored_cells(matrix: Quantized) -> tuple[Tensor, int, int]:
    """Pack a quantized matrix's codes and scales into 32-bit cells, as [outputs, cells].

    Also return how many cells of a row hold codes, and how many of those share a scale.
    """
    codes = _as_cells(matrix.codes.view(torch.uint8))
    scales = matrix.scales.float().contiguous().view(torch.int32)
    if matrix.kind == "mxfp4":
        scales = _as_cells((scales >> 23).to(torch.uint8))  # They are powers of two.
    elif matrix.kind == "int4":
        scales = scales & -16 | (8 if matrix.zeros is None else matrix.zeros.int())
    per_cell = 4 * matrix.shape[1] // matrix.codes.shape[1]
    return torch.cat([codes, scales], dim=1), codes.shape[1], -(-matrix.group // per_cell)


def _as_cells(bytes_: Tensor) -> Tensor:
    return functional.pad(bytes_, (0, -bytes_.shape[1] % 4)).contiguous().view(torch.int32)


@helper
def dense_depth(stored_depth: int, unpacking: Unpacking) -> int:
    return stored_depth if unpacking is None else unpacking[1]


@helper
def dense_panel(stored: Pointer, unpacking: Unpacking, thread: Any, held: Pointer) -> Pointer:
    """Return a panel in dense form, unpacking it into the thread's buffer unless `held` says that it is there."""
    if unpacking is None:
        return stored
    kind, _, rows, group_rows, rooms = unpacking
    room = at(rooms, thread)
    if held[0] != address_of(stored):
        held[0] = address_of(stored)
        # Each call is compiled for its constants.
        if kind == _INT8:
            _unpack(stored, rows, group_rows, room, _INT8, 8)
        elif kind == _FP8:
            _unpack(stored, rows, group_rows, room, _FP8, 8)
        elif kind == _INT4:
            _unpack(stored, rows, group_rows, room, _INT4, 4)
        else:
            _unpack(stored, rows, group_rows, room, _MXFP4, 4)
    return room


@helper
def _unpack(stored: Pointer, rows: int, group_rows: int, room: Pointer, kind: int, bits: int) -> None:
    pairs = 16 // bits
    for group in range(-(-rows // group_rows)):
        for row in range(group * group_rows, min((group + 1) * group_rows, rows)):
            for column in range(0, COLUMNS, LANES):
                scales, zeros = _scales(stored, rows, group, column, kind)
                cells = load_words(stored, row * COLUMNS + column)
                for pair in range(pairs):
                    even = (_value(cells >> 2 * pair * bits, kind) - zeros) * scales
                    odd = (_value(cells >> (2 * pair + 1) * bits, kind) - zeros) * scales
                    store_pair(room, row * pairs + pair, column, even, odd)


@helper
def _scales(stored: Pointer, rows: int, group: int, column: int, kind: int) -> tuple[Vector, Vector]:
    """Load a group's scales and zero points. MXFP4 has four exponents per cell; int4's zero is its scale's low 4
    bits.
    """
    if kind == _MXFP4:
        cells = load_words(stored, (rows + (group >> 2)) * COLUMNS + column)
        return as_floats((cells >> 8 * (group & 3) & 255) << 23), splat(0.0)
    cells = load_words(stored, (rows + group) * COLUMNS + column)
    if kind == _INT4:
        return as_floats(cells & -16), to_floats(cells & 15)
    return as_floats(cells), splat(0.0)


@helper
def _value(cells: Vector, kind: int) -> Vector:
    """Decode the quantized code in each cell's lowest bits as a float."""
    if kind == _INT8:
        return to_floats(cells << 24) * 2.0**-24
    if kind == _INT4:
        return to_floats(cells & 15)
    return _small_float(cells, 4, 3) if kind == _FP8 else _small_float(cells, 2, 1)


@helper
def _small_float(cells: Vector, exponent_bits: int, fraction_bits: int) -> Vector:
    size_bits, bias = exponent_bits + fraction_bits, (1 << exponent_bits - 1) - 1
    normal = as_floats(((cells & (1 << size_bits) - 1) << 23 - fraction_bits) + (127 - bias << 23))
    # Where the exponent is 0, there is no leading one, and just there the second term is the smaller.
    negated = maximum(0.0 - normal, 2.0 / (1 << bias) - normal * 2.0)
    return as_floats(as_words(negated) & 0x7FFFFFFF ^ (cells >> size_bits) << 31)
