"""AWQ's GEMM layout: four-bit weights with a zero point and a scale for each group, stored as [inputs, outputs]."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from .....kernels.quantized import Quantized, Scheme
from .format import QuantizedFormat, Shape, Stored, checked_group, group_of, nibbles_of, parse, require
from .names import Modules

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


class Awq(QuantizedFormat):
    def __init__(self, described: dict[str, Any]) -> None:
        older = {
            new: described[old] for old, new in (("w_bit", "bits"), ("q_group_size", "group_size")) if old in described
        }
        settings = parse(older | described, _Settings)
        require("bits", settings.bits, 4)
        require("zero_point", settings.zero_point, True)
        require("version", settings.version.lower(), "gemm")
        require("format", settings.format.lower(), "gemm")
        if settings.backend == "llm-awq":  # Other backends differ only in their kernel.
            require("backend", settings.backend, "autoawq")
        self.schemes = [Scheme("int4", checked_group("group_size", settings.group_size), has_zeros=True)]
        self._dense = Modules(["lm_head", *(settings.modules_to_not_convert or ())])

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        if stored.find(stored.sibling("qweight")) is None:
            return None
        outputs, inputs = shape
        pairs = stored.require(stored.sibling("qweight"), torch.int32, (inputs, outputs // 8)).view(torch.uint8)
        count = len(stored.require(stored.sibling("scales")))
        group = group_of(stored.sibling("scales"), count, inputs, [self.schemes[0].group])
        scales = stored.require(stored.sibling("scales"), shape=(count, outputs))
        zeros = nibbles_of(stored.require(stored.sibling("qzeros"), torch.int32, (count, outputs // 8)))
        # A stored byte holds two outputs of one input. Repack it to hold two inputs of one output.
        even, odd = pairs[0::2], pairs[1::2]
        codes = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=-1).flatten(1)
        return Quantized("int4", _by_output(codes), scales.T, group, _by_output(zeros))

    def expected(self, module: str) -> Scheme | None:
        return None if module in self._dense else self.schemes[0]


def _by_output(values: Tensor) -> Tensor:
    return values.T.contiguous().view(-1, 8, len(values))[:, _PLACES].flatten(0, 1)
