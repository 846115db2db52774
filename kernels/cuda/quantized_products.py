"""Launches the kernels for quantized matrices."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized import Kind, Quantized
from ..specs import Weight
from . import quantized, tuning
from .jit import cdiv, padded
from .tuner import Launch
from .tuning import COLUMNS, Gpu, Tile


class Layout(NamedTuple):
    """A quantized matrix's format and shape, passed to the kernels as a compile-time constant."""

    kind: Kind
    height: int
    inputs: int
    group: int
    span: int
    """The most inputs of a tile that are sure to share a scale."""


def by_group(matrix: Quantized) -> Quantized:
    """Return the same matrix, with the scales and zeros of neighbouring outputs side by side in memory."""
    zeros = None if matrix.zeros is None else matrix.zeros.T.contiguous().T
    return replace(matrix, scales=matrix.scales.T.contiguous().T, zeros=zeros)


def is_fused(weight: Weight, tokens: int) -> bool:
    """Return whether `weight` is quantized and should be dequantized inside the product's kernel.

    With many tokens it should not, since each tile would be dequantized many times over.
    """
    return isinstance(weight.matrix, Quantized) and tokens <= tuning.MOST_FUSED_TOKENS


def dense(matrix: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    """Return `matrix` as a plain tensor, dequantizing it into a temporary copy if it is quantized."""
    if isinstance(matrix, Tensor):
        return matrix
    out, tile = matrix.codes.new_empty(matrix.shape, dtype=dtype), tuning.EXPANSION_TILE
    quantized.expand[cdiv(out.shape[1], tile.depth), cdiv(len(out), tile.columns)](
        *(*_tensors(matrix), out, _layout(matrix, tile), tile.columns, tile.depth), num_warps=tile.warps
    )
    return out


def multiply(gpu: Gpu, inputs: Tensor, weight: Weight, out: Tensor, *, add: bool = False) -> None:
    """Multiply `inputs` by a quantized weight, and write the result to `out`, or add it if `add` is set.

    A product with too few tiles to fill the GPU is also split along its inputs (split-K).
    """
    _tuned(gpu, inputs, weight, len(inputs), partial(_multiply, gpu, inputs, weight, out, add), out)


def _multiply(gpu: Gpu, inputs: Tensor, weight: Weight, out: Tensor, add: bool, tile: Tile) -> None:
    tokens, activation = len(inputs), weight.activation
    grid = cdiv(tokens, tile.rows), cdiv(weight.outputs, tile.columns)
    count = 1 if activation else tuning.product_parts(gpu, grid[0] * grid[1], inputs.shape[1] // tile.depth)
    if count == 1:
        _launch(grid, tile, inputs, weight, out, add=add)
        return
    parts = out.new_empty(count * tokens, weight.outputs, dtype=torch.float32)
    _launch((*grid, count), tile, inputs, replace(weight, bias=None), parts)
    quantized.add_parts[tokens, cdiv(weight.outputs, COLUMNS)](
        parts, weight.bias, out, count, weight.outputs, add, COLUMNS
    )


def multiply_experts(
    gpu: Gpu, inputs: Tensor, shares: Tensor | None, weight: Weight, pairs: Tensor, starts: Tensor, out: Tensor
) -> None:
    """Multiply each (token, expert) pair's input by the expert's quantized matrix, like `experts.multiply`.

    `inputs` has a row for each token, or for each pair.
    """
    count = len(starts) - 1

    def launch(tile: Tile) -> None:
        grid = cdiv(weight.outputs, tile.columns), len(pairs) // tile.rows + min(count, len(pairs))
        _launch(grid, tile, inputs, weight, out, shares=shares, pairs=pairs, starts=starts)

    _tuned(gpu, inputs, weight, len(pairs) / count, launch, out)


def _tuned(gpu: Gpu, inputs: Tensor, weight: Weight, tokens: float, launch: Launch, out: Tensor) -> None:
    matrix, activation = weight.matrix, weight.activation
    assert isinstance(matrix, Quantized)
    scheme = matrix.kind, matrix.group, matrix.zeros is None
    shape = scheme, matrix.shape, inputs.dtype, activation, tuning.size_class(tokens)
    default = tuning.quantized_tile(gpu, inputs.dtype, tokens, gated=bool(activation and activation.gated))
    gpu.tuner.launch(shape, default, launch, (out,))


def _launch(
    grid: tuple[int, ...],
    tile: Tile,
    inputs: Tensor,
    weight: Weight,
    out: Tensor,
    *,
    add: bool = False,
    shares: Tensor | None = None,
    pairs: Tensor | None = None,
    starts: Tensor | None = None,
) -> None:
    matrix, activation = weight.matrix, weight.activation
    assert isinstance(matrix, Quantized)
    experts, pairs_per_input = (1, 1) if starts is None else (len(starts) - 1, len(out) // len(inputs))
    function: tuple[Any, ...] = (False, None, 0, 0)
    if activation:
        function = activation.gated, activation.function, float(activation.alpha), float(activation.limit)
    quantized.multiply_quantized[grid](
        *(inputs, shares, *_tensors(matrix), weight.bias, pairs, starts, out, len(inputs), _layout(matrix, tile)),
        *(experts, weight.outputs, pairs_per_input, add, *function, padded(experts)),
        *(tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tuning.MOST_REGISTERS,
    )


def _tensors(matrix: Quantized) -> tuple[Tensor, Tensor, Tensor | None]:
    return matrix.codes.view(torch.uint8), matrix.scales, matrix.zeros


def _layout(matrix: Quantized, tile: Tile) -> Layout:
    span = tile.depth if matrix.scales.shape[1] == 1 else min(matrix.group & -matrix.group, tile.depth)
    return Layout(matrix.kind, *matrix.shape, matrix.group, span)
