"""A linear layer on its way from a checkpoint to the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....kernels.reference import Kernels
from ....kernels.specs import Activation, Weight


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def rows(self, rows: range | Tensor) -> "Matrix":
        index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        return Matrix(self.weight[index], None if self.bias is None else self.bias[index])

    def columns(self, columns: range) -> "Matrix":
        """The results of the parts are summed, so only the first part has the bias."""
        return Matrix(self.weight[:, columns.start : columns.stop], None if columns.start else self.bias)

    def halves(self) -> tuple["Matrix", "Matrix"]:
        return self.rows(range(len(self) // 2)), self.rows(range(len(self) // 2, len(self)))

    @staticmethod
    def stack(parts: Sequence["Matrix"]) -> "Matrix":
        """One with the rows of them all."""
        biases = [part.weight.new_zeros(len(part)) if part.bias is None else part.bias for part in parts]
        has_bias = any(part.bias is not None for part in parts)
        return Matrix(torch.cat([part.weight for part in parts]), torch.cat(biases) if has_bias else None)

    def pack(self, kernels: Kernels, activation: Activation | None = None) -> Weight:
        bias = None if self.bias is None else placed(self.bias, kernels)
        return kernels.pack(placed(self.weight, kernels), bias, activation)

    def pack_router(self, kernels: Kernels) -> Any:
        """Some checkpoints keep their routers in float32."""
        dtype = torch.float32 if self.weight.dtype == torch.float32 else kernels.dtype
        return kernels.pack_router(
            placed(self.weight, kernels, dtype), None if self.bias is None else placed(self.bias, kernels)
        )


def pack_experts(experts: Sequence[Matrix], kernels: Kernels, activation: Activation | None = None) -> Any:
    weights = torch.empty(len(experts), *experts[0].weight.shape, dtype=kernels.dtype, device=kernels.device)
    for target, expert in zip(weights, experts, strict=True):
        target.copy_(expert.weight)
    biases = [placed(expert.bias, kernels) for expert in experts if expert.bias is not None]
    return kernels.pack_experts(weights, torch.stack(biases) if biases else None, activation)


def placed(tensor: Tensor, kernels: Kernels, dtype: torch.dtype | None = None) -> Tensor:
    """A copy, since a view would keep all of its checkpoint's file in memory."""
    return tensor.to(kernels.device, dtype or kernels.dtype, copy=True, memory_format=torch.contiguous_format)
