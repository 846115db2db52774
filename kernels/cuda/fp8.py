"""Dense layers on FP8 tensor cores. A kernel quantizes the activations to FP8, and torch's `scaled_mm` multiplies."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad, scaled_mm

from ..quantized import Quantized
from ..specs import Weight
from . import quantized
from .jit import cdiv, padded
from .tuning import Gpu, heads_at_once, row_warps

BLOCK = 128
"""The only block size for which cuBLAS supports blockwise scaling."""
ALIGNMENT = 4
"""cuBLAS reads the scales in columns of whole 16 bytes."""


@dataclass(slots=True, kw_only=True)
class Fp8Weight(Weight):
    """An FP8 weight with scales laid out for tensor cores. The dequantizing kernels can still read its matrix."""

    scales: Tensor
    """The weight's scales in float32, in the layout that `recipe` requires."""
    recipe: ScalingType


def for_tensor_cores(weight: Weight, gpu: Gpu) -> Weight:
    """Return an `Fp8Weight` if torch can multiply this weight in FP8 on this GPU, and otherwise the weight itself."""
    matrix = weight.matrix
    if not (isinstance(matrix, Quantized) and matrix.kind == "fp8") or any(size % 16 for size in matrix.shape):
        return weight
    (outputs, inputs), scales = matrix.shape, matrix.scales.float()
    if scales.shape[1] == 1 and gpu.capability >= 89:
        recipe, scales = ScalingType.RowWise, scales.flatten()[None]
    elif matrix.group != BLOCK or inputs % BLOCK or gpu.capability != 90:
        return weight
    elif outputs % BLOCK == 0 and (scales[::BLOCK, None] == scales.unflatten(0, (-1, BLOCK))).all():
        recipe, scales = ScalingType.BlockWise128x128, pad(scales[::BLOCK], (0, -scales.shape[1] % ALIGNMENT))
        scales = scales.flatten().view(scales.shape).T
    else:  # Loading has reordered or cut the rows of the checkpoint's blocks.
        recipe, scales = ScalingType.BlockWise1x128, scales.T.contiguous().T
    return Fp8Weight(matrix, weight.bias, weight.outputs, weight.activation, scales=scales, recipe=recipe)


def multiply(inputs: Tensor, weight: Fp8Weight) -> Tensor:
    """Quantize `inputs` to FP8 and multiply them by `weight`. The result includes the bias, but no activation."""
    assert isinstance(weight.matrix, Quantized)
    (tokens, size), by_row = inputs.shape, weight.recipe == ScalingType.RowWise
    rows, group = tokens + -tokens % ALIGNMENT, size if by_row else BLOCK
    codes = inputs.new_empty(rows, size, dtype=torch.float8_e4m3fn)
    scales, columns = inputs.new_empty(size // group, rows, dtype=torch.float32), padded(group)
    groups = heads_at_once(columns)
    quantized.round_to_fp8[rows, cdiv(len(scales), groups)](
        inputs, codes, scales, tokens, size, group, groups, columns, num_warps=row_warps(groups * columns)
    )
    scaling = (scales.view(rows, 1), ScalingType.RowWise) if by_row else (scales.T, ScalingType.BlockWise1x128)
    sums = scaled_mm(codes, weight.matrix.codes.T, *scaling, weight.scales, weight.recipe, output_dtype=inputs.dtype)
    return sums[:tokens] if weight.bias is None else sums[:tokens].add_(weight.bias)
