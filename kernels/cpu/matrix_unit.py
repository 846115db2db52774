"""For CPUs with Intel's AMX, whose matrix unit outruns any vector code. oneDNN drives it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..batch import Masks
from ..reference import Kernels, activated
from ..specs import Activation, Routing, Weight
from .backend import CpuKernels


@dataclass(slots=True)
class _BlockedWeight(Weight):
    as_router: Weight | None = None
    """The same as panels, once it has served as a router."""


class MatrixUnitKernels(CpuKernels):
    """Only the dense linear layers differ. oneDNN picks its blocking by the batch, so their last bits depend on it."""

    def __init__(self, threads: int) -> None:
        super().__init__(torch.bfloat16, threads)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Weight:
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), None)
        return _BlockedWeight(packed, bias, len(matrix) // (2 if activation and activation.gated else 1), activation)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out.copy_(activated(_product(inputs, weight), weight.activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        out += _product(inputs, weight)

    def masked_linear(
        self, inputs: Tensor, weight: Weight, masks: Masks | Tensor | None, out: Tensor, softcap: float | None = None
    ) -> None:
        Kernels.masked_linear(self, inputs, weight, masks, out, softcap)

    def route(self, inputs: Tensor, router: Weight, routing: Routing) -> tuple[Tensor, Tensor]:
        """oneDNN would round the scores to bfloat16, in which experts tie."""
        assert isinstance(router, _BlockedWeight)
        if router.as_router is None:
            router.as_router = super().pack(router.matrix.to_dense(), router.bias)
        return super().route(inputs, router.as_router, routing)


def _product(inputs: Tensor, weight: Weight) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight.matrix, weight.bias, "none", [], "")
    return product
