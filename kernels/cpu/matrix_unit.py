"""The backend for CPUs with Intel's AMX, whose matrix unit is faster than vector code. It calls oneDNN."""

from typing import Any

import torch
from torch import Tensor

from ..batch import Masks
from ..quantized import Quantized
from ..reference import Kernels, activated
from ..specs import Activation, Weight
from .backend import CpuKernels
from .packing import Panels


class MatrixUnitKernels(CpuKernels):
    """CPU kernels that run unquantized linear layers on AMX. Their last bits vary with the batch, as oneDNN tiles
    it.
    """

    def __init__(self, threads: int) -> None:
        super().__init__(torch.bfloat16, threads)

    def pack(
        self, matrix: Tensor | Quantized, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Weight:
        if isinstance(matrix, Quantized):
            return super().pack(matrix, bias, activation)
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), None)
        return Weight(packed, bias, len(matrix) // (2 if activation and activation.gated else 1), activation)

    def pack_tied(self, matrix: Tensor) -> tuple[Any, Weight]:
        return Kernels.pack_tied(self, matrix)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        if isinstance(weight, Panels):
            super().linear(inputs, weight, out)
        else:
            out.copy_(activated(_product(inputs, weight), weight.activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        if isinstance(weight, Panels):
            super().add_linear(inputs, weight, out)
        else:
            out += _product(inputs, weight)

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        backend = CpuKernels if isinstance(weight, Panels) else Kernels
        backend.masked_linear(self, inputs, weight, masks, out, softcap)


def _product(inputs: Tensor, weight: Weight) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight.matrix, weight.bias, "none", [], "")
    return product
