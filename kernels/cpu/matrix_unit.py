"""For CPUs with Intel's AMX, whose matrix unit outruns any vector code. oneDNN drives it."""

import torch
from torch import Tensor
from torch.nn import functional

from ..batch import Masks
from ..reference import Kernels, Weight
from .backend import CpuKernels


class MatrixUnitKernels(CpuKernels):
    """Only the linear layers differ. oneDNN picks its blocking by the batch, so their last bits depend on it."""

    def __init__(self, threads: int) -> None:
        super().__init__(torch.bfloat16, threads)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Weight:
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), None)
        return Weight(packed, bias, len(matrix) // 2 if gated else len(matrix))

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(_product(inputs, weight))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += _product(inputs, weight)

    def gated_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        gate, values = _product(inputs, weight).chunk(2, dim=-1)
        torch.mul(functional.silu(gate), values, out=out)

    def masked_linear(self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor) -> None:
        Kernels.masked_linear(self, inputs, weight, masks, out)


def _product(inputs: Tensor, weight: Weight) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight.matrix, weight.bias, "none", [], "")
    return product
