"""A matrix in its few bits, as every checkpoint format hands it to the kernels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["int8", "fp8", "int4", "mxfp4"]

_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight is (its code's value - zero) * scale. Each output has a zero and a scale for each group of inputs."""

    kind: Kind
    codes: Tensor
    """[outputs, inputs] of int8 or float8_e4m3fn. With four bits, [outputs, inputs / 2] of uint8, low nibble first."""
    scales: Tensor
    """[outputs, groups], in any floating type."""
    group: int
    """The inputs that share a scale: all of them, or a multiple of 16. The last group may have fewer."""
    zeros: Tensor | None = None
    """[outputs, groups] of uint8, only for int4. Without them, its zero is 8."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.kind in ("int4", "mxfp4") else 1)

    def __len__(self) -> int:
        return len(self.codes)

    def dequantize(self) -> Tensor:
        """[outputs, inputs], in float32."""
        groups = torch.arange(self.shape[1], device=self.codes.device) // self.group
        if self.kind in ("int8", "fp8"):
            values = self.codes.float()
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(1)
            if self.kind == "mxfp4":
                values = torch.tensor(_FP4_VALUES, device=nibbles.device)[nibbles.long()]
            else:
                values = nibbles.float() - (8 if self.zeros is None else self.zeros[:, groups])
        return values * self.scales.float()[:, groups]
