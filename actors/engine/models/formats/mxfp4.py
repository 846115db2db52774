"""MXFP4, the format of gpt-oss's experts: four-bit floats, with a power-of-two scale for each 32 inputs."""

from typing import Any

import torch

from .....kernels.quantized import Quantized, Scheme
from .eight_bits import powers_of_two
from .format import QuantizedFormat, Shape, Stored

_GROUP = 32


class Mxfp4(QuantizedFormat):
    def __init__(self, described: dict[str, Any]) -> None:
        self.schemes = [Scheme("mxfp4", _GROUP)]

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        if stored.find(f"{stored.name}_blocks") is None:
            return None
        groups = shape[0], -(-shape[1] // _GROUP)
        blocks = stored.require(f"{stored.name}_blocks", torch.uint8, (*groups, _GROUP // 2))
        exponents = stored.require(f"{stored.name}_scales", torch.uint8, groups)
        return Quantized(
            "mxfp4", blocks.flatten(1)[:, : shape[1] // 2], powers_of_two(exponents), min(_GROUP, shape[1])
        )

    def expected(self, module: str) -> Scheme | None:
        return self.schemes[0] if ".experts." in module else None
