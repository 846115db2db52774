"""A linear layer's weights between the checkpoint and the kernels: slicing, stacking, quantizing and packing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....kernels.quantized import SMALLEST_GROUP, Kind, Quantized, Scheme
from ....kernels.reference import Kernels
from ....kernels.specs import Activation, Weight
from ....params.errors import InputError
from .lora.slots import Origin
from .tensor_parallel import TensorParallel


@dataclass(frozen=True)
class Matrix:
    weight: Tensor | Quantized
    """[outputs, inputs]"""
    bias: Tensor | None = None
    quantize_to: Kind | None = None
    """The type to which a dense weight is quantized when it is packed, or None to keep it dense."""
    origin: Origin | None = None
    """The transformers modules that the rows come from. Set only in a model with LoRA slots."""
    peaks: Tensor | None = None
    """[outputs, 1]: each whole row's largest magnitude, so that ranks quantize their columns as one rank would."""

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def scheme(self) -> Scheme | None:
        """The quantization scheme in which the weight was stored, or None if it is dense."""
        return None if isinstance(self.weight, Tensor) else self.weight.scheme

    def share_of_inputs(self, ranks: TensorParallel) -> range:
        """Return this rank's range of input columns, for a layer that can be split anywhere.

        It splits at quantization groups where it can, since a cut inside a group takes more scales.
        """
        if self.scheme is None:
            return ranks.share_of_values(self.inputs)
        steps = (self.scheme.group or SMALLEST_GROUP, SMALLEST_GROUP)
        step = next((step for step in steps if self.inputs >= step * ranks.size), 2)
        own = ranks.share(-(-self.inputs // step), step)
        return range(own.start, min(own.stop, self.inputs))

    def dense(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight.dequantize()

    def rows(self, rows: range | Tensor) -> "Matrix":
        index = slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        bias, peaks = (None if each is None else each[index] for each in (self.bias, self.peaks))
        origin = self.origin and self.origin.rows(index)
        return replace(self, weight=self.weight[index], bias=bias, origin=origin, peaks=peaks)

    def columns(self, columns: range) -> "Matrix":
        """Return a slice of the input columns. The slices' results are summed, so only the first keeps the bias."""
        weight, start, stop = self.weight, columns.start, columns.stop
        own = weight[:, start:stop] if isinstance(weight, Tensor) else weight.columns(start, stop)
        origin = self.origin and self.origin.columns(start, stop)
        is_cut = self.quantize_to and len(columns) < self.inputs
        peaks = weight.abs().amax(1, keepdim=True) if is_cut and isinstance(weight, Tensor) else None
        return replace(self, weight=own, bias=None if start else self.bias, origin=origin, peaks=peaks)

    def halves(self) -> tuple["Matrix", "Matrix"]:
        return self.rows(range(len(self) // 2)), self.rows(range(len(self) // 2, len(self)))

    @staticmethod
    def stack(parts: Sequence["Matrix"]) -> "Matrix":
        """Concatenate matrices along their output rows."""
        _require_alike(parts)
        bias = next((part.bias for part in parts if part.bias is not None), None)
        if bias is not None:
            bias = torch.cat([bias.new_zeros(len(part)) if part.bias is None else part.bias for part in parts])
        weights: list[Any] = [part.weight for part in parts]
        weight = torch.cat(weights) if isinstance(weights[0], Tensor) else Quantized.cat(weights)
        return Matrix(
            weight, bias, parts[0].quantize_to, parts[0].origin and Origin.stack([part.origin for part in parts])
        )

    def pack(self, kernels: Kernels, activation: Activation | None = None) -> Weight:
        if self.origin:
            return self.origin.slots.adapt(replace(self, origin=None).pack(kernels), self.origin, activation)
        bias = None if self.bias is None else placed(self.bias, kernels)
        return kernels.pack(self._placed(kernels), bias, activation)

    def pack_router(self, kernels: Kernels) -> Any:
        """Pack the matrix as an expert router.

        It is never quantized, and stays in float32 if stored so, since less precision would choose other experts.
        """
        weight = self.dense()
        dtype = torch.float32 if weight.dtype == torch.float32 else kernels.dtype
        return kernels.pack_router(
            placed(weight, kernels, dtype), None if self.bias is None else placed(self.bias, kernels)
        )

    def _placed(self, kernels: Kernels) -> Tensor | Quantized:
        weight = self.weight
        if isinstance(weight, Quantized):
            return weight.map(lambda tensor: placed(tensor, kernels, tensor.dtype))
        if self.quantize_to:
            return Quantized.round(weight, self.quantize_to, kernels.device, self.peaks)
        return placed(weight, kernels, kernels.weight_dtype(weight))


def pack_experts(experts: Sequence[Matrix], kernels: Kernels, activation: Activation | None = None) -> Any:
    _require_alike(experts)
    weights: Any
    if isinstance(experts[0].weight, Quantized) or experts[0].quantize_to:
        weights = [expert._placed(kernels) for expert in experts]
    else:
        dtype = functools.reduce(torch.promote_types, (kernels.weight_dtype(expert.dense()) for expert in experts))
        weights = torch.empty(len(experts), *experts[0].weight.shape, dtype=dtype, device=kernels.device)
        for target, expert in zip(weights, experts, strict=True):
            target.copy_(expert.weight)
    biases = [placed(expert.bias, kernels) for expert in experts if expert.bias is not None]
    return kernels.pack_experts(weights, torch.stack(biases) if biases else None, activation)


def _require_alike(parts: Sequence[Matrix]) -> None:
    if len(schemes := {str(part.scheme or "dense") for part in parts}) > 1:
        raise InputError(
            f"the experts of a layer must be quantized alike, and they are {' and '.join(sorted(schemes))}"
        )


def placed(tensor: Tensor, kernels: Kernels, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a tensor to the kernels' device and dtype. A view would keep its whole checkpoint file in memory."""
    return tensor.to(kernels.device, dtype or kernels.dtype, copy=True, memory_format=torch.contiguous_format)
