"""For CPUs with Intel's AMX, whose matrix unit outruns any vector code. oneDNN drives it."""

import torch
from torch import Tensor

from ..batch import Masks
from ..reference import Kernels, activated
from ..specs import Activation, Weight
from .backend import CpuKernels


class MatrixUnitKernels(CpuKernels):
    """Only the dense linear layers differ. oneDNN picks its blocking by the batch, so their last bits depend on it."""

    def __init__(self, threads: int) -> None:
        super().__init__(torch.bfloat16, threads)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Weight:
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), None)
        return Weight(packed, bias, len(matrix) // (2 if activation and activation.gated else 1), activation)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(activated(_product(inputs, weight), weight.activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += _product(inputs, weight)

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        Kernels.masked_linear(self, inputs, weight, masks, out, softcap)


def _product(inputs: Tensor, weight: Weight) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight.matrix, weight.bias, "none", [], "")
    return product
