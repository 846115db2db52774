"""Weights as the panels that `multiply_tile` takes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..specs import Activation, Weight
from .activations import curve_of
from .arrays import array_of
from .jit import Array
from .linear import ACTIVATE, GATE, WRITE
from .tile import COLUMNS


@dataclass(slots=True, kw_only=True)
class Panels(Weight):
    """One matrix, or a stack of them along one more axis in front."""

    cells: Array
    """[panels, depth, 64 cells]"""
    offsets: Array
    """The bias, as [panels, 64] in float32."""
    mode: int
    curve: Array


def pack_panels(
    matrix: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
) -> Panels:
    *stacked, outputs, inputs = matrix.shape
    if inputs % 2 and matrix.dtype == torch.bfloat16:
        raise ValueError(f"a layer has an odd number of inputs, {inputs}; use dtype float32")
    halves = 2 if activation and activation.gated else 1
    count, depth = -(-outputs // COLUMNS), inputs * matrix.itemsize // 4
    cells = allocate((*stacked, count, depth, COLUMNS), torch.int32)
    for source, target in zip(matrix if stacked else [matrix], cells.view(-1, count, depth, COLUMNS), strict=True):
        target.copy_(_in_panels(source.contiguous().view(torch.int32), halves).transpose(1, 2))
    offsets = torch.zeros(*stacked, count, COLUMNS)
    if bias is not None:
        offsets.copy_(_in_panels(bias.reshape(-1, outputs).T, halves).permute(2, 0, 1).reshape(offsets.shape))
    panels, function = cells.view(matrix.dtype), activation or Activation()
    return Panels(
        panels,
        offsets,
        outputs // halves,
        activation,
        cells=array_of(panels),
        offsets=array_of(offsets),
        mode=WRITE if activation is None else GATE if activation.gated else ACTIVATE,
        curve=curve_of(function.function, function.alpha, function.limit),
    )


def _in_panels(rows: Tensor, halves: int) -> Tensor:
    """[panels, 64, a row]. Of a gated matrix, a panel has 32 rows from each half."""
    parts, width = rows.reshape(halves, -1, rows.shape[1]), COLUMNS // halves
    if missing := -parts.shape[1] % width:
        parts = functional.pad(parts, (0, 0, 0, missing))
    return parts.reshape(halves, -1, width, parts.shape[2]).transpose(0, 1).flatten(1, 2)
