"""Quantized weight matrices, in the one form to which every checkpoint format is converted for the kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["int8", "fp8", "int4", "mxfp4"]

SMALLEST_GROUP = 16
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_LARGEST_CODES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
_DEVIATIONS = {"int8": 74, "fp8": 100, "int4": 5, "mxfp4": 3}
"""The approximate standard deviation of each kind's code values, for scaling random weights."""
_VALUES_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
"""How many values are quantized at a time, so that their float32 copy fits a CPU's cache or little GPU memory."""


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a matrix is quantized. Matrices of one scheme can be stacked, and run on the same kernel."""

    kind: Kind
    group: int | None = None
    """The number of inputs that share a scale, or None if each row has one scale."""
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return 8 if self.kind in _LARGEST_CODES else 4

    def __str__(self) -> str:
        return f"{self.kind} in groups of {self.group}" if self.group else f"{self.kind} with a scale for each row"


@dataclass(frozen=True, slots=True)
class Quantized:
    """A quantized matrix. Each weight is (code value - zero) * scale, with a zero and scale per row and group."""

    kind: Kind
    codes: Tensor
    """[outputs, inputs] of int8 or float8_e4m3fn. With four bits, [outputs, inputs / 2] of uint8, low nibble first."""
    scales: Tensor
    """[outputs, groups], in any floating type."""
    group: int
    """The number of inputs that share a scale: all of them, or a multiple of 16. The last group may have fewer."""
    zeros: Tensor | None = None
    """The zero points, as [outputs, groups] of uint8, only for int4. If None, int4's zero point is 8."""

    @classmethod
    def round(cls, matrix: Tensor, kind: Kind, device: torch.device, peaks: Tensor | None = None) -> "Quantized":
        """Quantize a matrix to int8 or fp8 by rounding, scaling each row by its largest magnitude or by `peaks`."""
        dtype, largest = _LARGEST_CODES[kind]
        codes, scales = (
            torch.empty(matrix.shape, dtype=dtype, device=device),
            torch.empty(len(matrix), 1, device=device),
        )
        step = max(1, _VALUES_AT_ONCE.get(device.type, matrix.numel()) // matrix.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
            values = matrix[rows].to(device).to(torch.float32, copy=True)
            scales[rows] = values.abs().amax(1, keepdim=True) if peaks is None else peaks[rows]
            values /= scales[rows].clamp_(min=1e-20).div_(largest)
            codes[rows].copy_(values if dtype.is_floating_point else values.round_())
        return cls(kind, codes, scales, matrix.shape[1])

    @classmethod
    def random(
        cls, scheme: Scheme, shape: tuple[int, int], deviation: float, generator: torch.Generator
    ) -> "Quantized":
        """Return a random quantized matrix with no NaN codes, whose weights have about the standard `deviation`."""
        (outputs, inputs), device = shape, generator.device
        group = min(scheme.group or inputs, inputs)
        groups = outputs, -(-inputs // group)

        def below(limit: int, *size: int) -> Tensor:
            return torch.randint(limit, size, generator=generator, dtype=torch.uint8, device=device)

        codes = below(256, outputs, inputs * scheme.bits // 8)
        if scheme.kind == "fp8":
            codes.masked_fill_(codes & 127 == 127, 0)
        codes = codes.view(_LARGEST_CODES[scheme.kind][0]) if scheme.bits == 8 else codes
        scales = (0.5 + torch.rand(groups, generator=generator, device=device)) * (deviation / _DEVIATIONS[scheme.kind])
        if scheme.bits == 4:
            scales = scales.log2().round().exp2().bfloat16() if scheme.kind == "mxfp4" else scales.half()
        return cls(scheme.kind, codes, scales, group, below(16, *groups) if scheme.has_zeros else None)

    @classmethod
    def cat(cls, parts: Sequence["Quantized"]) -> "Quantized":
        """Concatenate the rows of matrices that have the same quantization scheme."""
        first = parts[0]
        codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(first.codes.dtype)
        zeros = [part.zeros for part in parts if part.zeros is not None]
        scales = torch.cat([part.scales for part in parts])
        return replace(first, codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (1 if self.kind in _LARGEST_CODES else 2)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.kind, self.group if self.scales.shape[1] > 1 else None, self.zeros is not None)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self.map(lambda tensor: tensor[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Apply `change` to the codes, scales and zeros. Codes pass as bytes, since torch has few float8 operations."""
        codes = change(self.codes.view(torch.uint8)).view(self.codes.dtype)
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=codes, scales=change(self.scales), zeros=zeros)

    def columns(self, start: int, stop: int) -> "Quantized":
        """Return the input columns from `start` to `stop`. Cutting a group makes smaller groups with the same scale."""
        is_within_one = start // self.group == (stop - 1) // self.group
        group, per_byte = stop - start if is_within_one else math.gcd(self.group, start), 8 // self.scheme.bits
        if start % per_byte or stop % per_byte or (group % SMALLEST_GROUP and not is_within_one):
            raise ValueError(f"a matrix of {self.scheme} cannot be split at input {start}; lower tensor_parallel_size")
        groups = torch.arange(start, stop, group, device=self.scales.device) // self.group
        codes, zeros = self.codes[:, start // per_byte : stop // per_byte], self.zeros
        return Quantized(self.kind, codes, self.scales[:, groups], group, None if zeros is None else zeros[:, groups])

    def dequantize(self) -> Tensor:
        """Return the weights as an [outputs, inputs] float32 matrix."""
        groups = torch.arange(self.shape[1], device=self.codes.device) // self.group
        if self.kind in _LARGEST_CODES:
            values = self.codes.float()
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(1)
            if self.kind == "mxfp4":
                values = torch.tensor(_FP4_VALUES, device=nibbles.device)[nibbles.long()]
            else:
                values = nibbles.float() - (8 if self.zeros is None else self.zeros[:, groups])
        return values * (self.scales if self.scales.shape[1] == 1 else self.scales[:, groups]).float()
