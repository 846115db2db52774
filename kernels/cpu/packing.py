"""Packs weights into the panels that `multiply_tile` takes, or into quantized panels that are unpacked for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..quantized import Quantized
from ..specs import Activation, Weight
from .activations import curve_of
from .arrays import array_of
from .integers import GROUP, limits_of
from .jit import Array
from .linear import ACTIVATE, GATE, WRITE
from .simd import LANES
from .tile import COLUMNS
from .unpacking import KINDS, PADDING, Unpacking, stored_cells


@dataclass(slots=True, kw_only=True)
class Panels(Weight):
    """A weight matrix packed into panels of 64 columns, or a stack of such matrices along an extra leading axis."""

    cells: Array
    """The packed weights, as [panels, depth, 64 cells]."""
    offsets: Array
    """Each column's bias, and the scale applied to its sum before the bias, as [panels, 2, 64] in float32."""
    mode: int
    curve: Array
    unpacking: Unpacking = None
    limits: Array | None = None
    """The `limits` argument of `quantize_rows` if the inputs are quantized to int8, else None."""

    def rows(self, rows: Array) -> Array:
        """Return the given rows of an unquantized matrix, in the type in which it is stored."""
        cells = self.cells.view(np.int32)[rows // COLUMNS, :, rows % COLUMNS]
        return np.ascontiguousarray(cells).view(self.cells.dtype)


@dataclass(slots=True)
class _Rows:
    """A matrix as 32-bit cells with one row per output, before it is cut into panels."""

    cells: Tensor
    scales: Tensor | None = None
    limits: Tensor | None = None
    layout: tuple[int, int, int] | None = None
    """For a matrix that must be unpacked: its kind, the number of cells with codes, and the cells per scale."""


class Packer:
    def __init__(self, dtype: torch.dtype, threads: int, allocate: Callable[[tuple[int, ...], torch.dtype], Tensor]):
        self._dtype, self._threads, self._allocate = dtype, threads, allocate
        self._rooms: dict[int, Array] = {}

    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None, activation: Activation | None = None) -> Panels:
        """Pack a matrix. A dense one stays in its type, which is one that `Kernels.weight_dtype` returns."""
        return self._pack([matrix], (), bias, activation)

    def pack_stack(
        self, matrices: Tensor | Sequence[Quantized], biases: Tensor | None, activation: Activation | None = None
    ) -> Panels:
        return self._pack(list(matrices), (len(matrices),), biases, activation)

    def _pack(
        self,
        matrices: Sequence[Tensor | Quantized],
        stacked: tuple[int, ...],
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Panels:
        outputs, inputs = matrices[0].shape
        dtype = matrices[0].dtype if isinstance(matrices[0], Tensor) else self._dtype
        if inputs % 2 and self._dtype == torch.bfloat16:
            raise ValueError(f"a layer has an odd number of inputs, {inputs}; use dtype float32")
        halves, count = 2 if activation and activation.gated else 1, -(-outputs // COLUMNS)
        offsets, limits = torch.zeros(len(matrices), count, 2, COLUMNS), []
        offsets[:, :, 1] = 1
        for index, matrix in enumerate(matrices):
            rows = self._rows(matrix)
            if index == 0:
                cells = self._allocate((len(matrices), count, rows.cells.shape[1], COLUMNS), torch.int32)
            cells[index] = _in_panels(rows.cells, halves).transpose(1, 2)
            if dtype == torch.float16:
                pairs = cells[index].view(dtype).view(-1, LANES, 2)
                pairs.view(-1, 2, LANES).copy_(pairs.transpose(1, 2).clone())
            for place, values in enumerate([None if bias is None else bias.view(-1, outputs)[index], rows.scales]):
                if values is not None:
                    offsets[index, :, place] = _in_panels(values[:, None], halves)[..., 0]
            limits += [] if rows.limits is None else [rows.limits]
        cell_type = torch.uint8 if limits else torch.int16 if dtype == torch.float16 else dtype  # numba has no float16.
        panels = cells.view(*stacked, *cells.shape[1:]).view(cell_type)
        offsets, function = offsets.view(*stacked, *offsets.shape[1:]), activation or Activation()
        return Panels(
            panels,
            offsets,
            outputs // halves,
            activation,
            cells=array_of(panels),
            offsets=array_of(offsets),
            mode=WRITE if activation is None else GATE if activation.gated else ACTIVATE,
            curve=curve_of(function.function, function.alpha, function.limit),
            unpacking=self._unpacking(*rows.layout, inputs) if rows.layout else None,
            limits=array_of(torch.stack(limits).amax(0)) if limits else None,
        )

    def _rows(self, matrix: Tensor | Quantized) -> _Rows:
        if isinstance(matrix, Tensor):
            return _Rows(matrix.contiguous().view(torch.int32))
        if matrix.kind == "int8" and matrix.scales.shape[1] == 1:
            codes = functional.pad(matrix.codes, (0, -matrix.shape[1] % GROUP)).contiguous()
            return _Rows((codes.view(torch.uint8) ^ 128).view(torch.int32), matrix.scales[:, 0], limits_of(codes))
        cells, codes_end, group = stored_cells(matrix)
        return _Rows(cells, layout=(KINDS.index(matrix.kind), codes_end, group))

    def _unpacking(self, kind: int, codes_end: int, group: int, inputs: int) -> Unpacking:
        """Describe how to unpack a quantized matrix. Matrices with equally many inputs share their scratch buffers."""
        if inputs not in self._rooms:
            self._rooms[inputs] = array_of(self._allocate((self._threads, inputs + PADDING, COLUMNS), self._dtype))
        return kind, inputs * self._dtype.itemsize // 4, codes_end, group, self._rooms[inputs]


def _in_panels(rows: Tensor, halves: int) -> Tensor:
    """Split a matrix's rows into zero-padded panels, as [panels, 64, row]. If gated, each has 32 from either half."""
    parts, width = rows.reshape(halves, -1, rows.shape[1]), COLUMNS // halves
    if missing := -parts.shape[1] % width:
        parts = functional.pad(parts, (0, 0, 0, missing))
    return parts.reshape(halves, -1, width, parts.shape[2]).transpose(0, 1).flatten(1, 2)
